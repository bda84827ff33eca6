"""Corrected SGD that keeps what its confidence intervals need.

Each optimiser takes its own steps, because the limit laws hold for those steps alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ccsgd_jax._averaging import AverageState, newest_share, start_average
from ccsgd_jax._correction import SAME_STEP
from ccsgd_jax._numerics import (
    as_parameters,
    combine,
    is_float,
    partition,
    require,
    require_non_negative,
)
from ccsgd_jax._running import Running, add, move_towards, start_at
from ccsgd_jax._transform import complex_correction
from ccsgd_jax.schedules import inverse_time

MAX_PLUG_IN_SIZE = 2000
# Each column of the Hessian needs as much memory as a gradient of the whole batch.
_COLUMNS_AT_ONCE = 16
# A secant over 1/16 of the way hides 1/16 of the curvature, and little rounding.
_SECANT = 16
# The bias is averaged over so many correlation times, of the 30 that a run must span.
_SLOWER = 10


class Settings(NamedTuple):
    """Kept in the state, so that `intervals` needs nothing else."""

    c: Any
    gamma: Any
    alpha: Any
    power: Any
    burn_in: Any


class PlugInState(NamedTuple):
    correction: optax.OptState
    settings: Settings
    first: optax.Params
    last: Running
    moments: Running  # the means of the Hessian, of G Gᵀ, and of G's nonlinear part
    average: AverageState


class RandomScalingState(NamedTuple):
    correction: optax.OptState
    settings: Settings
    owed: optax.Params  # what rounding has left out of the last iterate
    path_mean: Running  # the mean and the variance of the averages so far, with weights s²
    path_variance: Running  # in place of a remainder, which it needs least, the iterates' bias
    spread: optax.Params  # the means of (θ − θ̄)² and of the pull back to θ̄, with those weights
    jitter: optax.Params
    average: AverageState


def plug_in(
    omega: Any,
    c: float,
    gamma: float = 0.0,
    alpha: float = 1.0,
    *,
    power: float = 1.0,
    burn_in: int = 0,
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Corrected SGD with steps c/(t + γ)^α, with intervals for the last iterate and the average.

    It estimates the Hessian H and the covariance S of the corrected gradient as it goes. S is that
    of the gradients actually used, so it holds sampling, measurement and simulation noise. With d
    parameters it keeps O(d²) numbers and a step takes a Hessian; d is at most 2,000.

    Args:
        omega: the noise, as for `complex_correction`.
        c: the scale of the steps. At α = 1 it must exceed 1/(2μ), μ being H's least eigenvalue.
        gamma: the delay of the steps.
        alpha: the power of their decay, above 1/2 and at most 1.
        power: the average's weights, as for `polyak_average`; 0 is plain Polyak-Ruppert.
        burn_in: the number of first updates to leave out of the average, H and S.
        **options: `loss_fn`, `key`, `rule` or `axis_name`, for `complex_correction`.

    Returns:
        A whole optimiser, updated like `complex_correction`. See `intervals` for an example.
    """
    require("alpha", alpha, lambda a: (a > 0.5) & (a <= 1), "above 1/2 and at most 1")
    settings = _checked(Settings(c, gamma, alpha, power, burn_in))
    correction = _exact_correction(omega, **options)

    def init(params: optax.Params) -> PlugInState:
        params = _checked_weights(params)
        size = optax.tree.size(params)
        if size > MAX_PLUG_IN_SIZE:
            raise ValueError(
                f"plug_in keeps d×d matrices and takes at most {MAX_PLUG_IN_SIZE:,} parameters, "
                f"but there are {size:,}. Use streaming.random_scaling, which keeps O(d) numbers."
            )
        dtype = ravel_pytree(params)[0].dtype
        matrix = jnp.zeros((size, size), dtype)
        return PlugInState(
            correction.init(params),
            start_at(settings).value,
            first=start_at(params).value,
            last=start_at(params),
            moments=start_at((matrix, matrix, jnp.zeros(size, dtype))),
            average=start_average(params),
        )

    def update(
        updates: optax.Updates, state: PlugInState, params: optax.Params = None, **batch: Any
    ) -> tuple[optax.Updates, PlugInState]:
        flat, unravel = ravel_pytree(_weights(params))

        def flat_gradient(flat: jax.Array, given: optax.Updates = updates) -> tuple[jax.Array, Any]:
            result = correction.update(
                given, state.correction, combine(unravel(flat), params), **batch
            )
            return ravel_pytree(_weights(result[0]))[0], result

        g, along, (gradient, corrected) = jax.linearize(flat_gradient, flat, has_aux=True)
        axes = jnp.eye(flat.size, dtype=flat.dtype)
        hessian = jax.lax.map(along, axes, batch_size=min(flat.size, _COLUMNS_AT_ONCE)).T
        step, last, average, terms = _descend(gradient, params, state.last.remainder, state)
        centre = ravel_pytree(state.average.average.value)[0]
        # Gradients that were passed in belong to the iterate, not to the centre.
        nonlinear = flat_gradient(centre, SAME_STEP)[0] - g - hessian @ (centre - flat)
        share = newest_share(terms, state.settings.power)
        moments = move_towards(state.moments, (hessian, jnp.outer(g, g), nonlinear), share)
        return step, state._replace(
            correction=corrected, last=last, moments=moments, average=average
        )

    return optax.GradientTransformationExtraArgs(init, update)


def random_scaling(
    omega: Any,
    c: float,
    gamma: float = 0.0,
    alpha: float = 2 / 3,
    *,
    burn_in: int = 0,
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Corrected SGD with steps c/(t + γ)^α, with intervals for the plain average in O(d) memory.

    The error of the average θ̄_t is divided by √(V_t/t), where V_t = t⁻² Σ s²(θ̄_s − θ̄_t)². The
    ratio has a known limit law, free of the Hessian and of the noise. The intervals are about 1.3
    times as wide as those of `plug_in`. Long steps bias the average unless the loss is quadratic,
    so a step takes two more gradients, which estimate that bias and widen the intervals.

    Args:
        omega: the noise, as for `complex_correction`.
        c: the scale of the steps.
        gamma: the delay of the steps.
        alpha: the power of their decay, strictly between 1/2 and 1. Near 1 the iterates mix
            slowly. Near 1/2 the bias fades slowly.
        burn_in: the number of first updates to leave out. Leaving out the approach from a far
            start makes the intervals narrower.
        **options: `loss_fn`, `key`, `rule` or `axis_name`, for `complex_correction`.

    Returns:
        A whole optimiser, updated like `complex_correction`. See `intervals` for an example.
    """
    wanted = "strictly between 1/2 and 1 (for alpha = 1, use streaming.plug_in)"
    require("alpha", alpha, lambda a: (a > 0.5) & (a < 1), wanted)
    settings = _checked(Settings(c, gamma, alpha, 0.0, burn_in))
    correction = _exact_correction(omega, **options)

    def init(params: optax.Params) -> RandomScalingState:
        params = _checked_weights(params)
        zeros = start_at(params).remainder
        return RandomScalingState(
            correction.init(params),
            start_at(settings).value,
            owed=zeros,
            path_mean=start_at(params),
            path_variance=start_at(zeros),
            spread=start_at(zeros).value,
            jitter=start_at(zeros).value,
            average=start_average(params),
        )

    def update(
        updates: optax.Updates, state: RandomScalingState, params: optax.Params = None, **batch: Any
    ) -> tuple[optax.Updates, RandomScalingState]:
        gradient, corrected = correction.update(updates, state.correction, params, **batch)
        step, iterate, average, n = _descend(gradient, params, state.owed, state)

        def gradient_at(point: optax.Params) -> optax.Updates:
            return _weights(
                correction.update(SAME_STEP, state.correction, combine(point, params), **batch)[0]
            )

        bias, pull = _curvature_terms(state, _weights(params), _weights(gradient), gradient_at)
        # Welford's update; the sums of squares themselves would cancel in float32.
        share = 6 / ((1 + 1 / n) * (2 * n + 1))  # n² / Σ s²
        mean = move_towards(state.path_mean, average.average.value, share)
        variance = jax.tree.map(
            lambda old, x, centre: (old + share * ((1 - share) * (x - centre) ** 2 - old)).astype(
                old.dtype
            ),
            state.path_variance.value,
            average.average.value,
            state.path_mean.value,
        )

        def blend(mean: jax.Array, x: jax.Array) -> jax.Array:
            return (mean + share * (x - mean)).astype(mean.dtype)

        offsets = optax.tree.sub(iterate.value, average.average.value)
        spread = jax.tree.map(lambda mean, x: blend(mean, x**2), state.spread, offsets)
        jitter = jax.tree.map(blend, state.jitter, pull)
        return step, RandomScalingState(
            corrected,
            state.settings,
            iterate.remainder,
            mean,
            Running(variance, bias),
            spread,
            jitter,
            average,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _curvature_terms(
    state: RandomScalingState,
    weights: optax.Params,
    gradient: optax.Updates,
    gradient_at: Callable[[optax.Params], optax.Updates],
) -> tuple[optax.Params, optax.Params]:
    """The mean of θ − θ* at this step size, and the pull 2η·d·Hd on each offset d from the average.

    The bias solves H·bias = −E(the gradient's nonlinear part), by SGD with shorter steps. The pull
    has the mean of the squared step. A secant at the average stands for the Hessian H.
    """
    bias, centre = state.path_variance.remainder, state.average.average.value
    nearby = jax.tree.map(lambda x, b, c: c + (x - b - c) / _SECANT, weights, bias, centre)
    size = inverse_time(*state.settings[:3])(state.average.total.value)

    def advance(bias: Any, actual: Any, at_centre: Any, beside: Any, spread: Any) -> jax.Array:
        bias -= size / _SLOWER * (actual - at_centre - _SECANT * (beside - at_centre))
        # Far from the minimum the linear recursion need not be stable.
        return jnp.clip(jnp.nan_to_num(bias), -(spread**0.5), spread**0.5).astype(spread.dtype)

    def pull(centre: Any, nearby: Any, at_centre: Any, beside: Any) -> jax.Array:
        return 2 * size * _SECANT**2 * (nearby - centre) * (beside - at_centre)

    secant = gradient_at(centre), gradient_at(nearby)
    bias = jax.tree.map(advance, bias, gradient, *secant, state.spread)
    return bias, jax.tree.map(pull, centre, nearby, *secant)


def _checked(settings: Settings) -> Settings:
    inverse_time(settings.c, settings.gamma, settings.alpha)
    require_non_negative(power=settings.power)
    require("burn_in", settings.burn_in, lambda n: (n >= 0) & (n % 1 == 0), "a number of updates")
    return Settings(*(jnp.asarray(value, float) for value in settings))


def _exact_correction(
    omega: Any, growth: Any = None, **options: Any
) -> optax.GradientTransformationExtraArgs:
    if growth is not None:
        raise ValueError(
            "Growth control biases the estimate, so intervals around it would miss the true "
            "parameters. Use a loss that is corrected exactly, such as one from ccsgd.losses."
        )
    return complex_correction(omega, **options)


def _weights(params: optax.Params) -> optax.Params:
    """The leaves that are trained, with None for the others."""
    return partition(as_parameters(params), is_float)[0]


def _checked_weights(params: optax.Params) -> optax.Params:
    weights = _weights(params)
    types = {str(x.dtype) for x in jax.tree.leaves(weights)}
    if not types or not types <= {"float32", "float64"}:
        raise ValueError(
            "Streaming intervals need real parameters of 32 or 64 bits, but params holds "
            f"{' and '.join(sorted(types)) or 'no floats'}. Convert them to float32."
        )
    return weights


def _descend(
    gradient: optax.Updates,
    params: optax.Params,
    owed: optax.Params,
    state: PlugInState | RandomScalingState,
) -> tuple[optax.Updates, Running, AverageState, jax.Array]:
    """The step, the new iterate, its average, and the number of terms in that average."""
    (c, gamma, alpha, power, burn_in), (steps, total, average) = state.settings, state.average
    size, weights = inverse_time(c, gamma, alpha)(total.value), _weights(params)
    # Late steps fall below the iterate's last place. They are saved up, or it would stop short.
    iterate = add(Running(weights, owed), optax.tree.scale(-size, _weights(gradient)))
    step = combine(optax.tree.sub(iterate.value, weights), gradient)
    total = add(total, 1.0)
    terms = jnp.maximum(total.value - burn_in, 1)
    average = move_towards(average, iterate.value, newest_share(terms, power))
    return step, iterate, AverageState(optax.safe_increment(steps), total, average), terms
