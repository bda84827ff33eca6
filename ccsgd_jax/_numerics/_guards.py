"""Errors and warnings that depend on values, inside compiled code."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.custom_batching.custom_vmap
def _largest(value: jax.Array) -> jax.Array:
    """The maximum, over enclosing vmaps too; a batched condition would call the host each step."""
    return jnp.max(value)


@_largest.def_vmap
def _largest_of_batch(size: int, batched: list[bool], value: jax.Array) -> tuple[jax.Array, bool]:
    return _largest(value), False


def when_positive(value: jax.Array, action: Callable[[float], None]) -> jax.Array:
    """Calls `action(value)` on the host if `value` > 0.

    Returns a zero, which must be added to a result to keep the call from being optimised away.
    """
    value = _largest(lax.stop_gradient(value).astype(jnp.float32))
    zero = jnp.zeros_like(value)

    def on_host(value: np.ndarray) -> np.ndarray:
        action(float(value))
        return np.zeros((), np.float32)

    if not isinstance(value, jax.core.Tracer):
        return zero + on_host(np.asarray(value)) if value > 0 else zero
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    return lax.cond(
        value > 0, lambda: zero + jax.pure_callback(on_host, scalar, value), lambda: zero
    )
