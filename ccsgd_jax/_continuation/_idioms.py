"""Analytic library functions that are written with max, abs or comparisons.

Each is recognised by the file and function that wrote it, so that a user's function of the same
name is judged by its contents.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ccsgd_jax._compat import (
    BATCH_NORM,
    GELU,
    NDTR,
    NORMALISED,
    SOFTMAX,
    VARIANCE,
    all_jaxprs,
    bind,
    own_derivative,
)
from ccsgd_jax._continuation._builder import Builder, Handler
from ccsgd_jax._continuation._dependence import Culprit, Kind, RowMixing, is_paired
from ccsgd_jax._continuation._graph import GraphNode, Step
from ccsgd_jax._continuation._origin import Origin
from ccsgd_jax._continuation._pairs import Mode, Pair, real


def alters_gradient(jaxpr: Any) -> bool:
    """Whether the user's `stop_gradient` or derivative rules make JAX's gradient an untrue one."""
    names = ("custom_jvp_call", "custom_vjp_call", "stop_gradient")
    return any(
        eqn.primitive.name in names
        and not (own_derivative(eqn) or Origin(eqn, None).within(SOFTMAX))
        for inner in all_jaxprs(jaxpr)
        for eqn in inner.eqns
    )


def is_batch_statistic(node: GraphNode) -> bool:
    """Whether the node is a running mean or variance that a BatchNorm layer keeps."""
    origin = node.step.origin if node.step and is_paired(node.dependence) else None
    return origin is not None and origin.within(BATCH_NORM) and not origin.within(NORMALISED)


def _within(functions: Collection[tuple[str, str]], handler: Handler) -> Handler:
    def guarded(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode] | None:
        continued = all(is_paired(node.dependence) for node in inputs if node.dependence)
        applies = continued and builder.origin.within(functions)
        return handler(builder, eqn, inputs) if applies else None

    return guarded


def _step(eqn: JaxprEqn, inputs: list[GraphNode], rule: Callable[..., Pair]) -> Step:
    def pairs(mode: Mode, operands: Sequence[Any]) -> list[Pair]:
        return [rule(*operands)]

    return Step(f"smooth {eqn.primitive.name}", inputs, functools.partial(bind, eqn), pairs)


def _shift(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode]:
    """A softmax ignores any shift, so its max may also centre the imaginary parts."""
    axes, dependence = eqn.params["axes"], inputs[0].dependence
    assert dependence is not None
    rows = dependence.nonlinear().rows
    if rows >= 0:
        rows = RowMixing.MIXED if rows in axes else rows - sum(axis < rows for axis in axes)
    dependence = dependence.with_rows(rows).at_least(
        Kind.SINGULAR, Culprit("softmax", builder.origin)
    )

    def shift(z: Pair) -> Pair:
        return Pair(lax.stop_gradient(bind(eqn, [z.re])[0]), z.im.mean(axes))

    return builder.add_equation(eqn, _step(eqn, inputs, shift), dependence)


def _idle_floor(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode] | None:
    """A max with a bound that real inputs pass only by rounding."""
    noisy = [node.dependence for node in inputs if node.dependence]
    if len(noisy) > 1:
        return None

    def floor(*operands: Any) -> Pair:
        (z,) = [operand for operand in operands if isinstance(operand, Pair)]
        (bounded,) = bind(eqn, [real(operand) for operand in operands])
        return Pair(
            z.re + lax.stop_gradient(jnp.where((z.im == 0) & (bounded > z.re), bounded - z.re, 0)),
            z.im,
        )

    return builder.add_equation(eqn, _step(eqn, inputs, floor), noisy[0])


def _of_real_part(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode]:
    """A test that is constant near real inputs: the shift is finite, or the sum is positive."""
    return builder.on_real_parts(eqn, inputs, None)


def _abs_of_sum(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode]:
    return [builder.trace(lambda total: total * lax.sign(total), *inputs)]


def _softmax_exp(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode]:
    return [builder.function("softmax", *inputs)]


def _softmax_log(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode]:
    return [builder.function("log", *inputs, controlled=False)]


def _softmax_div(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode]:
    inverse = builder.function("division", inputs[1], controlled=False)
    return [builder.trace(lax.mul, inputs[0], inverse)]


def _gelu_tanh(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode] | None:
    """Controls x itself in tanh(c (x + k x³)); the cubic is large only where tanh is flat."""
    x = inputs[0]
    for name in ("mul", "add"):
        if x.step is None or x.step.name != name:
            return None
        x = next(node for node in x.step.inputs if node.dependence)
    return [builder.function("gelu", x)]


def _ndtr_branch(
    builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]
) -> list[GraphNode] | None:
    """JAX 0.10 picks among equal formulae for accuracy; one of them has no abs."""
    smooth = [node for node in inputs[1:] if is_paired(node.dependence)]
    return smooth[:1] if smooth and builder.origin.within(NDTR) else None


def _logaddexp(builder: Builder, inputs: list[GraphNode]) -> GraphNode:
    # A finite constant is the accurate base; anything else could be a mask of -inf.
    constants = [builder.constant(node) for node in inputs]
    finite = [c is not None and bool(np.isfinite(c).all()) for c in constants]
    first = finite[0] or (not finite[1] and inputs[0].dependence is not None)
    base, other = inputs if first else inputs[::-1]
    excess = builder.function("softplus", builder.trace(jnp.subtract, other, base))
    return builder.trace(jnp.add, base, excess)


def _ndtr(builder: Builder, inputs: list[GraphNode]) -> GraphNode:
    return builder.trace(lambda x: lax.erfc(x * -math.sqrt(0.5)) / 2, *inputs)


def _x_times(log: Callable[..., Any], builder: Builder, inputs: list[GraphNode]) -> GraphNode:
    if inputs[0].dependence:
        return builder.trace(lambda x, y: x * log(y), *inputs)
    return builder.trace(lambda x, y: jnp.where(x == 0, 0, x * log(y)), *inputs)


_CUSTOM: dict[tuple[str, str], Callable[[Builder, list[GraphNode]], GraphNode]] = {
    ("jax/_src/scipy/special.py", "_xlogy_jvp"): functools.partial(_x_times, jnp.log),
    ("jax/_src/scipy/special.py", "_xlog1py_jvp"): functools.partial(_x_times, jnp.log1p),
    ("jax/_src/lax/other.py", "_logaddexp_jvp"): _logaddexp,
    ("jax/_src/lax/erf.py", "_ndtr_jvp"): _ndtr,
}


def _library_derivative(
    builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]
) -> list[GraphNode] | None:
    """JAX's own derivative rules are true derivatives, so the function alone says everything."""
    if (rule := own_derivative(eqn)) is None:
        return None
    if rule in _CUSTOM and all(is_paired(node.dependence) for node in inputs if node.dependence):
        return [_CUSTOM[rule](builder, inputs)]
    return builder.inline(eqn.params["call_jaxpr"], inputs)


HANDLERS: dict[str, list[Handler]] = {
    "reduce_max": [_within(SOFTMAX, _shift)],
    "max": [_within(SOFTMAX | VARIANCE, _idle_floor)],
    "is_finite": [_within(SOFTMAX, _of_real_part)],
    "sign": [_within(SOFTMAX, _of_real_part)],
    "abs": [_within(SOFTMAX, _abs_of_sum)],
    "exp": [_within(SOFTMAX, _softmax_exp)],
    "log": [_within(SOFTMAX, _softmax_log)],
    "div": [_within(SOFTMAX, _softmax_div)],
    "tanh": [_within(GELU, _gelu_tanh)],
    "select_n": [_ndtr_branch],
    "custom_jvp_call": [_library_derivative],
}
