import pickle
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import ccsgd_jax as ccsgd
from ccsgd_jax import losses, noise
from ccsgd_jax._inference._solver import FlatParams
from ccsgd_jax._numerics import as_array


def line(p, w, y):
    return (p[0] + p[1] * w - y) ** 2


def poisson(p, w, y):
    return losses.poisson(p[0] + w @ p[1:], y)


def log_loss(p, w, y):
    eta = p[0] + p[1] * w
    return jax.nn.softplus(eta) - y * eta


def noisy_line(rng, n=400):
    z = rng.normal(size=n)
    return z + rng.normal(0, 0.5, n), 1 + 2 * z + rng.normal(0, 0.3, n)


def moments(w, y, variance, ridge=0.0):
    """The method of moments and its sandwich."""
    x, shift = np.column_stack([np.ones_like(w), w]), np.diag([ridge, ridge - variance])
    bread = np.linalg.inv(x.T @ x / len(w) + shift)
    beta = bread @ x.T @ y / len(w)
    scores = x * (x @ beta - y)[:, None] + shift @ beta
    return beta, scores @ bread / len(w)


@pytest.mark.parametrize("n", [7, 400, 2048, 5000])
def test_a_line_is_the_method_of_moments(rng, n):
    w, y = noisy_line(rng, n)
    result = ccsgd.fit(line, [0, 0], w, (y,), omega=0.1)
    beta, influence = moments(w, y, 0.1)
    assert_allclose(result.params, beta, rtol=1e-11)
    assert_allclose(result.covariance, influence.T @ influence * n / (n - 2), rtol=1e-8)
    assert_allclose(result.naive, np.polyfit(w, y, 1)[::-1], rtol=1e-11)
    margins = stats.t.ppf(0.95, n - 2) * result.std_errors
    assert_allclose(result.conf_int(0.9), np.column_stack([beta - margins, beta + margins]))
    assert not jax.config.jax_enable_x64


def test_clusters(rng):
    w, y = noisy_line(rng, 3000)
    labels = rng.integers(30, size=3000)
    result = ccsgd.fit(line, [0, 0], w, (y,), omega=0.25, cluster=[f"g{k}" for k in labels])
    totals = pd.DataFrame(moments(w, y, 0.25)[1]).groupby(labels).sum().to_numpy()
    assert_allclose(result.covariance, totals.T @ totals * 30 / 29 * 2999 / 2998, rtol=1e-8)
    assert "30 clusters" in result.summary()


def test_poisson_solves_the_corrected_score(rng):
    z = rng.normal(size=(3000, 2))
    omega = np.array([[0.3, 0.1], [0.1, 0.2]])
    w, y = z + rng.multivariate_normal([0, 0], omega, 3000), rng.poisson(np.exp(z @ [0.6, -0.4]))
    x, padded = np.column_stack([np.ones(3000), w]), np.pad(omega, (1, 0))

    def score(b):
        mean = np.exp(x @ b - b @ padded @ b / 2)
        return x.T @ (mean - y) - mean.sum() * padded @ b

    result = ccsgd.fit(poisson, np.zeros(3), w, (y,), omega=omega)
    assert_allclose(result.params, optimize.fsolve(score, result.naive, xtol=1e-12), atol=1e-8)
    assert_allclose(result.path.estimates[[0, -1]], [result.naive, result.params], atol=1e-8)
    assert len(result.path.shares) >= 17


@pytest.mark.parametrize(
    ("reduce", "ridge"),
    [
        (lambda terms, penalty: terms.sum(), 0.0),
        (lambda terms, penalty: terms.mean() + 0.1 * penalty, 0.1),
        (lambda terms, penalty: terms.sum() + 40 * penalty, 0.1),
        (lambda terms, penalty: (terms.sum() + 40 * penalty) / len(terms), 0.1),
    ],
)
def test_means_sums_and_penalties(rng, reduce, ridge):
    w, y = noisy_line(rng)
    result = ccsgd.fit(lambda p, w, y: reduce(line(p, w, y), p @ p), [0, 0], w, (y,), omega=0.25)
    beta, influence = moments(w, y, 0.25, ridge)
    assert_allclose(result.params, beta, rtol=1e-9)
    assert_allclose(result.covariance, influence.T @ influence * 400 / 398, rtol=1e-7)


def test_losses_that_do_not_add_up_over_rows_are_refused(rng):
    w, y = noisy_line(rng)
    for loss in [
        lambda p, w, y: line(p, w - w.mean(), y),
        lambda p, w, y: jnp.sqrt(line(p, w, y).mean()),
        lambda p, w, y: jnp.average(line(p, w, y), weights=y**2),
    ]:
        with pytest.raises(ValueError, match="rows of this loss interact"):
            ccsgd.fit(loss, [1, 1], w, (y,), omega=0.25)
    with pytest.raises(ValueError, match="do not close over"):
        ccsgd.fit(lambda p, w: line(p, w, y).mean(), [1, 1], w, omega=0.25)


def test_pytrees_integers_and_static_arguments(rng):
    w, y = noisy_line(rng)
    group = rng.integers(2, size=400)

    def loss(p, x, y, power, name):
        return (p["levels"][x["group"]] + p["slope"] * x[name] - y) ** power

    inputs, omega = {"w": pd.Series(w), "group": group.tolist()}, {"w": 0.25, "group": None}
    result = ccsgd.fit(loss, {"levels": [0, 0], "slope": 1}, inputs, (list(y), 2, "w"), omega=omega)
    table = ccsgd.glm("y ~ 0 + C(g) + w", {"y": y, "g": group, "w": w}, omega={"w": 0.25})
    assert result.names == ["levels[0]", "levels[1]", "slope"]
    assert_allclose([*result.params["levels"], result.params["slope"]], table.params)
    assert_allclose(result.conf_int()["slope"], table.conf_int().loc["w"])


def test_ragged_parameters_rows_as_tuples_and_nullable_frames():
    assert FlatParams.of([0, [1, 2]]).names == ["0", "1[0]", "1[1]"]
    assert as_array([(1, 2), (3, 4)]).shape == (2, 2)
    readings = pd.DataFrame({"first": [1, 2], "second": [0.5, None]}).convert_dtypes()
    assert_allclose(as_array(readings), [[1, 0.5], [2, np.nan]])


def test_a_module_keeps_its_settings(rng):
    w, y = noisy_line(rng)
    layers = [
        eqx.nn.Dropout(inference=True),
        eqx.nn.Linear("scalar", "scalar", key=jax.random.key(0)),
    ]
    loss = lambda model, w, y: (jax.vmap(model)(w) - y) ** 2
    result = ccsgd.fit(loss, eqx.nn.Sequential(layers), w, y, omega=0.25)
    assert_allclose(
        [result.params[1].bias[0], result.params[1].weight[0, 0]], moments(w, y, 0.25)[0]
    )
    assert result.params[0].p == 0.5


def test_no_root_reports_how_far_the_path_went(rng):
    w, y = noisy_line(rng)
    with pytest.raises(ccsgd.FitError, match="no root") as caught:
        ccsgd.fit(line, [0, 0], w, (y,), omega=w.var() / 0.6)
    error = pickle.loads(pickle.dumps(caught.value))
    assert 0.59 < error.share < 0.6
    assert_allclose(
        error.path.estimates[1], moments(w, y, error.path.shares[1] * w.var() / 0.6)[0], rtol=1e-6
    )


def test_a_root_that_exists_only_by_chance_is_no_estimate(rng):
    w, y = noisy_line(rng)
    with pytest.raises(ccsgd.FitError, match="runs away") as caught:
        ccsgd.fit(line, [0, 0], w, (y,), omega=0.99 * w.var())
    assert caught.value.share > 0.99
    # With enough rows, the same share of noise is a hard problem that has an answer.
    w, y = noisy_line(rng, 100_000)
    result = ccsgd.fit(line, [0, 0], w, (y,), omega=0.99 * w.var())
    assert_allclose(result.params, moments(w, y, 0.99 * w.var())[0])


def test_the_log_loss_is_refused_near_its_poles_and_kept_far_from_them(rng, recovers):
    z = rng.normal(size=20_000)
    y = 1.0 * (rng.logistic(size=z.size) < 2 * z)
    with pytest.raises(ccsgd.FitError, match="does not converge") as caught:
        ccsgd.fit(log_loss, [0, 0], rng.normal(z[:2000]), (y[:2000],), omega=1.0)
    assert 0.1 < caught.value.share < 0.85
    recovers(
        ccsgd.fit(log_loss, [0, 0], z + rng.normal(0, 0.28, z.size), (y,), omega=0.28**2), [0, 2]
    )


def test_a_kink_is_refused(rng):
    with pytest.raises(ccsgd.NotAnalyticError, match="abs"):
        ccsgd.fit(lambda p, w, y: jnp.abs(p * w - y), 1.0, *noisy_line(rng), omega=0.25)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_and_offsets(rng, unit):
    z = rng.normal(size=(1000, 2))
    w, y = z + rng.normal(0, 0.5, z.shape), rng.poisson(np.exp(z @ [0.5, -0.3]))
    base = ccsgd.fit(poisson, np.zeros(3), w, (y,), omega=[0.25, 0.25])
    moved = w * [unit, 1] + [0, 1e7]
    result = ccsgd.fit(poisson, np.zeros(3), moved, (y,), omega=[0.25 * unit**2, 0.25])
    assert_allclose(result.params[1:] * [unit, 1], base.params[1:], rtol=1e-6)
    assert_allclose(result.std_errors[1:] * [unit, 1], base.std_errors[1:], rtol=1e-4)


def test_a_loop_over_data_sets_compiles_once_but_sees_changed_constants(rng, compilations):
    def run(n, variance, ridge=0.0):
        w, y = noisy_line(rng, n)
        shrink = np.full(2, ridge)
        result = ccsgd.fit(
            lambda p, w, y: line(p, w, y) + shrink @ p**2, [0, 0], w, y, omega=variance
        )
        assert_allclose(result.params, moments(w, y, variance, ridge)[0])

    run(100, 0.1)
    assert compilations
    compilations.clear()
    run(100, 0.2)
    run(4321, 0.3)
    assert not compilations
    run(100, 0.2, ridge=0.5)


def test_many_noise_variables_use_fixed_draws(rng, recovers):
    z = rng.normal(size=(6000, 6))
    w, y = z + rng.normal(0, 0.4, z.shape), np.sin(z).sum(axis=1) + rng.normal(0, 0.2, 6000)
    loss = lambda p, w, y: (p[0] * jnp.sin(w).sum(axis=1) + p[1] - y) ** 2
    result = ccsgd.fit(loss, [0, 0], w, (y,), omega=0.16)
    recovers(result, [1, 0])
    assert "SphericalRadial" in result.estimator
    assert np.array_equal(result.params, ccsgd.fit(loss, [0, 0], w, (y,), omega=0.16).params)


def test_bounded_noise(rng, recovers):
    z = rng.normal(size=(20_000, 1))
    w, y = z + rng.uniform(-1, 1, z.shape), rng.poisson(np.exp(0.8 * z[:, 0]))
    recovers(ccsgd.fit(poisson, [0, 0], w, (y,), omega=noise.Uniform(1.0)), [0, 0.8])


def test_replicates_with_unequal_variances_and_single_readings(rng, recovers):
    z = rng.normal(size=10_000)
    readings = z[:, None] + rng.uniform(0.4, 1, (10_000, 1)) * rng.normal(size=(10_000, 3))
    y = rng.poisson(np.exp(0.7 * z))
    loss = lambda p, w, y: losses.poisson(p[0] + p[1] * w, y)
    recovers(ccsgd.fit(loss, [0, 0], readings, (y,), omega=noise.Replicates(axis=1)), [0, 0.7])
    readings[1000:, 1:] = np.nan
    recovers(ccsgd.fit(loss, [0, 0], readings, (y,), omega=noise.Replicates(axis=1)), [0, 0.7])


def test_rows_with_one_reading_bring_the_uncertainty_of_the_pooled_variance(rng):
    z = rng.normal(size=3000)
    readings, y = rng.normal(z[:, None], 0.5, (3000, 2)), rng.normal(z, 0.2)
    readings[100:, 1] = np.nan
    result = ccsgd.fit(line, [0, 0], readings, y, omega=noise.Replicates(axis=1))
    data = {"y": y, "w1": readings[:, 0], "w2": readings[:, 1]}
    table = ccsgd.glm("y ~ w", data, omega={"w": ["w1", "w2"]})
    assert_allclose(result.std_errors, table.std_errors, rtol=0.1)


def test_replicates_do_not_hide_a_pole(rng):
    z = rng.normal(size=500)
    y = 1.0 * (rng.logistic(size=z.size) < 2 * z)
    readings = z[:, None] + rng.normal(0, 2**0.5, (z.size, 2))
    with pytest.raises(ccsgd.FitError, match="does not converge"):
        ccsgd.fit(log_loss, [0, 0], readings, (y,), omega=noise.Replicates(axis=1))


def test_no_noise_gives_the_naive_fit(rng):
    w, y = noisy_line(rng)
    assert_allclose(ccsgd.fit(line, [0, 0], w, (y,), omega=0).params, np.polyfit(w, y, 1)[::-1])


def test_prediction(rng):
    result = ccsgd.fit(line, [0, 0], *noisy_line(rng), omega=0.25)
    band = result.predict([0, 2], model=lambda p, x: p[0] + p[1] * x, level=0.95)
    assert_allclose(band[0], [result.params[0], *result.conf_int()[0]])
    assert band[1, 0] == pytest.approx(result.params @ [1, 2])
    with pytest.raises(ValueError, match="model="):
        result.predict([0, 2])


def test_bad_input(rng):
    w, y = noisy_line(rng)
    for message, call in {
        "Row 5 of the data is missing": ([0, 0], np.where(np.arange(400) == 5, np.nan, w), y),
        "no unique minimum.*params.2.": ([0, 0, 0], w, y),
        "needs more than 2 rows": ([0, 0], w[:2], y[:2]),
        "finite numbers": ([0, np.nan], w, y),
        "at most 2,000": (np.zeros(2001), w, y),
        "real numbers": ([0, 0], w.astype(str), y),
        "one entry for each row": ([0, 0], w, y[:-1]),
    }.items():
        with pytest.raises(ValueError, match=message):
            ccsgd.fit(line, *call, omega=0.25)


def test_importing_loads_no_optional_package():
    code = "import sys, ccsgd_jax; print({'pandas', 'formulaic', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def scaled_backwards(scale):
    identity = jax.custom_vjp(lambda p: p)
    identity.defvjp(lambda p: (identity(p), None), lambda _, g: (scale * g,))
    return identity


def scaled_forwards(scale):
    identity = jax.custom_jvp(lambda p: p)
    identity.defjvp(lambda p, t: (identity(*p), scale * t[0]))
    return identity


@pytest.mark.parametrize("scaled", [scaled_backwards, scaled_forwards])
@pytest.mark.parametrize("scale", [2.0, np.array([0.1, 10.0])])
def test_a_rescaled_gradient_has_the_same_root_and_errors(rng, scaled, scale):
    w, y = noisy_line(rng)
    result = ccsgd.fit(lambda p, w, y: line(scaled(scale)(p), w, y), [0, 0], w + 5, y, omega=0.25)
    beta, influence = moments(w + 5, y, 0.25)
    assert_allclose(result.params, beta, rtol=1e-7)
    assert_allclose(result.covariance, influence.T @ influence * 400 / 398, rtol=1e-5)


def test_a_rescaled_gradient_of_a_curved_loss_in_clusters(rng):
    z = rng.normal(1, 1, (3000, 1))
    data = rng.normal(z, 0.5), (rng.poisson(np.exp(0.5 * z[:, 0])),)
    skewed, options = scaled_backwards(np.array([5, 0.2])), {"cluster": np.arange(3000) % 40}
    right = ccsgd.fit(poisson, [0, 0], *data, omega=0.25, **options)
    result = ccsgd.fit(lambda p, *a: poisson(skewed(p), *a), [0, 0], *data, omega=0.25, **options)
    assert_allclose([result.params, result.std_errors], [right.params, right.std_errors], 1e-4)
    assert_allclose(result.path.estimates, right.path.estimates, atol=1e-4)


def test_a_term_that_only_a_rule_holds_is_honoured(rng):
    decay = jax.custom_jvp(lambda p: 0 * p)
    decay.defjvp(lambda p, t: (0 * p[0], 2 * p[0] * t[0]))
    w, y = noisy_line(rng)
    result = ccsgd.fit(lambda p, w, y: line(p, w, y) + decay(p).sum(), [0, 0], w, y, omega=0.25)
    beta, influence = moments(w, y, 0.25, ridge=1.0)
    assert_allclose(result.params, beta, rtol=1e-7)
    assert_allclose(result.covariance, influence.T @ influence * 400 / 398, rtol=1e-5)


def test_stop_gradient_states_an_estimating_equation(rng):
    w, y = noisy_line(rng)

    def surrogate(p, w, y):
        return jax.lax.stop_gradient(p[0] + p[1] * w - y) * (p[0] + p[1] * w)

    result = ccsgd.fit(surrogate, [0, 0], w, y, omega=0.25)
    beta, influence = moments(w, y, 0.25)
    assert_allclose(result.params, beta, rtol=1e-7)
    assert_allclose(result.covariance, influence.T @ influence * 400 / 398, rtol=1e-5)


def test_data_that_the_naive_model_fits_exactly(rng):
    x = rng.normal(size=(500, 10))
    result = ccsgd.fit(lambda p, x, y: (x @ p - y) ** 2, np.zeros(10), x, x.sum(1), omega=0.01)
    assert_allclose(result.params, np.linalg.solve(x.T @ x - 5 * np.eye(10), x.T @ x.sum(1)))
