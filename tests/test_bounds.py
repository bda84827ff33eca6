import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ccsgd_jax as ccsgd
from ccsgd_jax import bounds

OMEGA, SLOPE = 0.5, 2.0
TIMES = np.array([1, 10, 100, 2000])


def regression(theta, w, y):
    return (theta * w - y) ** 2 / 2


def rows(key, shape):
    z, u, e = jax.random.normal(key, (3, *shape))
    return z + OMEGA**0.5 * u, SLOPE * z + e


# With Z ~ N(0, 1), F = (θ − 2)²/2 + const and μ = L = 1. The exactly corrected gradient is
# W(θW − Y) − Ωθ, whose variance follows from Isserlis' theorem.
def variance(theta):
    residual = (theta - SLOPE) ** 2 + OMEGA * theta**2 + 1
    return (1 + OMEGA) * residual + (theta - SLOPE + OMEGA * theta) ** 2


SIGMA2, RHO = 2 * variance(SLOPE), 2 * (1 + OMEGA) ** 2 * 2
CONSTANTS = {"L": 1.0, "sigma2": SIGMA2, "rho": RHO}


def simulate(loss_fn, schedule, start, omega=OMEGA, runs=300):
    """Corrected SGD's iterates θ_0, ..., θ_t and step-weighted averages, by run."""

    def run(key):
        rows_key, key = jax.random.split(key)
        optimizer = optax.chain(
            ccsgd.complex_correction(omega, loss_fn=loss_fn, key=key),
            optax.sgd(schedule),
            ccsgd.step_weighted_average(schedule),
        )

        def step(carry, batch):
            theta, state = carry
            updates, state = optimizer.update(None, state, theta, inputs=batch[0], args=batch[1:])
            return (theta + updates, state), (theta, ccsgd.averaged_params(state))

        carry = jnp.float32(start), optimizer.init(jnp.float32(start))
        return jax.lax.scan(step, carry, rows(rows_key, (TIMES[-1] + 1, 1)))[1]

    return map(np.asarray, jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), runs)))


def test_the_assumed_noise_constants_hold():
    theta = np.linspace(-1000, 1000, 200_001)
    assert np.all(variance(theta) <= SIGMA2 + RHO * (theta - SLOPE) ** 2)


def test_smooth_and_strongly_convex_bounds_hold_only_with_the_correction():
    schedule = ccsgd.schedules.inverse_time(2.0, 19)
    gap = bounds.smooth_convex_gap(2, TIMES, schedule=schedule, **CONSTANTS)
    error = bounds.strongly_convex_error(2, TIMES, schedule=schedule, mu=1, **CONSTANTS)
    iterates, averages = simulate(regression, schedule, 0)
    assert np.all(np.mean((averages[:, TIMES - 1] - SLOPE) ** 2 / 2, axis=0) <= gap)
    measured = np.mean((iterates[:, TIMES] - SLOPE) ** 2, axis=0)
    assert np.all((error / 5 <= measured) & (measured <= error))
    naive, _ = simulate(regression, schedule, 0, omega=0.0, runs=20)
    assert np.mean((naive[:, -1] - SLOPE) ** 2) > error[-1]


def test_convex_bound_holds():
    # F = √(1 + θ²) + const, and G = θ/√(1 + θ²) + (W² − 1 − Ω), so E G² ≤ 1 + 2(1 + Ω)².
    loss_fn = lambda theta, w, y: jnp.sqrt(1 + theta**2) + theta * (w**2 - 1)
    D, B = 3.0, np.sqrt(1 + 2 * (1 + OMEGA) ** 2)
    _, averages = simulate(loss_fn, ccsgd.schedules.convex(D, B), D)
    gaps = np.mean(np.sqrt(1 + averages[:, TIMES - 1] ** 2) - 1, axis=0)
    assert np.all(gaps <= bounds.sgd_gap(D, B, TIMES))


def test_nonconvex_bound_holds():
    # F = cos θ + const, with the same noise as above.
    loss_fn = lambda theta, w, y: jnp.cos(theta) + theta * (w**2 - 1)
    schedule = ccsgd.schedules.inverse_time(0.5, 0, 0.5)
    iterates, _ = simulate(loss_fn, schedule, 0.3)
    steps = np.asarray(schedule(np.arange(iterates.shape[1])))
    measured = (np.cumsum(steps * np.mean(np.sin(iterates) ** 2, axis=0)) / np.cumsum(steps))[
        TIMES - 1
    ]
    constants = {"L": 1, "sigma2": 2 * (1 + OMEGA) ** 2, "rho": 0}
    bound = bounds.nonconvex_gradient(np.cos(0.3) + 1, TIMES, schedule=schedule, **constants)
    assert np.all(measured <= bound)
    assert measured[-1] > bound[-1] / 5


def test_sgd_bounds_against_closed_forms():
    assert bounds.sgd_gap(2, 3, [1, 100]) == pytest.approx([6, 0.3 * (2 + np.log(100))])
    t, constants = np.array([[70_000, 3], [1, 2**16]]), {"L": 2, "sigma2": 3, "rho": 1}
    eta = 1e-5
    assert bounds.smooth_convex_gap(2, t, schedule=eta, **constants) == pytest.approx(
        2 / (eta * t) + 1.5 * eta
    )
    assert bounds.nonconvex_gradient(2, t, schedule=eta, **constants) == pytest.approx(
        4 / (eta * t) + 6 * eta
    )
    # With μ = L and ρ = 0 the recursion is the exact error on a quadratic.
    kept = (1 - eta * 2) ** 2
    assert bounds.strongly_convex_error(
        2, t, schedule=eta, mu=2, L=2, sigma2=3, rho=0
    ) == pytest.approx(4 * kept**t + 3 * eta**2 * (1 - kept**t) / (1 - kept))


def test_the_constants_of_sgd_bounds_broadcast():
    eta, t, D = 0.01, np.array([5, 50, 500]), np.array([[1.0], [2.0]])
    constants = {"schedule": eta, "L": [[2], [4]], "sigma2": [1, 2, 3], "rho": 0}
    L, sigma2 = np.array(constants["L"]), np.array(constants["sigma2"])
    gap = bounds.smooth_convex_gap(D.tolist(), t, **constants)
    assert gap == pytest.approx(D**2 / (2 * eta * t) + sigma2 * eta / 2)
    gradient = bounds.nonconvex_gradient(D.tolist(), t, **constants)
    assert gradient == pytest.approx(2 * D / (eta * t) + L * sigma2 * eta)
    kept = (1 - eta * L) ** 2
    error = bounds.strongly_convex_error(D.tolist(), t, mu=L, **constants)
    assert error == pytest.approx(D**2 * kept**t + sigma2 * eta**2 * (1 - kept**t) / (1 - kept))


@pytest.mark.parametrize(("alpha", "limit"), [(0.6, 2 * 3 / 2), (1.0, 4 * 3 / (4 - 1))])
def test_strongly_convex_rates(alpha, limit):
    schedule = ccsgd.schedules.inverse_time(2.0, 30, alpha)
    error = bounds.strongly_convex_error(1, 10**6, schedule=schedule, mu=1, L=2, sigma2=3, rho=1)
    assert error * 1e6**alpha == pytest.approx(limit, rel=0.01)


@given(st.integers(1, 2000), st.floats(0.01, 0.99), st.floats(0.001, 0.5))
def test_hoeffding_is_above_the_binomial_tail(n, p, t):
    law = stats.binom(n, p)
    tail = law.cdf(np.floor(n * (p - t))) + law.sf(np.ceil(n * (p + t)) - 1)
    assert tail <= bounds.hoeffding_tail(n, t)
    assert bounds.hoeffding_tail(n, 3 * t, loss_range=(-1, 2)) == pytest.approx(
        2 * np.exp(-2 * n * t**2)
    )


def test_uniform_and_excess_risk_bounds_hold():
    n, size, delta = 200, 500, 0.1
    risks = np.linspace(0.3, 0.7, size)
    empirical = np.random.default_rng(0).binomial(n, risks, (1000, size)) / n
    error = bounds.estimation_error(n, np.log(size), delta)
    assert error == pytest.approx(np.sqrt(np.log(10_000) / 400))
    assert bounds.erm_excess_risk(n, np.log(size), delta, loss_range=(1, 4)) == pytest.approx(
        6 * error
    )
    deviations = np.abs(empirical - risks).max(axis=1)
    assert np.mean(deviations > error) <= delta < np.mean(deviations > 0.75 * error)
    excess = risks[empirical.argmin(axis=1)] - risks.min()
    assert np.mean(excess > bounds.erm_excess_risk(n, np.log(size), delta)) <= delta


@given(st.floats(1e-3, 0.5), st.floats(0, 1e6), st.floats(1e-9, 0.5))
def test_sample_size_is_the_least_that_suffices(error, log_size, delta):
    n = bounds.sample_size(error, log_size, delta)
    enough, too_few = bounds.estimation_error([n, n - 1], log_size, delta)
    assert enough <= error * (1 + 1e-15)
    assert too_few > error


def test_log_size_counts_bits():
    params = {"w": jnp.zeros((2, 3), jnp.bfloat16), "b": [np.zeros(2), 1.0], "act": jnp.tanh}
    assert bounds.log_size(params) == pytest.approx((6 * 16 + 2 * 64 + 32) * np.log(2))
    assert bounds.log_size(params, bits=4) == pytest.approx(9 * 4 * np.log(2))
    assert bounds.log_size([eqx.nn.Dropout(), jnp.zeros(2)], bits=1) == pytest.approx(np.log(4))
    huge = jax.ShapeDtypeStruct((10**6, 10**6), jnp.int4)
    assert bounds.log_size(huge) == pytest.approx(4e12 * np.log(2))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_constants_estimated_from_noisy_rows(batch_size):
    w, y = rows(jax.random.key(1), (100_000,))
    points = np.array([2, 3, 20])
    call = regression, points.tolist(), pd.Series(np.asarray(w)), (y.tolist(),)
    variances, signals = variance(points) / batch_size, (points - SLOPE) ** 2
    # Two standard errors are added; one is at most 1.3% of a variance, by the kurtosis of W².
    B = bounds.gradient_bound(*call, omega=OMEGA, batch_size=batch_size)
    assert 0.99 < B**2 / np.max(variances + signals) < 1.07
    noise = bounds.gradient_noise(*call, omega=OMEGA, batch_size=batch_size)
    ratios = (noise.sigma2 + noise.rho * signals) / variances
    # The least line lies above all three points and touches two.
    assert 0.97 < ratios.min() <= np.median(ratios) < 1.07


@pytest.mark.parametrize("noisy", [True, False])
def test_constants_from_sorted_rows_with_their_own_errors_and_a_whole_model(noisy):
    # G = 2(θ − the mean of 16 rows), whatever the noise, so E G² = 1/4 at θ = 0.
    w = np.sort(np.random.default_rng(0).normal(size=32_000))
    omega = ccsgd.noise.Gaussian(std=np.linspace(0.1, 0.5, len(w))) if noisy else 0.0
    model = {"theta": jnp.zeros(()), "square": jnp.square}
    loss_fn = lambda model, w, scale: scale * model["square"](model["theta"] - w)
    B = bounds.gradient_bound(loss_fn, [model], w, (1.0,), omega=omega, batch_size=16)
    error = np.sqrt(2 / 2000)
    assert abs(4 * B**2 - (1 + 2 * error)) < 3 * error


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.sgd_gap(1, 1, 0), "t must be a whole number"),
        (lambda: bounds.sgd_gap(-1, 1, 5), "D must be"),
        (lambda: bounds.estimation_error(10, 1, 1.0), "delta must be"),
        (lambda: bounds.estimation_error(10, -1, 0.1), "log_size must be"),
        (lambda: bounds.hoeffding_tail(10, 0.1, loss_range=(0, np.inf)), "held-out"),
        (lambda: bounds.sample_size(0, 1, 0.1), "error must be"),
        (lambda: bounds.log_size({}), "no arrays"),
        (lambda: bounds.smooth_convex_gap(1, 5, schedule=0.2, **CONSTANTS), "between 0 and 0.1 "),
        (lambda: bounds.nonconvex_gradient(1, 1e10, schedule=0.01, **CONSTANTS), "at most 1,000"),
        (lambda: bounds.strongly_convex_error(1, 5, schedule=0.1, mu=2, **CONSTANTS), "mu / L"),
        (lambda: bounds.gradient_bound(regression, 0.0, [1.0], omega=1), "list of parameter"),
        (lambda: bounds.gradient_bound(regression, [0.0], [1], ([1],), omega=1), "more rows"),
        (lambda: bounds.smooth_convex_gap(1, 2, schedule=[0.1, 0.1], **CONSTANTS), "one step"),
        (
            lambda: bounds.gradient_bound(regression, [0.0], [np.nan] * 30, ([1] * 30,), omega=1),
            "NaN",
        ),
        (
            lambda: bounds.gradient_noise(regression, [0.0], [1] * 30, ([1] * 30,), omega=1),
            "One point",
        ),
    ],
)
def test_broken_assumptions_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
