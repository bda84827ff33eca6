"""Bounds for θ_s = θ_{s−1} − η_s G_s, where G_s is unbiased for ∇F(θ_{s−1}).

Numeric arguments broadcast, except the schedule.
"""

from collections.abc import Callable

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike
from scipy import linalg

from ccsgd_jax._numerics import require, require_count, require_non_negative, require_positive

_MAX_UPDATES = 10**9
_CHUNK = 2**16


def sgd_gap(D: ArrayLike, B: ArrayLike, t: ArrayLike) -> np.ndarray:
    """E F(θ̄_t) − F* ≤ DB(2 + ln t)/(2√t), for convex F.

    The steps are `schedules.convex(D, B)` and θ̄_t is the `step_weighted_average`.

    Args:
        D: a bound on ‖θ_0 − θ*‖.
        B: a bound on √E‖G‖² at every iterate. G is the corrected gradient, which is noisier than
            the plain one; `gradient_bound` estimates it.
        t: the number of updates.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> print(f"{ccsgd.bounds.sgd_gap(D=1, B=2, t=10_000):.4f}")
        0.1121
    """
    require_non_negative(D=D, B=B)
    require_count(t=t)
    D, B, t = _floats(D, B, t)
    return D * B * (2 + np.log(t)) / (2 * np.sqrt(t))


def smooth_convex_gap(
    D: ArrayLike,
    t: ArrayLike,
    *,
    schedule: optax.ScalarOrSchedule,
    L: ArrayLike,
    sigma2: ArrayLike,
    rho: ArrayLike,
) -> np.ndarray:
    """E F(θ̄_t) − F* ≤ (D² + σ² Σ η_s²)/(2 Σ η_s), for convex F with an L-Lipschitz gradient.

    It assumes E‖G − ∇F‖² ≤ σ² + ρ‖∇F‖². θ̄_t is the `step_weighted_average`.

    Args:
        D: a bound on ‖θ_0 − θ*‖.
        t: the number of updates.
        schedule: the steps, none of which may exceed 1/(L(1 + ρ)).
        L: the Lipschitz constant of ∇F.
        sigma2: σ², which `gradient_noise` estimates.
        rho: ρ, likewise.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> gap = ccsgd.bounds.smooth_convex_gap(1, 100, schedule=0.1, L=2, sigma2=3, rho=1)
        >>> print(f"{gap:.3f}")
        0.200
    """
    require_non_negative(D=D, sigma2=sigma2)
    D, sigma2 = _floats(D, sigma2)
    return _per_unit_step(D**2 / 2, sigma2 / 2, schedule, t, _longest_step(L, rho))


def strongly_convex_error(
    D: ArrayLike,
    t: ArrayLike,
    *,
    schedule: optax.ScalarOrSchedule,
    mu: ArrayLike,
    L: ArrayLike,
    sigma2: ArrayLike,
    rho: ArrayLike,
) -> np.ndarray:
    """E‖θ_t − θ*‖² ≤ r_t, for μ-strongly convex F with an L-Lipschitz gradient.

    It assumes E‖G − ∇F‖² ≤ σ² + ρ‖∇F‖². From r_0 = D²,

        r_s = (1 − μη_s(2 − L(1 + ρ)η_s))·r_{s−1} + σ²η_s².

    With steps c/(t + γ)^α, r_t ~ cσ²/(2μt^α) if α < 1, and r_t ~ c²σ²/((2μc − 1)t) if α = 1 and
    2μc > 1.

    Args:
        D: a bound on ‖θ_0 − θ*‖.
        t: the number of updates.
        schedule: the steps, none of which may exceed 2/(L(1 + ρ)).
        mu: the constant of strong convexity.
        L: the Lipschitz constant of ∇F.
        sigma2: σ², which `gradient_noise` estimates.
        rho: ρ, likewise.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> steps = ccsgd.schedules.inverse_time(1.0, 10)
        >>> error = ccsgd.bounds.strongly_convex_error(
        ...     1, 10_000, schedule=steps, mu=1, L=2, sigma2=3, rho=1
        ... )
        >>> print(f"{error:.1e}")
        3.0e-04
    """
    require_non_negative(D=D, sigma2=sigma2)
    longest = _longest_step(L, rho)
    require_positive(mu=mu)
    require("mu / L", np.divide(*_floats(mu, L)), lambda ratio: ratio <= 1, "at most 1")
    t, cases = _updates(t), np.broadcast(*_floats(D, mu, sigma2, longest))
    t, case_of = np.broadcast_arrays(t, np.arange(cases.size).reshape(cases.shape))

    def error(t: np.ndarray, D: float, mu: float, sigma2: float, longest: float) -> np.ndarray:
        def coefficients(eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return 1 - mu * eta * (2 - eta / longest), sigma2 * eta**2

        return _unroll(D**2, coefficients, schedule, t, 2 * longest)

    result = np.empty(t.shape)
    for case, constants in enumerate(cases):
        result[case_of == case] = error(t[case_of == case], *constants)
    return result[()]


def nonconvex_gradient(
    gap: ArrayLike,
    t: ArrayLike,
    *,
    schedule: optax.ScalarOrSchedule,
    L: ArrayLike,
    sigma2: ArrayLike,
    rho: ArrayLike,
) -> np.ndarray:
    """Σ η_s E‖∇F(θ_{s−1})‖² / Σ η_s ≤ (2Δ + Lσ² Σ η_s²)/Σ η_s, for F with an L-Lipschitz gradient.

    It assumes E‖G − ∇F‖² ≤ σ² + ρ‖∇F‖². F need not be convex.

    Args:
        gap: Δ, a bound on F(θ_0) − inf F.
        t: the number of updates.
        schedule: the steps, none of which may exceed 1/(L(1 + ρ)).
        L: the Lipschitz constant of ∇F.
        sigma2: σ², which `gradient_noise` estimates.
        rho: ρ, likewise.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> bound = ccsgd.bounds.nonconvex_gradient(1, 100, schedule=0.1, L=2, sigma2=3, rho=1)
        >>> print(f"{bound:.3f}")
        0.800
    """
    require_non_negative(gap=gap, sigma2=sigma2)
    longest = _longest_step(L, rho)
    gap, L, sigma2 = _floats(gap, L, sigma2)
    return _per_unit_step(2 * gap, L * sigma2, schedule, t, longest)


def _floats(*values: ArrayLike) -> list[np.ndarray]:
    return [np.asarray(value, float) for value in values]


def _updates(t: ArrayLike) -> np.ndarray:
    require_count(t=t)
    require(
        "t", t, lambda t: t <= _MAX_UPDATES, f"at most {_MAX_UPDATES:,}, as each step is summed"
    )
    return np.asarray(t).astype(np.int64)


def _longest_step(L: ArrayLike, rho: ArrayLike) -> np.ndarray:
    require_positive(L=L)
    require_non_negative(rho=rho)
    L, rho = _floats(L, rho)
    return 1 / (L * (1 + rho))


def _per_unit_step(
    start: np.ndarray,
    noise: np.ndarray,
    schedule: optax.ScalarOrSchedule,
    t: ArrayLike,
    longest: np.ndarray,
) -> np.ndarray:
    """(start + noise·Σ η²)/Σ η."""
    t, limit = _updates(t), longest.min(initial=np.inf)
    squares = _unroll(0.0, lambda eta: (1.0, eta**2), schedule, t, limit)
    steps = _unroll(0.0, lambda eta: (1.0, eta), schedule, t, limit)
    with np.errstate(divide="ignore"):
        return (start + noise * squares) / steps * np.ones_like(longest)


def _unroll(
    start: float,
    coefficients: Callable[[np.ndarray], tuple[ArrayLike, np.ndarray]],
    schedule: optax.ScalarOrSchedule,
    t: np.ndarray,
    longest: float,
) -> np.ndarray:
    """x_t, where x_0 = start, x_s = a·x_{s−1} + b and (a, b) = coefficients(η_s)."""
    if not callable(schedule) and np.ndim(schedule):
        raise ValueError(
            "schedule must be one step size or a function of the count. For a list of steps, "
            "pass lambda count: jnp.asarray(steps)[count]."
        )
    result, last = np.empty(t.shape), int(t.max(initial=0))
    # The slack admits a step that was set to the limit and then rounded to float32.
    allowed = lambda eta: (eta >= 0) & (eta <= longest * (1 + 1e-6))  # noqa: E731
    for done in range(0, last, _CHUNK):
        counts = np.arange(done, min(done + _CHUNK, last))
        steps = (
            jax.vmap(schedule)(counts) if callable(schedule) else np.full(counts.shape, schedule)
        )
        require("every step", steps, allowed, f"between 0 and {longest:.4g} for this L and rho")
        a, b = coefficients(np.asarray(steps, float))
        # The recursion is a bidiagonal system.
        bands = np.ones((2, len(b) + 1))
        bands[1, :-1] = -np.asarray(a)
        x = linalg.solve_banded((1, 0), bands, np.append(start, b))
        here = (t > done) & (t <= done + len(b))
        result[here], start = x[t[here] - done], x[-1]
    return result
