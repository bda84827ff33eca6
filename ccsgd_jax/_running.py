"""Sums and means that stay accurate when each term is far below the rounding of the total."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike


class Running(NamedTuple):
    """A pytree, and what rounding has left out of it (Kahan's compensation).

    A plain float32 mean stops moving after about 10⁷ terms. The remainder is at least float32,
    so it also serves half-precision values.
    """

    value: optax.Params
    remainder: optax.Params


def start_at(tree: optax.Params) -> Running:
    # A copy, so that parameters and optimiser state can both be donated to one call.
    value = jax.tree.map(lambda x: jnp.array(x, dtype=jnp.result_type(x)), tree)
    remainder = jax.tree.map(
        lambda x: jnp.zeros_like(x, dtype=jnp.promote_types(x.dtype, jnp.float32)), value
    )
    return Running(value, remainder)


def add(running: Running, terms: optax.Params) -> Running:
    owed = jax.tree.map(lambda r, term: r + jnp.asarray(term, r.dtype), running.remainder, terms)
    value = jax.tree.map(lambda x, o: _rounded_like(x, x + o), running.value, owed)
    remainder = jax.tree.map(
        lambda o, new, old: o - (new.astype(o.dtype) - old), owed, value, running.value
    )
    return Running(value, remainder)


def move_towards(running: Running, target: optax.Params, share: ArrayLike) -> Running:
    """The mean after one more term, whose weight is `share` of the new total."""

    def change(value: jax.Array, remainder: jax.Array, term: jax.Array) -> jax.Array:
        return (jnp.asarray(term, remainder.dtype) - value - remainder) * share

    return add(running, jax.tree.map(change, *running, target))


def _rounded_like(like: jax.Array, x: jax.Array) -> jax.Array:
    if x.dtype != like.dtype and jnp.issubdtype(like.dtype, jnp.floating):
        # XLA may skip a bare cast to half precision and back, and the remainder would miss it.
        info = jnp.finfo(like.dtype)
        x = jax.lax.reduce_precision(x, info.nexp, info.nmant)
    return x.astype(like.dtype)
