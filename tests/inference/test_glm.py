import pickle

import mpmath
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

import ccsgd_jax as ccsgd
from ccsgd_jax import noise
from ccsgd_jax._inference._glm._counts import cumulants
from ccsgd_jax._inference._glm._families import FAMILIES

DRAW = {
    "gaussian": lambda rng, eta: rng.normal(eta, 0.5),
    "binomial": lambda rng, eta: rng.binomial(1, expit(eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "gamma": lambda rng, eta: rng.gamma(2, np.exp(eta) / 2),
}
each_family = pytest.mark.parametrize("family", DRAW)


def table(rng, family, n=2000):
    """Skewed a and b with correlated errors, whose slope on a depends on the group."""
    z, group = (rng.gamma(2, size=(n, 2)) - 2) / 2**0.5, rng.choice(["north", "south"], n)
    eta = 0.2 + z @ [-0.6, -0.4] + (group == "south") * (0.3 + 0.4 * z[:, 0])
    w = z + rng.multivariate_normal([0, 0], COVARIANCE, n)
    return pd.DataFrame({"y": DRAW[family](rng, eta), "a": w[:, 0], "b": w[:, 1], "g": group})


COVARIANCE = np.array([[0.4, 0.15], [0.15, 0.3]])
OMEGA = {("a", "b"): COVARIANCE}
FORMULA, TRUTH = "y ~ a + b + g + a:g", [0.2, -0.6, -0.4, 0.3, 0.4]


@each_family
def test_correlated_errors_and_an_interaction_with_a_category(rng, recovers, compilations, family):
    result = ccsgd.glm(FORMULA, table(rng, family, 50_000), family=family, omega=OMEGA)
    recovers(result, TRUTH)
    assert ("conditional score" in result.summary()) == (family in ("binomial", "poisson"))
    assert not compilations


@each_family
def test_intervals_cover(rng, family):
    covered = []
    for _ in range(80):
        limits = ccsgd.glm(FORMULA, table(rng, family), family=family, omega=OMEGA).conf_int(0.8)
        covered.append((limits.lower < TRUTH) & (limits.upper > TRUTH))
    assert np.mean(covered) == pytest.approx(0.8, abs=3.5 * np.sqrt(0.16 / (80 * 3)))


@each_family
def test_without_noise_it_is_the_ordinary_glm(rng, family):
    data = table(rng, family).assign(t=rng.uniform(1, 2, 2000), k=rng.integers(1, 4, 2000))
    link = {"link": sm.families.links.Log()} if family == "gamma" else {}
    options = {"offset": np.log(data.t), "var_weights": data.k}
    law = getattr(sm.families, family.title())(**link)
    peer = sm.GLM.from_formula("y ~ a + b", data, family=law, **options).fit(
        cov_type="HC0", tol=1e-13
    )
    result = ccsgd.glm(
        "y ~ a + b + offset(log(t))", data, family=family, omega={"a": 0}, weights="k"
    )
    assert_allclose(result.params, peer.params, atol=1e-6)
    assert_allclose(result.std_errors, peer.bse, rtol=2e-3)
    assert_allclose(
        result.predict(data[:5]), peer.predict(data[:5], offset=np.log(data.t[:5])), 1e-5
    )


@pytest.mark.parametrize(
    ("family", "gaussian"), [*((f, True) for f in DRAW), ("binomial", False), ("gamma", False)]
)
def test_closed_forms_agree_with_the_general_correction(rng, family, gaussian):
    data = table(rng, family)
    law = noise.Gaussian(std=rng.uniform(0.3, 0.7, (2000, 2)))
    law = law if gaussian else noise.LinearMap([[1, 0], [0.3, 0.8]], noise.Uniform(0.9))
    options = {"family": family, "omega": {("a", "b"): law}, "estimator": "corrected"}
    result = ccsgd.glm("y ~ a + b", data, **options)
    loss = lambda p, w, y: FAMILIES[family].entire(p[0] + w @ p[1:], y)
    general = ccsgd.fit(loss, np.zeros(3), data[["a", "b"]], data.y, omega=law)
    assert "closed form" in result.estimator
    assert_allclose(result.params, general.params, atol=1e-6)
    assert_allclose(result.covariance, general.covariance, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@given(eta=st.floats(-3, 3), s=st.floats(0.01, 2), y=st.integers(0, 1))
def test_the_derivatives_of_the_conditional_scores(family, eta, s, y):
    def at(eta, s):
        return np.ravel(FAMILIES[family].conditional(np.array([eta]), np.array([s]), np.array([y])))

    by_eta, by_s = (at(eta + 1e-4, s) - at(eta - 1e-4, s)), (at(eta, s + 1e-4) - at(eta, s - 1e-4))
    numeric = np.array([by_eta[0], by_s[0], by_eta[3], by_s[3]]) / 2e-4
    assert_allclose(at(eta, s)[[1, 2, 4, 5]], numeric, rtol=1e-3, atol=1e-4)


@given(eta=st.floats(-12, 8), log_s=st.floats(-12, 2), y=st.integers(0, 3000))
def test_the_conditional_law_of_a_count(eta, log_s, y):
    s, counts = np.exp(log_s), np.arange(4000)
    logs = (counts - y) * eta - (counts - y) ** 2 * s / 2 - LOG_FACTORIALS
    weights = np.exp(logs - logs.max())
    mean = np.average(counts, weights=weights)
    variance = np.average((counts - mean) ** 2, weights=weights)
    found = cumulants(np.array([eta]), np.array([s]), np.array([float(y)]))
    assert_allclose(np.ravel(found)[:2], [mean - y, variance], rtol=1e-6, atol=1e-7)


@given(level=st.floats(-8, 2), log_s=st.floats(-8, 1))
def test_the_table_for_a_shared_variance_agrees_with_the_sums(level, log_s):
    rng, s = np.random.default_rng(0), np.exp([log_s])
    eta = rng.uniform(level - 1, level + 1, 20_000)
    y = 1.0 * rng.poisson(np.exp(eta))
    table, sums = cumulants(eta, s, y), cumulants(eta, s.repeat(20_000), y)
    for found, expected, tolerance in zip(table, sums, [1e-7, 1e-5, 1e-2], strict=True):
        assert_allclose(found, expected, atol=tolerance)


LOG_FACTORIALS = np.array([float(mpmath.loggamma(k + 1)) for k in range(4000)])


@pytest.mark.parametrize("estimator", ["auto", "corrected"])
def test_a_logistic_slope_of_two_at_reliability_one_half(rng, recovers, estimator):
    z = rng.normal(size=100_000)
    data = {"w": rng.normal(z), "y": np.where(rng.logistic(size=z.size) < 2 * z, "yes", "no")}
    result = ccsgd.glm("y ~ w", data, family="binomial", omega={"w": 1}, estimator=estimator)
    recovers(result, [0, 2])
    assert "y[yes]" in result.summary()


def test_proportions_with_trials(rng, recovers):
    z, trials = rng.normal(size=5000), rng.integers(1, 30, 5000)
    data = {"w": rng.normal(z, 0.6), "p": rng.binomial(trials, expit(z - 0.5)) / trials}
    recovers(
        ccsgd.glm("p ~ w", data, family="binomial", omega={"w": 0.36}, weights=trials), [-0.5, 1]
    )


@pytest.mark.parametrize("level", [-2, 4, 14])
def test_counts_of_any_size(rng, recovers, level):
    z = rng.normal(size=10_000)
    data = {"w": rng.normal(z, 0.7), "y": rng.poisson(np.exp(level + 0.7 * z))}
    result = ccsgd.glm("y ~ w", data, family="poisson", omega={"w": 0.49})
    recovers(result, [level, 0.7])
    assert result.estimator == "conditional score"


def test_overdispersed_counts_are_not_given_to_the_conditional_score(rng, recovers):
    z = rng.normal(size=10_000)
    data = {
        "w": rng.normal(z, 0.7),
        "y": rng.poisson(np.exp(1 + z / 2) * rng.gamma(2, 0.5, z.size)),
    }
    options = {"family": "poisson", "omega": {"w": 0.49}}
    result = ccsgd.glm("y ~ w", data, **options)
    recovers(result, [1, 0.5])
    assert "do not vary as Poisson" in result.summary()
    assert ccsgd.glm("y ~ w", data, estimator="conditional", **options).params["w"] > 0.7


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_products_and_transforms(rng, recovers, family):
    z, c = rng.uniform(-2, 2, (2, 30_000)), rng.normal(size=30_000)
    eta = np.sin(z[0]) + 0.3 * z[0] * z[1] + 0.2 * c * z[1]
    data = {
        "y": DRAW[family](rng, eta),
        "c": c,
        "x 1": rng.normal(z[0], 0.4),
        "b": rng.normal(z[1], 0.3),
    }
    formula = "y ~ np.sin(`x 1`) + I(c * b) + `x 1`:b"
    result = ccsgd.glm(formula, data, family=family, omega={"x 1": 0.16, "b": 0.09})
    recovers(result, [0, 1, 0.2, 0.3])
    assert "complex correction" in result.estimator


def test_every_spelling_of_a_quadratic_predicts_alike(rng, recovers, compilations):
    def draw():
        z = rng.normal(size=3000)
        return {
            "x": rng.normal(z + 2000, 0.5),
            "y": rng.normal(z + z * z),
            "g": rng.choice(["a", "b"], 3000),
        }

    data, centre = draw(), 2000  # noqa: F841
    results = [
        ccsgd.glm(f"y ~ {terms}", data, omega={"x": 0.25})
        for terms in [
            "I(x - centre) + I((x - centre)**2)",
            "x + I(x**2)",
            "poly(x, 2)",
            "scale(x) + I(center(x)**2)",
        ]
        for centre in [2000]
    ]
    recovers(results[0], [0, 1, 1])
    for result in results[1:]:
        bands = (r.predict({"x": [1999, 2002]}, level=0.9) for r in (result, results[0]))
        assert_allclose(*bands, rtol=1e-5, atol=1e-6)
    compilations.clear()
    ccsgd.glm("y ~ poly(x, 2)", draw(), omega={"x": 0.2})
    assert not compilations


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_other_laws(rng, recovers, family):
    z = rng.normal(size=(2, 30_000))
    data = {"a": z[0] + rng.uniform(-1, 1, 30_000), "b": z[1] + rng.choice([-0.6, 0.6], 30_000)}
    data["y"] = DRAW[family](rng, z[0] - z[1])
    omega = {"a": noise.Uniform(1), "b": noise.TwoPoint(0.6)}
    recovers(ccsgd.glm("y ~ a + b", data, family=family, omega=omega), [0, 1, -1])


def test_laplace_noise_under_a_polynomial(rng, recovers):
    z = rng.normal(size=30_000)
    data = {"x": rng.laplace(z, 0.3), "y": rng.normal(z * z)}
    recovers(ccsgd.glm("y ~ I(x**2)", data, omega={"x": noise.Laplace(0.3)}), [0, 1])


def test_intervals_include_the_uncertainty_of_a_pooled_variance(rng):
    slopes, errors = [], []
    for _ in range(150):
        z = rng.normal(size=1500)
        data = {"y": rng.normal(z, 0.2), "w1": rng.normal(z, 0.5), "w2": rng.normal(z, 0.5)}
        data["w2"][100:] = np.nan
        result = ccsgd.glm("y ~ w", data, omega={"w": ["w1", "w2"]})
        slopes.append(result.params["w"])
        errors.append(result.std_errors["w"])
    known = ccsgd.glm("y ~ w1", data, omega={"w1": 0.25}).std_errors["w1"]
    assert np.mean(errors) == pytest.approx(np.std(slopes), rel=3 / np.sqrt(2 * 150))
    assert np.mean(errors) > 1.5 * known


def test_replicates_with_correlated_errors(rng, recovers):
    z = rng.normal(size=(20_000, 2))
    data = pd.DataFrame({"y": rng.poisson(np.exp(z @ [0.5, 0.5]))})
    for visit in "12":
        data[[f"a{visit}", f"b{visit}"]] = z + rng.multivariate_normal(
            [0, 0], 2 * COVARIANCE, 20_000
        )
    omega = {("a", "b"): [["a1", "a2"], ["b1", "b2"]]}
    recovers(ccsgd.glm("y ~ a + b", data, family="poisson", omega=omega), [0, 0.5, 0.5])


def test_replicates_whose_variance_grows_with_the_level(rng, recovers):
    z = rng.normal(size=30_000)
    sd = 0.2 + 0.8 * expit(3 * z)
    data = {"y": rng.poisson(np.exp(0.7 * z)), "w1": rng.normal(z, sd), "w2": rng.normal(z, sd)}
    options = {"family": "poisson", "omega": {"w": ["w1", "w2"]}}
    result = ccsgd.glm("y ~ w", data, **options)
    recovers(result, [0, 0.7])
    pooled = ccsgd.glm("y ~ w", data, estimator="conditional", **options)
    assert abs(pooled.params["w"] - 0.7) > 4 * pooled.std_errors["w"]


@each_family
@given(power=st.integers(-6, 6), year=st.sampled_from([0, 2000, 1.7e9]))
def test_units_and_offsets(family, power, year):
    data, unit = table(np.random.default_rng(1), family, 500), 10.0**power
    base = ccsgd.glm("y ~ a + b", data, family=family, omega={"a": 0.4, "b": 0.3})
    moved = data.assign(a=data.a * unit, b=data.b + year)
    result = ccsgd.glm("y ~ a + b", moved, family=family, omega={"a": 0.4 * unit**2, "b": 0.3})
    assert_allclose(result.params[1:] * [unit, 1], base.params[1:], rtol=1e-4)
    assert_allclose(result.std_errors[1:] * [unit, 1], base.std_errors[1:], rtol=1e-3)


def test_predictions_and_pickling(rng):
    data = table(rng, "binomial")
    result = ccsgd.glm(FORMULA, data, family="binomial", omega=OMEGA)
    result = pickle.loads(pickle.dumps(result))
    new = pd.DataFrame({"a": [0, 1, None], "b": 0, "g": ["north", "south", "south"]}, list("xyz"))
    band = result.predict(new, level=0.95)
    assert_allclose(band.loc["x"], expit([result.params["Intercept"], *result.conf_int().iloc[0]]))
    assert band.loc["y", "mean"] == pytest.approx(expit(result.params @ [1, 1, 0, 1, 1]))
    assert band.loc["z"].isna().all()
    assert result.predict(new[1:2]).item() == pytest.approx(band.loc["y", "mean"])
    with pytest.raises(ValueError, match="east"):
        result.predict(new.assign(g="east"))
