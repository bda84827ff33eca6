"""Warns when the running loss of an exact correction is lower than its clean loss can be."""

import warnings

import jax
import jax.numpy as jnp
from jax import lax

from ccsgd_jax._compat import unless_exported
from ccsgd_jax._continuation import proven_floor
from ccsgd_jax._correction._noisy_loss import NoisyLoss
from ccsgd_jax._numerics import can_call_host, guard

# How far under the floor the running loss may be by chance, in units of the batches' mean distance
# from it. For normal batch losses with their mean at the floor, this is over five standard errors.
_ALLOWANCE = 0.5
# A mean of fewer steps is too uncertain to warn about.
_FEWEST_STEPS = 50
# Stands for the running headroom of a run that has had its warning.
_WARNED = 1e38


class RunawayWarning(RuntimeWarning):
    """The corrected loss has stayed lower than any clean loss can be: training is running away."""


@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def headroom(traced: NoisyLoss, loss: jax.Array) -> jax.Array | None:
    """A reading whose running mean is negative if the loss is impossible; None without a floor."""
    floor = proven_floor(traced.program, traced.values) if traced.sources else None
    if floor is None:
        return None
    height = jnp.where(jnp.isfinite(floor), lax.stop_gradient(loss).astype(jnp.float32) - floor, 0)
    return (height + _ALLOWANCE * jnp.abs(height)).astype(jnp.float32)


def warn_once(before: jax.Array, after: jax.Array, steps: jax.Array) -> jax.Array:
    """The running headroom to keep, given its values before and after this step."""
    if not can_call_host():
        return after
    has_warned = before >= _WARNED
    warns = unless_exported(_warn_if, _is_impossible(after, steps) & ~has_warned)
    return jnp.where(has_warned | warns, _WARNED, after)


def warn_if_pending(running: jax.Array, steps: jax.Array) -> None:
    """Gives the warning that a step could not, unless the values are traced."""
    pending = _is_impossible(running, steps)
    if not isinstance(pending, jax.core.Tracer) and pending.any():
        _report()


def _is_impossible(running: jax.Array, steps: jax.Array) -> jax.Array:
    return (running < 0) & (steps >= _FEWEST_STEPS)


def _warn_if(flag: jax.Array) -> jax.Array:
    return flag & (guard(flag, lambda _: _report(), fatal_from=jnp.inf) > 0)


def _report() -> None:
    warnings.warn(
        "The running corrected loss is lower than this loss can be on any clean data, so training "
        "is running away. Either omega overstates the noise, or there are too few rows for this "
        "many parameters. Check omega; then stop earlier, add weight decay, use ccsgd.train, or "
        "pass growth=ccsgd.GrowthControl(), which gives up part of the correction to stay stable.",
        RunawayWarning,
        stacklevel=1,
    )
