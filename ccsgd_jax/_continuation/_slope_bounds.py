"""Bounds the frequency in every noise variable at once, at the cost of one evaluation.

A probe finds one variable's frequency from the slopes that its imaginary part carries. Here the
imaginary part of an affine value is instead a bound on its largest slope in any variable.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ccsgd_jax._compat import magnitude
from ccsgd_jax._continuation._functions import FUNCTIONS
from ccsgd_jax._continuation._graph import Program, Step
from ccsgd_jax._continuation._linear import MOVES, PRODUCTS, REORDERS
from ccsgd_jax._continuation._pairs import Mode, Pair
from ccsgd_jax._continuation._row_axes import ELEMENTWISE


def with_slope_bounds(program: Program) -> Program | None:
    """The program for inputs whose entries each have their own variable; None if there is none."""
    # For a value in which no variable moves two entries, the inputs that it is made of.
    made_of = {node: {node} for node in program.inputs}
    steps = []
    for step in program.steps:
        noisy = [node for node in step.inputs if node.dependence]
        affine = [node for node in noisy if node.dependence and node.dependence.affine]
        if step.linear and affine == noisy:
            parts = [made_of[node] for node in noisy if node in made_of]
            apart = len(parts) == len(noisy) and len(set().union(*parts)) == sum(map(len, parts))
            keeps_size = step.name in ELEMENTWISE and step.outputs[0].size == noisy[0].size
            if apart and (step.name in REORDERS or (keeps_size and len(noisy) == 1)):
                made_of |= dict.fromkeys(step.outputs, set().union(*parts))
            step = dataclasses.replace(step, pairs=functools.partial(_bounded, step, apart))
        elif affine and not (step.linear or step.name in PRODUCTS or step.name in FUNCTIONS):
            return None
        steps.append(step)
    return Program(program.inputs, program.outputs, steps, effects=False)


def _bounded(step: Step, apart: bool, mode: Mode, operands: Sequence[Any]) -> list[Pair]:
    """`apart` says that no variable moves two entries of the operands, so slopes do not add."""
    assert step.origin is not None and step.pairs is not None
    bounds = [x.im for x in operands if isinstance(x, Pair)]
    results = step.pairs(mode, operands)
    if step.name in MOVES or (step.name in ELEMENTWISE and len(bounds) == 1):
        return [x._replace(im=magnitude(x.im)) for x in results]
    bound: Any = jnp.inf
    if step.name in ("add", "sub"):
        bound = sum(bounds)
    elif step.name == "reduce_sum":
        bound = (jnp.max if apart else jnp.sum)(bounds[0], step.origin.eqn.params["axes"])
    elif step.name in PRODUCTS:
        sizes = [x.im if isinstance(x, Pair) else abs(x) for x in operands]
        bound = _largest_term(step.origin.eqn, sizes) if apart else step.plain(sizes)[0]
    return [x._replace(im=(jnp.zeros_like(x.im) + bound).astype(x.im.dtype)) for x in results]


def _largest_term(eqn: JaxprEqn, factors: list[jax.Array]) -> jax.Array:
    """The largest product of two entries that a matrix product or a convolution multiplies."""
    is_dot = eqn.primitive.name == "dot_general"
    summed = eqn.params["dimension_numbers"][0] if is_dot else ((), ())
    left, right = (
        jnp.moveaxis(x, axes, range(len(axes))).max(range(len(axes), x.ndim), initial=0)
        for x, axes in zip(factors, summed, strict=True)
    )
    return jnp.max(left * right, initial=0)


def treats_rows_alike(program: Program) -> bool:
    """Whether rows whose inputs move at the same slopes have the same frequency."""

    def alike(step: Step) -> bool:
        noisy = [node.dependence for node in step.inputs if node.dependence]
        clean = [node.aval.shape for node in step.inputs if not node.dependence and node.size > 1]
        if not noisy or not step.linear:
            return not noisy or (not clean and (step.name in PRODUCTS or step.name in FUNCTIONS))
        assert step.origin is not None and step.outputs[0].dependence is not None
        rows = step.outputs[0].dependence.rows
        if step.name.startswith(("scatter", "dynamic_update")):
            return False
        if step.name in MOVES:  # These could pick out some of the rows.
            return not clean and (rows >= 0 or all(x.rows < 0 for x in noisy))
        if not any(x.affine for x in noisy):
            return True
        if rows < 0 or not clean or step.name in ("add", "sub", "conv_general_dilated"):
            return rows >= 0
        if step.name == "dot_general":
            return not step.origin.eqn.params["dimension_numbers"][1][0]
        return step.name in ELEMENTWISE and all(shape[rows] == 1 for shape in clean)

    return all(map(alike, program.steps))
