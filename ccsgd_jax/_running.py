"""Sums and means that stay accurate when each term is far below the rounding of the total."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ccsgd_jax._numerics import is_float


class Running(NamedTuple):
    """A pytree, and what rounding has left out of it (Kahan's compensation).

    A plain float32 mean stops moving after about 10⁷ terms. The remainder is at least float32,
    so it also serves half-precision values.
    """

    value: optax.Params
    remainder: optax.Params


@jax.numpy_dtype_promotion("standard")
def start_at(tree: optax.Params) -> Running:
    def zeros(x: jax.Array) -> jax.Array:
        if not is_float(x):
            return jnp.zeros((), jnp.float32)
        return jnp.zeros_like(x, dtype=jnp.promote_types(x.dtype, jnp.float32))

    # A copy, so that parameters and optimiser state can both be donated to one call.
    value = jax.tree.map(lambda x: jnp.array(x, dtype=jnp.result_type(x)), tree)
    return Running(value, jax.tree.map(zeros, value))


def add(running: Running, terms: optax.Params) -> Running:
    return _by_leaf(_add, running, terms)


def move_towards(running: Running, target: optax.Params, share: ArrayLike) -> Running:
    """The mean after one more term, whose weight is `share` of the new total.

    Counters, masks and keys have no mean, and take the value of the newest term.
    """

    def move(value: jax.Array, remainder: jax.Array, term: jax.Array) -> tuple[jax.Array, ...]:
        if not is_float(value):
            return jnp.asarray(term, value.dtype), remainder
        change = (jnp.asarray(term, remainder.dtype) - value - remainder) * share
        return _add(value, remainder, change)

    return _by_leaf(move, running, target)


@jax.numpy_dtype_promotion("standard")
def _by_leaf(step: Callable[..., tuple], running: Running, tree: optax.Params) -> Running:
    pairs = jax.tree.map(step, *running, tree)
    return Running(*(jax.tree.map(lambda _, p, i=i: p[i], running.value, pairs) for i in (0, 1)))


def _add(value: jax.Array, remainder: jax.Array, term: ArrayLike) -> tuple[jax.Array, ...]:
    owed = remainder + jnp.asarray(term, remainder.dtype)
    new = _rounded_like(value, value + owed)
    return new, owed - (new.astype(owed.dtype) - value)


def _rounded_like(like: jax.Array, x: jax.Array) -> jax.Array:
    if x.dtype != like.dtype and jnp.issubdtype(like.dtype, jnp.floating):
        # XLA may skip a bare cast to half precision and back, and the remainder would miss it.
        info = jnp.finfo(like.dtype)
        x = jax.lax.reduce_precision(x, info.nexp, info.nmant)
    return x.astype(like.dtype)
