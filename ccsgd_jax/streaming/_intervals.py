"""From an optimiser's state to confidence intervals."""

from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from scipy import special

from ccsgd_jax._numerics import find_state, links_after, require_probability
from ccsgd_jax.streaming._limit_laws import linear_response, random_scaling_quantile
from ccsgd_jax.streaming._optimizers import PlugInState, RandomScalingState, Settings

# Past this share of the initial error, the estimate is too poor a guide to that error.
_MAX_MEMORY = 0.1
_MIN_TERMS = 100
# A run shorter than this many correlation times gives random scaling too narrow intervals.
_MIN_CORRELATION_TIMES = 30


class Intervals(NamedTuple):
    """Confidence intervals, one for each parameter.

    Attributes:
        estimate: the average or the last iterate.
        lower: the lower ends, as a pytree like the parameters, with None for fixed leaves.
        upper: the upper ends.
        covariance: from `plug_in`, the mean of (estimate − θ*)(estimate − θ*)ᵀ, in the order of
            `jax.flatten_util.ravel_pytree`. From `random_scaling`, None.
    """

    estimate: optax.Params
    lower: optax.Params
    upper: optax.Params
    covariance: np.ndarray | None


def intervals(
    state: optax.OptState, level: float = 0.95, *, of: Literal["average", "last"] = "average"
) -> Intervals:
    """Confidence intervals for the minimiser θ* of the clean risk. Call it outside `jit`.

    Each batch must be fresh: a second pass over the same rows makes the intervals too narrow.
    With `plug_in`, the covariance is that of the linearised recursion after the steps taken, which
    tends to that of the central limit law. With either optimiser, the biases that the start and
    long steps leave widen the intervals.

    Args:
        state: the state of `plug_in` or of `random_scaling`.
        level: the probability with which each interval covers its parameter.
        of: the estimate at the centre. `random_scaling` has only the average.

    Examples:
        >>> import ccsgd_jax as ccsgd, jax, jax.numpy as jnp, optax
        >>> z, u, e = jax.random.normal(jax.random.key(0), (3, 5000, 4))  # 5,000 batches of 4
        >>> loss_fn = lambda slope, w, y: (slope * w - y) ** 2 / 2
        >>> optimizer = ccsgd.streaming.plug_in(0.25, c=2.0, gamma=10, loss_fn=loss_fn)
        >>> def step(carry, batch):
        ...     (params, state), (w, y) = carry, batch
        ...     updates, state = optimizer.update(None, state, params, inputs=w, args=(y,))
        ...     return (optax.apply_updates(params, updates), state), None
        >>> start = jnp.zeros(()), optimizer.init(jnp.zeros(()))
        >>> (_, state), _ = jax.lax.scan(step, start, (z + 0.5 * u, 2 * z + e))
        >>> result = ccsgd.streaming.intervals(state, 0.99)
        >>> print(result.lower < 2 < result.upper, f"{result.upper - result.lower:.1f}")
        True 0.1
    """
    require_probability(level=level)
    if of not in ("average", "last"):
        raise ValueError(f'of must be "average" or "last", but is {of!r}.')
    part = _find_run(state)
    settings = Settings(*map(float, part.settings))
    t = sum(map(float, part.average.total))
    if t - settings.burn_in < _MIN_TERMS:
        raise ValueError(
            f"Intervals need {_MIN_TERMS} updates after the burn-in of {settings.burn_in:.0f}, but "
            f"there have been {t:.0f} in all. Take more steps, or use ccsgd.fit on all the rows."
        )

    estimate, covariance = part.average.average.value, None
    if isinstance(part, PlugInState):
        estimate = part.last.value if of == "last" else estimate
        noise, bias = _plug_in_error(part, _flat(estimate), settings, t, of == "average")
        covariance, half_widths = noise + bias, _half_widths(np.diag(noise), np.diag(bias), level)
    elif of == "last":
        raise ValueError("random_scaling has no interval for the last iterate. Use plug_in.")
    else:
        scale = _random_scale(part, t - settings.burn_in)
        half_widths = random_scaling_quantile(float(level)) * scale + _bias(part, settings, t)

    centre, unravel = ravel_pytree(estimate)
    # Rounding moves the centre and each end by up to half a unit in the last place.
    half_widths += _flat(jax.tree.map(lambda x: np.spacing(np.abs(x)), estimate))
    lower, upper = (unravel(centre + sign * half_widths.astype(centre.dtype)) for sign in (-1, 1))
    return Intervals(estimate, lower, upper, covariance)


def _find_run(state: optax.OptState) -> PlugInState | RandomScalingState:
    part: Any = find_state(
        state,
        (PlugInState, RandomScalingState),
        "Intervals need the state of streaming.plug_in or streaming.random_scaling. Use one of "
        "them as the optimiser.",
    )
    if links_after(state, part):
        raise ValueError(
            "Other transformations follow the streaming optimiser and may have changed its steps, "
            "so its limit law does not apply. Use it alone, as the whole optimiser."
        )
    if isinstance(part.average.steps, jax.core.Tracer) or np.ndim(part.average.steps):
        raise ValueError(
            "intervals takes the concrete state of one run. Call it outside jit and vmap; pick one "
            "of stacked states with jax.tree.map(lambda x: x[i], state)."
        )
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(part._replace(correction=()))):
        raise ValueError(
            "The run holds NaN or infinite values. Check the data for them; if it has none, the "
            "first steps were too long, so raise gamma."
        )
    if part.correction.heavy_tailed:
        raise ValueError(
            f"The corrected gradient had an infinite variance at {part.correction.heavy_tailed} "
            "steps, so no central limit law applies. The loss oscillates too fast for this noise "
            "law: lower its frequencies."
        )
    return part


def _plug_in_error(
    state: PlugInState, estimate: np.ndarray, settings: Settings, t: float, averaged: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The estimate's covariance, and the outer product of its bias."""
    hessian, noise, nonlinear = (np.asarray(x, float) for x in state.moments.value)
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    mu = curvatures[0]
    if mu <= 10 * np.finfo(state.moments.value[0].dtype).eps * abs(curvatures[-1]):
        raise ValueError(
            f"The estimated Hessian is not positive definite: its eigenvalues run from {mu:.3g} to "
            f"{curvatures[-1]:.3g}. Remove redundant parameters, standardise the inputs, check "
            "that omega is not overstated, or take more steps."
        )
    if settings.alpha == 1 and 2 * mu * settings.c <= 1:
        raise ValueError(
            f"At alpha = 1 the limit law needs 2μc > 1, but the least curvature is μ = {mu:.3g} "
            f"and c = {settings.c:.3g}. Run again with c well above {0.5 / mu:.3g}, or alpha < 1."
        )
    response, memory = linear_response(curvatures, settings, t, averaged)
    if not np.abs(memory).max() <= _MAX_MEMORY:
        raise ValueError(
            f"The estimate still holds {np.abs(memory).max():.0%} of its initial error in one "
            f"direction, and the limit law needs that below {_MAX_MEMORY:.0%}. Take more steps, or "
            "run again with a larger c."
        )
    from_start = memory / (1 - memory) * (axes.T @ (_flat(state.first) - estimate))
    # Scatter about a lopsided minimum shifts the average by O(η). The last iterate's own error
    # is O(√η), so there it does not matter.
    from_scatter = averaged * (axes.T @ nonlinear) / curvatures
    biases = np.outer(from_start, from_start) + np.outer(from_scatter, from_scatter)
    return axes @ (response * (axes.T @ noise @ axes)) @ axes.T, axes @ biases @ axes.T


def _half_widths(variance: np.ndarray, squared_bias: np.ndarray, level: float) -> np.ndarray:
    # The quantile of |N(bias, variance)| trusts the bias to be exact. The root mean square leaves
    # room for an error in it, but is too short at low levels.
    with np.errstate(divide="ignore", invalid="ignore"):
        shifted = variance * special.chndtrix(level, 1, np.abs(squared_bias / variance))
    return np.sqrt(np.fmax(shifted, special.chdtri(1, 1 - level) * (variance + squared_bias)))


def _random_scale(state: RandomScalingState, n: float) -> np.ndarray:
    """√(V_n/n)."""
    # The correlation time is 2·spread / jitter. Chance moves both alike, so it cannot select runs
    # whose intervals happen to be narrow.
    spread, jitter = _flat(state.spread), _flat(state.jitter)
    slow = n * jitter <= _MIN_CORRELATION_TIMES * 2 * spread
    if slow.any():
        raise ValueError(
            f"{slow.sum()} of {slow.size} parameters move too slowly for random scaling: the run "
            f"spans under {_MIN_CORRELATION_TIMES} of their correlation times. Take more steps, "
            "run again with a larger c or burn_in, or use streaming.plug_in."
        )
    drift = _flat(state.path_mean.value) - _flat(state.average.average.value)
    square = (_flat(state.path_variance.value) + drift**2) * (1 + 1 / n) * (2 + 1 / n) / 6
    # What V_n/n lacks of its limit, for an autoregression that spans so many correlation times.
    return np.sqrt(square + 5 / 3 * spread * (2 * spread / (n * jitter)) ** 2)


def _bias(state: RandomScalingState, settings: Settings, t: float) -> np.ndarray:
    """The size of the average's bias: that of the late iterates, in proportion to the mean step."""
    late = abs(_flat(state.path_variance.remainder))
    if (large := 3 * late > np.sqrt(_flat(state.spread))).any():
        raise ValueError(
            f"The steps are too long for this loss: they bias {large.sum()} of {large.size} "
            "parameters by over a third of their scatter. Run again with a smaller c, or take "
            "more steps."
        )
    first, last = (s + settings.gamma for s in (settings.burn_in, t))
    power = 1 - settings.alpha
    return late * (last**power - first**power) / (power * (last - first)) * last**settings.alpha


def _flat(tree: optax.Params) -> np.ndarray:
    return np.asarray(ravel_pytree(tree)[0], float)
