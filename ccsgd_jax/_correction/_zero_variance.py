"""The derivative in a variance that is exactly zero, which its square root cannot carry.

Noise of a small covariance δ changes a mean by ½ tr(δ∇²ℓ), so correcting for it adds −½ tr(δ∇²ℓ).
That term is 0, and is computed only if someone differentiates by δ.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ccsgd_jax._continuation import Mode, hoisted
from ccsgd_jax._correction._noisy_loss import NoisyLoss
from ccsgd_jax._correction._tracing import Source
from ccsgd_jax._numerics import combine, partition


def derivative_at_zero(
    loss: NoisyLoss,
    source: Source,
    corrected: Callable[[NoisyLoss], jax.Array],
    like: jax.Array,
    key: chex.PRNGKey,
) -> jax.Array:
    """A zero `like` the corrected loss, with its derivative in the variance of `source`."""
    part, dtype = source.component, loss.space.dtype
    assert part.vanishing is not None
    variance, where, is_matrix = part.vanishing
    # Under random signs the terms between two rows have mean 0. Where rows separate there are none.
    rows = len(part.shape) > 1 or (part.shape and loss.rows_separate and not is_matrix)
    row = part.shape[1:] if rows else part.shape
    width, leading = math.prod(row), part.shape[:1] + (1,) * len(row) if rows else ()
    signs = jax.random.rademacher(jax.random.fold_in(key, 2**31 - 1), leading, dtype)

    def shifted(shift: jax.Array) -> jax.Array:
        return corrected(loss.moved(source.position, part.spread(shift)))

    origin = jnp.zeros_like(loss.values[source.position], dtype, shape=part.shape)
    shared, program = hoisted(jax.make_jaxpr(shifted)(origin))

    def term(variance: jax.Array, operands: list[Any]) -> jax.Array:
        *shared, origin, signs, where, zero = operands
        variance += variance**1.5  # The term in δ² is left out, so no second derivative is finite.
        gradient = jax.grad(lambda shift: program(Mode(), [*shared, shift])[0])

        @jax.checkpoint
        def column(j: jax.Array) -> jax.Array:
            unit = jax.nn.one_hot(j, width, dtype=dtype).reshape(row)
            bend = jax.grad(lambda shift: jnp.sum(gradient(shift) * signs * unit))(origin)
            along = (variance * unit[..., None]).sum(-2) if is_matrix else variance * unit
            return jnp.sum(bend * signs * along)

        def trace() -> jax.Array:
            return zero - lax.map(column, jnp.arange(width)).sum().astype(zero.dtype) / 2

        return lax.cond(where.any(), trace, lambda: zero)

    zero = jnp.zeros_like(like)
    operands = [*shared, origin, signs, lax.stop_gradient(where), zero]
    return _deferred(term, lambda operands: operands[-1], nested=True)(variance, operands)


def _deferred(term: Callable[..., Any], zeros: Callable[..., Any], nested: bool) -> Any:
    """`term(δ, operands)` at δ = 0, where it and its derivatives in the operands are `zeros`.

    If `nested`, those derivatives are deferred too, so that a gradient has a derivative in δ.
    Higher ones are traced at once.
    """
    deferred = jax.custom_jvp(lambda variance, operands: zeros(operands))

    def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        (variance, operands), (change, moves) = primals, tangents
        slope = zeros(operands)
        if not isinstance(change, SymbolicZero):
            slope = jax.jvp(lambda delta: term(delta, operands), (variance,), (change,))[1]
        moving = [i for i, move in enumerate(moves) if not isinstance(move, SymbolicZero)]
        split = functools.partial(partition, keep=[i in moving for i in range(len(operands))])
        if moving and not nested:
            varied, rest = split(operands)
            higher = jax.jvp(
                lambda v: term(variance, combine(v, rest)), (varied,), split(moves)[:1]
            )
            slope = jax.tree.map(jnp.add, slope, higher[1])
        elif moving:

            def gradient(delta: jax.Array, operands: list[Any]) -> list[jax.Array]:
                varied, rest = split(operands)
                return jax.tree.leaves(jax.grad(lambda v: term(delta, combine(v, rest)))(varied))

            parts = _deferred(gradient, lambda xs: [jnp.zeros_like(xs[i]) for i in moving], False)
            for i, part in zip(moving, parts(variance, operands), strict=True):
                slope += jnp.sum(part * moves[i]).real.astype(slope.dtype)
        return deferred(variance, operands), slope

    deferred.defjvp(jvp, symbolic_zeros=True)
    return deferred
