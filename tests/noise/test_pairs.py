"""Each law and its partner, against laws and formulae written out apart from the package."""

import functools
import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import optimize, special, stats

import ccsgd_jax as ccsgd
from ccsgd_jax import noise

ROWS = 400_000
B = 0.8


def discrete(values, chances):
    values, chances = np.array(values, float), np.array(chances) / np.sum(chances)
    return stats.rv_discrete(values=(values, chances))


def beta(alpha):
    return stats.beta(alpha, alpha, -B, 2 * B)


FIVE = B * np.linspace(-1, 1, 5)
CASES = {
    "uniform": (noise.Uniform(B), stats.uniform(-B, 2 * B)),
    "two-point": (noise.TwoPoint(B), discrete([-B, B], [1, 1])),
    "triangular": (noise.Triangular(B), stats.triang(0.5, -B, 2 * B)),
    "discrete uniform": (noise.DiscreteUniform(B, 5), discrete(FIVE, [1] * 5)),
    "binomial": (noise.Binomial(B, 4), discrete(FIVE, [1, 4, 6, 4, 1])),
    "three-point": (noise.ThreePoint(B, 0.4), discrete([-B, 0, B], [3, 4, 3])),
    "arcsine": (noise.Arcsine(B), beta(0.5)),
    "semicircle": (noise.Semicircle(B), beta(1.5)),
    "epanechnikov": (noise.Epanechnikov(B), beta(2)),
    "table": (noise.Table(FIVE, np.array([2, 3, 3, 3, 2]) / 13), discrete(FIVE, [2, 3, 3, 3, 2])),
    "mgf": (noise.FromMGF(lambda s: special.iv(0, B * s)), beta(0.5)),
}
every_law = pytest.mark.parametrize("name", CASES)


def atoms(name):
    """Points and weights that integrate smooth functions against the true law."""
    truth = CASES[name][1]
    if hasattr(truth, "xk"):
        return truth.xk, truth.pk
    if name == "triangular":
        x, w = special.roots_jacobi(40, 1, 0)
        return B * np.r_[-x - 1, x + 1] / 2, np.r_[w, w] / (2 * w.sum())
    alpha = 1 if name == "uniform" else truth.args[0]
    x, w = special.roots_jacobi(60, alpha - 1, alpha - 1)
    return B * x, w / w.sum()


def true_mgf(name, s):
    points, weights = atoms(name)
    return np.exp(np.multiply.outer(s, points)) @ weights


def unit_and_scale(law):
    (part,) = law.components(jnp.zeros(1))
    return part.standard, float(law.scale)


@functools.cache
def errors(name):
    truth, generator = CASES[name][1], np.random.default_rng(0)
    if hasattr(truth, "xk"):
        return generator.choice(truth.xk, ROWS, p=truth.pk)
    return truth.rvs(ROWS, random_state=generator)


def z_score(values, expected):
    values = np.asarray(values, float)
    return abs(values.mean(axis=-1) - expected) / stats.sem(values, axis=-1)


@every_law
def test_moments_and_mgf(name):
    law, (points, weights), s = CASES[name][0], atoms(name), np.linspace(-6, 6, 13)
    np.testing.assert_allclose(law.mgf(s), true_mgf(name, s), rtol=1e-10)
    expected = [weights @ points**k for k in range(11)]
    np.testing.assert_allclose(law.moments(10), expected, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"mgf", "semicircle", "epanechnikov"}))
def test_sampler_follows_the_law(name):
    law, truth = CASES[name]
    draws = np.asarray(law.sample(jax.random.key(1), 20_000))
    cuts = B * np.array([-1.01, -0.9, -0.6, -0.3, -0.1, 0.1, 0.3, 0.6, 0.9, 1.01])
    chances = truth.cdf(cuts)
    spread = np.sqrt(chances * (1 - chances) / len(draws))
    assert (abs((draws[:, None] <= cuts).mean(axis=0) - chances) <= 4 * spread + 1e-12).all()


@every_law
def test_partner_draws_invert_the_mgf_and_cancel_the_moments(name):
    law = CASES[name][0]
    v = np.asarray(law.sample_partner(jax.random.key(2), ROWS), float)
    s = np.array([0.5, 1, 2, 4]) / B
    assert z_score(np.cos(s[:, None] * v), 1 / true_mgf(name, s)).max() < 4
    powers = np.cumprod(np.tile(errors(name) + 1j * v, (6, 1)), axis=0)
    assert z_score(powers.real, 0).max() < 4
    assert z_score(powers.imag, 0).max() < 4


@every_law
def test_truncation_error_of_the_sampler(name, x64):
    """Integrates over the sampler's one uniform variable, so there is no Monte Carlo error."""
    unit, scale = unit_and_scale(CASES[name][0])
    logits = np.linspace(-36, 36, 200_001)
    weights = stats.logistic.pdf(logits) * (logits[1] - logits[0])
    v = scale * np.asarray(unit.partner_quantile(jnp.asarray(special.expit(logits))))
    s = np.linspace(0, 8, 9) / B
    np.testing.assert_allclose(np.cos(s[:, None] * v) @ weights, 1 / true_mgf(name, s), 0, 1e-6)
    exact = abs(unit.inverse_moments(6))[::2] * scale ** np.arange(0, 7, 2)
    np.testing.assert_allclose([weights @ (v * v) ** k for k in range(4)], exact, rtol=1e-6)


def test_closed_forms_hold_in_single_precision_out_to_the_last_draw():
    u = np.r_[2.0**-24, 1e-4, 0.25, 0.5, 0.875, 1 - 2.0**-24].astype(np.float32)
    for law, truth in [
        (noise.Uniform(1), stats.logistic(0, 1 / np.pi)),
        (noise.TwoPoint(1), stats.hypsecant(0, 2 / np.pi)),
    ]:
        found = unit_and_scale(law)[0].partner_quantile(jnp.asarray(u))
        np.testing.assert_allclose(found, truth.ppf(u.astype(float)), rtol=1e-6, atol=1e-7)


@every_law
def test_gauss_rule_of_20_nodes_has_39_right_moments(name):
    unit, scale = unit_and_scale(CASES[name][0])
    nodes, weights = unit.partner_rule(20)
    assert (np.diff(nodes) > 0).all() and (weights > 0).all()
    points, chances = atoms(name)
    with mpmath.workdps(50):
        series, inverse = [chances @ points**k / mpmath.factorial(k) for k in range(39)], [1]
        for n in range(1, 39):
            inverse.append(-sum(series[n - k] * inverse[k] for k in range(n)))
        expected = [float(abs(inverse[k]) * mpmath.factorial(k)) for k in range(0, 39, 2)]
    found = [weights @ (scale * nodes) ** k for k in range(0, 39, 2)]
    np.testing.assert_allclose(found, expected, rtol=1e-8)


def test_large_gauss_rules_match_known_ones():
    nodes, weights = unit_and_scale(noise.Gaussian(1).diagonal)[0].partner_rule(64)
    hermite = special.roots_hermitenorm(64)
    np.testing.assert_allclose(nodes, hermite[0], rtol=1e-12)
    np.testing.assert_allclose(weights, hermite[1] / math.sqrt(2 * math.pi), rtol=1e-10)
    nodes, weights = unit_and_scale(noise.Uniform(1))[0].partner_rule(101)
    assert weights @ np.cos(nodes) == pytest.approx(1 / math.sinh(1), rel=1e-13)


@every_law
def test_tail_rate_is_the_first_zero_of_the_characteristic_function(name):
    unit, scale = unit_and_scale(CASES[name][0])
    rate, phi = unit.tail_rate / scale, lambda t: true_mgf(name, 1j * t).real
    assert abs(phi(rate)) < 1e-10
    assert (phi(np.linspace(0, 0.99 * rate, 200)) > 0).all()


@pytest.mark.parametrize("alpha", [0.001, 7.3, 100])
def test_beta_family_to_its_limits(alpha):
    unit, _ = unit_and_scale(noise.SymmetricBeta(1, alpha))
    grid = np.linspace(1, 120, 1000)
    past = grid[np.argmax(special.jv(alpha - 0.5, grid) < 0)]
    zero = optimize.brentq(lambda t: special.jv(alpha - 0.5, t), past - 0.2, past)
    assert unit.tail_rate == pytest.approx(zero, rel=1e-9)
    quantile = unit.partner_quantile(jnp.array([0.1, 0.5, 0.9]))
    assert noise.admissibility(noise.SymmetricBeta(1, alpha)).min_density > -1e-12
    assert 1.1 < quantile[2] / unit.std < 1.3


def row_gradients(law, w, frequency):
    """Each row's corrected gradient for a quartic and a cosine, by giving it its own weights."""

    def loss(theta, x):
        return jnp.sum(theta[0] * x**4 + theta[1] * jnp.cos(frequency * x))

    corrected = ccsgd.corrected_loss(loss, law, rule=ccsgd.rules.MonteCarlo(1))
    return jax.jit(jax.grad(corrected))(jnp.ones((2, len(w))), w, key=3)


def check_unbiased_only_with_its_own_partner(law, u, frequency):
    z = 0.1
    clean = np.array([z**4, math.cos(frequency * z)])
    assert z_score(row_gradients(law, z + u, frequency), clean).max() < 4
    lookalike = noise.Gaussian(law.moments(2)[2])
    assert z_score(row_gradients(lookalike, z + u, frequency), clean).min() > 5


@every_law
def test_corrected_gradient_is_unbiased_and_a_gaussian_partner_is_not(name):
    law = CASES[name][0]
    unit, scale = unit_and_scale(law)
    check_unbiased_only_with_its_own_partner(law, errors(name), 0.35 * unit.tail_rate / scale)


def test_corrected_gradient_under_a_sum_of_laws():
    law = noise.Uniform(B) + 0.25 * noise.TwoPoint(B) + noise.Gaussian(std=0.1)
    normal = np.random.default_rng(1).normal(0, 0.1, ROWS)
    u = errors("uniform") + 0.25 * errors("two-point")[::-1] + normal
    check_unbiased_only_with_its_own_partner(law, u, 1.5)


def test_corrected_gradient_under_a_linear_map_of_different_laws():
    matrix, z = np.array([[1.0, 0.2], [0.3, -0.6]]), np.array([0.1, -0.2])
    law = noise.LinearMap(matrix, noise.Columns([noise.Uniform(B), noise.TwoPoint(B)]))
    w = z + np.c_[errors("uniform"), errors("two-point")[::-1]] @ matrix.T
    features = lambda x: jnp.stack([x[..., 0] ** 3 * x[..., 1], jnp.cos(x.sum(axis=-1))])

    def bias(omega):
        loss = lambda theta, x: jnp.sum(theta * features(x))
        corrected = ccsgd.corrected_loss(loss, omega, rule=ccsgd.rules.MonteCarlo(1))
        return z_score(jax.jit(jax.grad(corrected))(jnp.ones((2, ROWS)), w, key=0), features(z))

    assert bias(law).max() < 4
    assert bias(B**2 * matrix @ np.diag([1 / 3, 1]) @ matrix.T).min() > 5


SKEWED = discrete([-1, 0, 3], [0.6, 0.2, 0.2])


@pytest.mark.parametrize(
    ("law", "truth"),
    [
        (noise.Laplace(0.7), stats.laplace(0, 0.7)),
        (noise.Gamma(0.5, alpha=2), stats.gamma(2, -1, 0.5)),
        (noise.StudentT(0.5, df=9), stats.t(9, 0, 0.5)),
        (noise.Table(SKEWED.xk, SKEWED.pk), SKEWED),
        (noise.Moments([SKEWED.moment(k) for k in range(5)]), SKEWED),
        (noise.FromMGF(lambda s: 1 / (1 - 0.49 * s**2)), stats.laplace(0, 0.7)),
        (noise.FromMGF(lambda s: np.exp(np.expm1(s) - s)), stats.poisson(1, -1)),
    ],
)
def test_laws_without_a_partner_correct_polynomials_and_refuse_the_rest(law, truth):
    moments = np.array([truth.moment(k) for k in range(5)])
    np.testing.assert_allclose(law.moments(4), moments, rtol=1e-9, atol=1e-12)
    # The corrected quartic is a quartic in w, so five values give its mean over U.
    corrected = ccsgd.corrected_loss(lambda theta, x: jnp.sum(theta * x**4), law)
    z, u = 0.5, np.linspace(-2, 2, 5)
    values = jax.jit(jax.grad(corrected))(jnp.ones(5), z + u, key=0)
    mean = np.polynomial.polynomial.polyfit(u, np.asarray(values, float), 4) @ moments
    assert mean == pytest.approx(z**4, abs=1e-3)
    with pytest.raises(ValueError, match="no partner"):
        law.sample_partner(jax.random.key(0), 3)
    with pytest.raises(ccsgd.NotAnalyticError, match="no partner"):
        ccsgd.corrected_loss(lambda theta, x: jnp.exp(theta * x), law)(1.0, u, key=0)


@pytest.mark.parametrize(
    ("law", "truth"),
    [
        (noise.Laplace(0.7), stats.laplace(0, 0.7)),
        (noise.Gamma(0.5), stats.expon(-0.5, 0.5)),
        (noise.StudentT(0.5, df=3), stats.t(3, 0, 0.5)),
    ],
)
def test_laws_without_a_partner_can_be_sampled(law, truth):
    assert stats.kstest(law.sample(jax.random.key(0), 20_000), truth.cdf).pvalue > 1e-3


def test_mgfs_of_laws_without_a_partner():
    np.testing.assert_allclose(noise.Laplace(2).mgf([0, 0.25, 0.5, 1]), [1, 4 / 3, np.inf, np.inf])
    expected = [math.e / 2, 2 * math.exp(-0.5), np.inf]
    np.testing.assert_allclose(noise.Gamma(1).mgf([-1, 0.5, 2]), expected)
    np.testing.assert_allclose(noise.StudentT(1, 5).mgf([0, 0.1]), [1, np.inf])
