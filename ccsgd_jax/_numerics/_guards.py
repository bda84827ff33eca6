"""Errors and warnings that depend on values, inside compiled code.

JAX does not define what an exception in a callback does. So a guard rests on arithmetic: it turns
its result into NaN, and the callback only says why.
"""

import logging
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ccsgd_jax._compat import on_one_device


@jax.custom_batching.custom_vmap
def _largest(value: jax.Array) -> jax.Array:
    """The maximum, over enclosing vmaps too; a batched condition would call the host each step."""
    return jnp.max(value)


@_largest.def_vmap
def _largest_of_batch(size: int, batched: list[bool], value: jax.Array) -> tuple[jax.Array, bool]:
    return _largest(value), False


def can_call_host() -> bool:
    """JAX cannot do so from a `shard_map` over only some of a mesh's axes."""
    mesh = jax.sharding.get_abstract_mesh()
    return not mesh.manual_axes or mesh.are_all_axes_manual


def guard(reading: jax.Array, report: Callable[[float], None], fatal_from: float = 0) -> jax.Array:
    """A factor for the guarded result: 1, or NaN if `reading` is positive and at `fatal_from`.

    Args:
        reading: a scalar, which is 0 while all is well.
        report: called on the host with a positive reading. It raises or warns. On several devices
            an exception is shown as a warning, since the others would wait for the one that raised.
        fatal_from: the least reading at which the result would be wrong.
    """
    reading = lax.stop_gradient(reading).astype(jnp.float32)
    factor = jnp.where((reading > 0) & (reading >= fatal_from), jnp.nan, jnp.ones_like(reading))
    worst = _largest(jnp.where(reading > 0, reading, 0))
    if not isinstance(worst, jax.core.Tracer):
        if worst > 0:
            report(float(worst))
        return factor
    if not can_call_host():
        return factor

    def on_host(worst: np.ndarray, may_raise: np.ndarray) -> np.ndarray:
        try:
            report(float(worst))
        except Exception as error:
            if may_raise:
                raise
            _announce(error)
        return np.zeros((), np.float32)

    zero, scalar = jnp.zeros_like(worst), jax.ShapeDtypeStruct((), jnp.float32)
    # The callback's zero is added so that the call is not optimised away.
    return factor + lax.cond(
        worst > 0,
        lambda: zero + jax.pure_callback(on_host, scalar, worst, on_one_device()),
        lambda: zero,
    )


def _announce(error: Exception) -> None:
    message = str(error) if isinstance(error, Warning) else f"{error} This step's result is NaN."
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # The program has turned warnings into errors.
        logging.getLogger("ccsgd_jax").error(message)
