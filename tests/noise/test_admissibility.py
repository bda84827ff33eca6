import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from ccsgd_jax import noise
from ccsgd_jax.noise._admissibility import apply_criteria


def three_point(p):
    return noise.Table([-1, 0, 1], [(1 - p) / 2, p, (1 - p) / 2])


@pytest.mark.parametrize(
    "law",
    [
        noise.Gaussian(2.0).diagonal,
        noise.Uniform(1),
        noise.TwoPoint(1),
        noise.Triangular(1),
        noise.DiscreteUniform(1, 3),
        noise.DiscreteUniform(1, 2**24),
        noise.Binomial(1, 2),
        noise.Binomial(1, 1000),
        noise.ThreePoint(1, 0.0),
        noise.ThreePoint(1, 0.5),
        noise.Arcsine(1),
        noise.Semicircle(1),
        noise.Epanechnikov(1),
        noise.SymmetricBeta(1, 100),
    ],
    ids=lambda law: str(law.standard),
)
def test_the_criteria_accept_every_built_in_pair(law):
    assert apply_criteria(law.standard).admissible
    verdict = noise.admissibility(law)
    assert verdict and not verdict.numerical
    assert verdict.hankel_positive and verdict.min_density > -1e-12 and verdict.kurtosis <= 3


@pytest.mark.parametrize(
    ("p", "reason", "numerical"),
    [(0.9, "kurtosis is 10", False), (0.6, "Hankel", False), (0.5001, "Fourier", True)],
)
def test_three_point_laws_past_one_half_are_rejected(p, reason, numerical):
    verdict = noise.admissibility(three_point(p))
    assert not verdict and reason in verdict.reason and verdict.numerical == numerical
    assert verdict.kurtosis == pytest.approx(1 / (1 - p))
    assert not noise.admissibility(noise.ThreePoint(1, p))
    assert not noise.admissibility(noise.FromMGF(lambda s: p + (1 - p) * np.cosh(s)))
    with pytest.raises(ValueError, match=reason):
        three_point(p).sample_partner(jax.random.key(0), 3)


def test_the_fourier_evidence_matches_the_closed_form():
    # With cosh t = p / (1 − p), the transform is proportional to sin(tv) / sinh(πv).
    t, v = math.acosh(9), np.linspace(1e-6, 5, 100_000)
    density = np.sin(t * v) / np.sinh(np.pi * v)
    expected = density.min() / density.max()
    assert noise.admissibility(three_point(0.9)).min_density == pytest.approx(expected, rel=1e-4)


@given(st.lists(st.floats(0.05, 3), min_size=1, max_size=4), st.sampled_from([1e-9, 1, 1e9]))
def test_sums_of_signs_are_admissible_in_any_units(sizes, unit):
    values = np.zeros(1)
    for size in sizes:
        values = np.r_[values - size, values + size]
    verdict = noise.admissibility(noise.Table(unit * values))
    assert verdict.admissible and verdict.numerical


@pytest.mark.parametrize(
    ("mgf", "variance", "rate"),
    [
        (lambda s: np.exp(2e-12 * s**2), 4e-12, math.inf),
        (lambda s: jnp.sinh(1e5 * s) / (1e5 * s), 1e10 / 3, math.pi / 1e5),
        (lambda s: np.cosh(s) * np.exp(s**2 / 2), 2, math.pi / 2),
        (lambda s: 3 * (s * np.cosh(s) - np.sinh(s)) / s**3, 1 / 5, 4.493409457909064),
        (lambda s: 2 * (np.cosh(s) - 1) / s**2, 1 / 6, 2 * math.pi),
    ],
)
def test_a_users_mgf_gets_a_sampler_under_jit(mgf, variance, rate):
    v = jax.jit(lambda key: noise.FromMGF(mgf).sample_partner(key, 50_000))(jax.random.key(0))
    squares = np.asarray(v, float) ** 2
    assert abs(squares.mean() - variance) < 4 * stats.sem(squares)
    law = noise.FromMGF(mgf)
    assert noise.admissibility(law).numerical
    assert law.moments(2)[2] == pytest.approx(variance, rel=1e-12)
    assert law.standard.tail_rate / law.scale == pytest.approx(rate, rel=1e-6)
    assert law.standard.partner_rule(20)[1].sum() == pytest.approx(1, rel=1e-12)


@pytest.mark.parametrize(
    ("law", "reason"),
    [
        (noise.Laplace(1), "not finite everywhere"),
        (noise.StudentT(1, 5), "not finite everywhere"),
        (noise.FromMGF(lambda s: 1 / (1 - s**2) ** 2), "not finite everywhere"),
        (noise.FromMGF(lambda s: np.pi * s / np.sin(np.pi * s)), "not finite everywhere"),
        (noise.FromMGF(lambda s: np.exp(s**2) / (1 - s**2 / 30)), "not finite everywhere"),
        (
            noise.FromMGF(lambda s: np.where(abs(s) < 1, 1 / (1 - s**2), np.inf)),
            "not finite everywhere",
        ),
        (noise.Gamma(1), "asymmetric"),
        (noise.Table([-1, 2], [2 / 3, 1 / 3]), "asymmetric"),
        (noise.FromMGF(lambda s: (2 * np.exp(-s) + np.exp(2 * s)) / 3), "asymmetric"),
        (noise.Moments([1, 0, 1, 0, 3]), "moments"),
        (noise.FromMGF(lambda s: (np.exp(s**2 / 2) + np.exp(s**2)) / 2), "Hankel"),
        (noise.Columns([noise.Uniform(1), 1.0 * noise.Laplace(1)]), "not finite everywhere"),
    ],
)
def test_refusals_give_the_reason(law, reason):
    verdict = noise.admissibility(law)
    assert not verdict and reason in verdict.reason


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: noise.Table([0, 1]), "mean 0.5"),
        (lambda: noise.Table([-1, 1], [0.5, 0.6]), "sum to 1"),
        (lambda: noise.Table([-1, 0, 1], [0.6, -0.2, 0.6]), "non-negative"),
        (lambda: noise.Table([-1, 1], [1.0]), "one for each"),
        (lambda: noise.Table(np.linspace(-1, 1, 10_001)), "limit"),
        (lambda: noise.Table([-1, np.nan]), "finite"),
        (lambda: noise.FromMGF(math.cosh), "complex arrays"),
        (lambda: noise.FromMGF(special.i0), "complex arrays"),
        (lambda: noise.FromMGF(lambda s: np.cosh(abs(s))), "not analytic"),
        (lambda: noise.FromMGF(lambda s: np.where(s == 0, 1, np.inf)), "not finite everywhere"),
        (lambda: noise.FromMGF(lambda s: 1.1 * np.cosh(s)), "1 at s = 0"),
        (lambda: noise.FromMGF(lambda s: 1 + s**2), "No law"),
        (lambda: noise.FromMGF(lambda s: np.exp(s + s**2)), "mean 1"),
        (lambda: noise.FromMGF(np.cosh).sample(jax.random.key(0)), "cannot be sampled"),
        (lambda: noise.Moments([0, 1, 0]), "from order 0"),
        (lambda: noise.Moments([1, 0, 1, 0, 0.5]), "No law"),
        (lambda: noise.Moments([1, 0, 1, 1]).moments(4), "only to order 3"),
        (lambda: noise.StudentT(1, 4).moments(4), "no moment of order 4"),
        (lambda: noise.Binomial(1, 2.5), "whole number"),
        (lambda: noise.DiscreteUniform(1, 1), "from 2"),
        (lambda: noise.Uniform(-1), "negative"),
        (lambda: jax.jit(lambda p: noise.ThreePoint(1, p))(0.3), "cannot be traced"),
    ],
)
def test_bad_laws(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_untidy_tables_are_the_same_law():
    untidy = noise.Table([1, -1, 7, 1, 0], np.float32([0.1, 0.3, 0, 0.2, 0.4]))
    np.testing.assert_allclose(untidy.moments(6), noise.ThreePoint(1, 0.4).moments(6), rtol=1e-6)
    assert noise.admissibility(untidy)
    assert noise.Table([0]).components(jnp.zeros(3)) == []
