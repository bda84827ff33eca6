"""Steps for linear maps, which act on each half of a pair, and for products."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ccsgd_jax._compat import array_type, bind
from ccsgd_jax._continuation._dependence import Dependence, RowMixing, join
from ccsgd_jax._continuation._graph import GraphNode, Step
from ccsgd_jax._continuation._pairs import Mode, Pair, largest, real
from ccsgd_jax._continuation._row_axes import COLLECTIVES, ELEMENTWISE, contracts_rows, rows_after

PRODUCTS = frozenset({"mul", "dot_general", "conv_general_dilated"})

_LINEAR_IN_ALL = (ELEMENTWISE - {"mul", "div", "select_n", "max"}) | COLLECTIVES
REORDERS = frozenset("reshape squeeze transpose rev slice split concatenate stack unstack".split())
_LINEAR_IN_ALL |= REORDERS | {"broadcast_in_dim", "tile", "pad", "fft"}
_LINEAR_IN_ALL |= {"reduce_sum", "cumsum", "reduce_window_sum"}
# The operands that are added into the result. The others (indices, divisors) must be clean.
_LINEAR_IN = {
    "div": (0,),
    "gather": (0,),
    "dynamic_slice": (0,),
    "dynamic_update_slice": (0, 1),
    "scatter": (0, 2),
    "scatter-add": (0, 2),
    "scatter-sub": (0, 2),
    "scatter-mul": (0,),
    "triangular_solve": (1,),
    "tridiagonal_solve": (3,),
}


# Each entry of their results is one entry of an operand.
MOVES = REORDERS | set(
    "broadcast_in_dim tile pad gather dynamic_slice dynamic_update_slice scatter select_n".split()
)


def linear_operands(eqn: JaxprEqn, noisy: Sequence[int]) -> Sequence[int] | None:
    """The operands in which an equation is jointly linear, if they include all the noisy ones."""
    name, count = eqn.primitive.name, len(eqn.invars)
    if not all(jnp.issubdtype(array_type(var).dtype, jnp.inexact) for var in eqn.outvars):
        return None
    if name in PRODUCTS:
        return noisy if len(noisy) == 1 else None
    operands: Sequence[int] = range(count) if name in _LINEAR_IN_ALL else _LINEAR_IN.get(name, ())
    if name == "select_n":
        operands = range(1, count)
    elif name == "custom_linear_solve":
        operands = range(sum(eqn.params["const_lengths"]), count)
    return operands if set(noisy) <= set(operands) else None


def _work(eqn: JaxprEqn) -> float:
    name, outputs = eqn.primitive.name, array_type(eqn.outvars[0]).size
    if name == "dot_general":
        shape = array_type(eqn.invars[0]).shape
        return outputs * math.prod(shape[d] for d in eqn.params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        kernel = array_type(eqn.invars[1])
        return outputs * kernel.size / kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
    return 0


def _is_layer(eqn: JaxprEqn) -> bool:
    """Whether a product shares a matrix among the rows. Labels and row weights are not shared."""
    if eqn.primitive.name == "dot_general":
        batch_axes, _ = eqn.params["dimension_numbers"][1]
        return not batch_axes and array_type(eqn.outvars[0]).ndim > 0
    return eqn.primitive.name == "conv_general_dilated"


def imaginary_parts(eqn: JaxprEqn, operands: Sequence[Any], linear: Sequence[int]) -> list[Any]:
    name = eqn.primitive.name
    pairs = [x for x in operands if isinstance(x, Pair)]
    if name in ("add", "sub") and len(pairs) == 1:
        subtracted = name == "sub" and pairs[0] is operands[1]
        im = -pairs[0].im if subtracted else pairs[0].im
        if im.shape == array_type(eqn.outvars[0]).shape:
            return [im]
    parts = [
        x.im if isinstance(x, Pair) else jnp.zeros_like(x) if index in linear else x
        for index, x in enumerate(operands)
    ]
    # A fill value is a constant, so it has no imaginary part.
    return bind(eqn, parts, **({"fill_value": 0} if name == "gather" else {}))


def _frequencies(
    eqn: JaxprEqn, inputs: list[GraphNode], operands: Sequence[Any], result: jax.Array
) -> list[Any]:
    """For each operand that oscillates, its highest frequency behind each entry of `result`."""
    found = []
    for index, (node, x) in enumerate(zip(inputs, operands, strict=True)):
        if not (node.dependence and isinstance(x, Pair)) or (frequency := x.frequency) is None:
            continue
        if eqn.primitive.name not in ELEMENTWISE:  # Only the rows are told apart.
            before = node.dependence.rows
            after = rows_after(eqn, index, before)
            mixed = [axis for axis in range(frequency.ndim) if axis != before or after < 0]
            shape = [size if axis == after else 1 for axis, size in enumerate(result.shape)]
            frequency = frequency.max(mixed, initial=0).reshape(shape)
        found.append(jnp.zeros_like(result, jnp.float32) + frequency)
    return found


def linear_step(
    eqn: JaxprEqn, inputs: list[GraphNode], linear: Sequence[int]
) -> tuple[Step, Dependence]:
    """The step of an equation that is linear in the operands `linear`."""
    noisy = {index: node.dependence for index, node in enumerate(inputs) if node.dependence}
    dependence = join([t.with_rows(rows_after(eqn, index, t.rows)) for index, t in noisy.items()])

    def pairs(mode: Mode, operands: Sequence[Any]) -> list[Pair]:
        operands = list(operands)
        for index, operand in noisy.items():
            if dependence.rows == RowMixing.SUMMED and operand.rows >= 0:
                operands[index] = mode.weigh(operands[index], operand.rows)
        re = bind(eqn, [real(operand) for operand in operands])
        results = list(map(Pair, re, imaginary_parts(eqn, operands, linear)))
        if not mode.probes_frequency:
            return results
        if name in MOVES:
            given: list[Any] = [mode.pair(x) if i in linear else x for i, x in enumerate(operands)]
            given = [x._replace(im=x.frequency) if i in linear else x for i, x in enumerate(given)]
            found = imaginary_parts(eqn, given, linear)
        else:
            found = [largest(_frequencies(eqn, inputs, operands, x)) for x in re]
        return [x._replace(frequency=f) for x, f in zip(results, found, strict=True)]

    name = eqn.primitive.name
    step = Step(name, inputs, lambda operands: bind(eqn, operands), pairs, work=_work(eqn))
    is_real = jnp.issubdtype(array_type(eqn.outvars[0]).dtype, jnp.floating)
    step.is_layer = _is_layer(eqn)
    step.linear = is_real and name not in {"stop_gradient", *COLLECTIVES}
    return step, dataclasses.replace(
        dependence, true_gradient=False
    ) if name == "stop_gradient" else dependence


def product_step(eqn: JaxprEqn, inputs: list[GraphNode]) -> tuple[Step, Dependence]:
    """The step of a product of two noisy operands, and its result's dependence."""
    left, right = (node.dependence for node in inputs)
    assert left is not None and right is not None
    summed = contracts_rows(eqn, left.rows, right.rows)
    moved = [
        t.with_rows(rows_after(eqn, i, t.rows)).nonlinear() for i, t in enumerate((left, right))
    ]
    dependence = dataclasses.replace(
        join(moved, RowMixing.MIXED), degree=left.degree + right.degree
    )
    is_square = eqn.primitive.name == "mul" and inputs[0] is inputs[1]

    def times(x: Any, y: Any) -> Any:
        return bind(eqn, [x, y])[0]

    def pairs(mode: Mode, operands: Sequence[Pair]) -> list[Pair]:
        z, w = operands
        if summed:
            z = mode.weigh(z, left.rows)
        re, cross = times(z.re, w.re) - times(z.im, w.im), times(z.re, w.im)
        im = cross + (cross if is_square else times(z.im, w.re))
        frequencies = _frequencies(eqn, inputs, operands, re)  # They add in a product.
        return [
            Pair(re, im, frequency=sum(frequencies[1:], frequencies[0]) if frequencies else None)
        ]

    name = eqn.primitive.name
    step = Step(name, inputs, lambda operands: bind(eqn, operands), pairs, work=2 * _work(eqn))
    step.is_product = True
    return step, dependence.with_rows(RowMixing.SUMMED) if summed else dependence
