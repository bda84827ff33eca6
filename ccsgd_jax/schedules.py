"""The step sizes of classical SGD theory, as Optax schedules.

Updates are numbered t = 1, 2, ... Optax counts from 0, so `schedule(0)` is the step at t = 1.
"""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ccsgd_jax._numerics import require_non_negative, require_positive

__all__ = ["convex", "inverse_time"]


def inverse_time(c: ArrayLike, gamma: ArrayLike = 0.0, alpha: ArrayLike = 1.0) -> optax.Schedule:
    """The step η_t = c / (t + γ)^α, for t = 1, 2, ...

    On a μ-strongly convex objective the mean squared error of the last iterate falls as t^−α
    when 1/2 < α < 1, and as 1/t when α = 1 and 2μc > 1.

    Args:
        c: the scale of the steps.
        gamma: a delay, which keeps the first steps small enough to be stable.
        alpha: the power of the decay.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> schedule = ccsgd.schedules.inverse_time(8.0, 15, 1.0)
        >>> float(schedule(0)), float(schedule(16))
        (0.5, 0.25)
    """
    require_positive(c=c)
    require_non_negative(gamma=gamma, alpha=alpha)

    def schedule(count: ArrayLike) -> jax.Array:
        # In floating point, because Optax's count stops at the largest int32.
        t = jnp.asarray(count, dtype=float) + 1
        return jnp.divide(c, (t + gamma) ** alpha)

    return schedule


def convex(D: ArrayLike, B: ArrayLike) -> optax.Schedule:
    """The step η_t = D / (B√t), for t = 1, 2, ...

    With `step_weighted_average` it attains `bounds.sgd_gap` on any convex objective.

    Args:
        D: a bound on the distance from the start to a minimiser.
        B: a bound on the root mean square norm of the gradient; see `bounds.gradient_bound`.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> schedule = ccsgd.schedules.convex(D=1.0, B=2.0)
        >>> float(schedule(0)), float(schedule(3))
        (0.5, 0.25)
    """
    require_positive(D=D, B=B)
    return inverse_time(D / B, 0.0, 0.5)
