"""Deterministic rules against closed forms, the choice of rule, and the limits."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ccsgd_jax as ccsgd
from ccsgd_jax import noise, rules
from ccsgd_jax._correction import NoisyLoss, _chunks, default_rule, read_batch

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)


def hermite_gradient(loss_fn, theta, w, sd, nodes=12):
    """The exact corrected gradient of a per-row loss, by native complex Gauss-Hermite sums."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    grid = np.array(list(itertools.product(range(nodes), repeat=w.shape[1])))
    v, weights = sd * points[grid], (weights / weights.sum())[grid].prod(1)
    mean = lambda theta: weights @ jax.vmap(lambda v: loss_fn(theta, w + 1j * v).real.mean())(v)
    return jax.jit(jax.grad(mean))(theta)


def gradient(loss_fn, omega, theta, w, rule=None, key=0):
    loss = ccsgd.corrected_loss(loss_fn, omega, rule=rule)
    return jax.jit(jax.grad(loss))(theta, w, key=key)


def power_of_features(degree):
    return lambda theta, x: (x @ theta) ** (degree - 1) * x[:, 0] + jnp.sum(x**degree * theta, 1)


@pytest.mark.parametrize(
    ("rule", "degree", "d"),
    [
        (rules.SphericalRadial(), 3, 3),
        *((rules.SphericalRadial(5, repeats=2), 5, d) for d in (1, 2, 3, 4)),
        (rules.Gauss(3), 5, 3),
        (rules.Gauss(4), 7, 2),
        *((rules.Exact(), degree, 3) for degree in (2, 3, 4, 7)),
    ],
    ids=str,
)
def test_rules_are_exact_up_to_their_degree(rule, degree, d):
    theta, w, loss_fn = RNG.normal(size=d), RNG.normal(size=(5, d)), power_of_features(degree)
    truth = hermite_gradient(loss_fn, theta, w, 0.5, nodes=4)
    np.testing.assert_allclose(gradient(loss_fn, 0.25, theta, w, rule), truth, 1e-9)


def test_a_glm_needs_a_rule_of_one_dimension_and_is_smooth_at_zero():
    w, omega = RNG.normal(size=(6, 300)), RNG.uniform(size=300)
    loss = ccsgd.corrected_loss(lambda t, x: jnp.exp(x @ t) - x @ t, omega, rule=rules.Gauss(12))
    truth = lambda t: jnp.mean(jnp.exp(w @ t - t**2 @ omega / 2) - w @ t)
    ours, theirs = (
        jax.jit(lambda t, f=f: (jax.grad(f)(t), jax.hessian(f)(t)))
        for f in (lambda t: loss(t, w, key=0), truth)
    )
    for theta in (RNG.normal(size=300) / 20, np.zeros(300)):
        for mine, expected in zip(ours(theta), theirs(theta), strict=True):
            np.testing.assert_allclose(mine, expected, atol=1e-10)


def test_three_linear_forms_are_smooth_at_zero():
    w = RNG.normal(size=(4, 6))
    loss = ccsgd.corrected_loss(lambda t, x: jnp.exp(x @ t).sum(1) ** 2, 0.2, rule=rules.Gauss(7))

    def truth(t):
        pairs = (t[:, :, None] + t[:, None]).reshape(6, -1)
        return jnp.exp(w @ pairs - 0.1 * (pairs**2).sum(0)).sum(1).mean()

    ours, theirs = jax.jit(jax.hessian(lambda t: loss(t, w, key=0))), jax.jit(jax.hessian(truth))
    for theta in (RNG.normal(size=(6, 3)) / 9, np.zeros((6, 3))):
        np.testing.assert_allclose(ours(theta), theirs(theta), atol=1e-6)


def test_gauss_rules_converge_for_bounded_noise():
    # E Re cos(w + iV) = cos(w) / φ_U(1), and φ_U(1) = sin(b) / b.
    w = RNG.normal(size=(4, 1))
    found = gradient(lambda t, x: t * jnp.cos(x), noise.Uniform(0.6), 1.0, w, rules.Gauss(8))
    assert found == pytest.approx(np.cos(w).mean() * 0.6 / np.sin(0.6), rel=1e-8)


def test_shared_nodes_stay_exact_when_rows_interact():
    w = RNG.normal(size=(3, 2))
    found = gradient(
        lambda t, x: t * jnp.mean(x) ** 2 + t * jnp.var(x), 0.3, 1.0, w, rules.Gauss(2)
    )
    assert found == pytest.approx(np.mean(w**2) - 0.3)


# Laws without a partner, each with nodes and weights that give its moments exactly.
LAGUERRE = np.polynomial.laguerre.laggauss(5)
SKEWED = np.array([-0.4, 0.1, 1.1]), np.array([0.4, 0.5, 0.1])
PARTNERLESS = {
    "laplace": (
        noise.Laplace(0.4),
        0.4 * np.concatenate([LAGUERRE[0], -LAGUERRE[0]]),
        np.tile(LAGUERRE[1], 2) / 2,
    ),
    "skewed": (noise.Table(*SKEWED), *SKEWED),
}


def over_noise(name, z):
    """One row for each value of the noise on the row z, and their probabilities."""
    _, values, weights = PARTNERLESS[name]
    grid = np.array(list(itertools.product(range(len(values)), repeat=len(z))))
    return z + values[grid], weights[grid].prod(1)


@settings(max_examples=12)
@given(st.sampled_from(list(PARTNERLESS)), st.integers(2, 7), st.integers(1, 3))
def test_moments_alone_correct_a_polynomial(name, degree, d):
    theta, z = np.random.default_rng(degree).normal(size=(2, d))
    w, weights = over_noise(name, z)
    loss_fn = power_of_features(degree)
    weighted = lambda theta, x: len(w) * weights * loss_fn(theta, x)
    truth = jax.grad(lambda theta: loss_fn(theta, z[None])[0])(theta)
    found = gradient(weighted, PARTNERLESS[name][0], theta, w, rules.Exact())
    np.testing.assert_allclose(found, truth, atol=1e-7)


@pytest.mark.parametrize("name", PARTNERLESS)
@pytest.mark.parametrize("degree", [3, 4])
def test_draws_need_no_partner_either(name, degree):
    theta, w, law = np.array([0.7, -0.4]), RNG.normal(size=(2, 2)), PARTNERLESS[name][0]
    loss_fn = lambda theta, x: power_of_features(degree)(theta, x.mean(0, keepdims=True) * 2**0.5)
    draw = lambda key: gradient(loss_fn, law, theta, w, rules.MonteCarlo(1), key)
    draws = jax.vmap(draw)(jnp.arange(100_000))
    truth, error = gradient(loss_fn, law, theta, w, rules.Exact()), draws.std(0) / len(draws) ** 0.5
    assert np.all(abs(draws.mean(0) - truth) < 4 * error)
    assert np.any(abs(gradient(loss_fn, 0, theta, w) - truth) > 8 * error)


def test_a_skewed_cubic_in_many_dimensions():
    w, (values, weights) = RNG.normal(size=(2, 1500)), SKEWED
    found = gradient(
        lambda t, x: t * jnp.sum(x**3, 1), PARTNERLESS["skewed"][0], 1.0, w, rules.Exact()
    )
    truth = np.sum(w**3 - 3 * w * (weights @ values**2) - weights @ values**3, 1).mean()
    assert found == pytest.approx(truth)


@pytest.mark.parametrize(
    ("function", "omega", "rule", "message"),
    [
        (jnp.sin, 0.1, rules.Gauss(9), "more than 100,000 nodes"),
        (lambda x: x**12, 0.1, rules.Exact(), "more than 100,000 nodes"),
        (jnp.sin, 0.1, rules.Exact(), "needs a polynomial"),
        (jnp.sin, noise.Uniform(0.1), rules.SphericalRadial(), "needs Gaussian"),
        (jnp.sin, noise.Laplace(0.1), None, "(?s)no partner.*polynomial.*`sin`"),
        (lambda x: x**4, noise.Laplace(0.1), rules.Gauss(3), "rules.Exact"),
        (jnp.sin, noise.Replicates(axis=1), rules.Gauss(3), "replicates"),
    ],
)
def test_what_a_rule_cannot_do_is_refused(function, omega, rule, message):
    with pytest.raises(ValueError, match=message):
        gradient(lambda t, x: t * function(x), omega, 1.0, np.ones((2, 40)), rule)


@pytest.mark.parametrize(
    "make",
    [lambda: rules.MonteCarlo(0), lambda: rules.Gauss(2.5), lambda: rules.SphericalRadial(4)],
)
def test_bad_sizes(make):
    with pytest.raises(ValueError, match=r"whole number|3 or 5"):
        make()


@pytest.mark.parametrize(
    ("loss_fn", "d", "rule"),
    [
        (lambda t, x: (x @ t - 1) ** 2, 500, rules.Exact()),
        (lambda t, x: jnp.exp(x @ t) - x @ t, 500, rules.SphericalRadial()),
        (lambda t, x: (jnp.sin(x) @ t) ** 2, 3, rules.SphericalRadial(5)),
        (lambda t, x: (jnp.sin(x) @ t) ** 2, 500, rules.MonteCarlo(1)),
        (lambda t, x: (jnp.sin(x) @ t).mean() ** 2, 3, rules.MonteCarlo(1)),
    ],
)
def test_the_default(loss_fn, d, rule):
    assert (
        default_rule(NoisyLoss(loss_fn, jnp.ones(d), read_batch(0.1, jnp.ones((32, d)), ())))
        == rule
    )


def test_m_draws_divide_the_variance_by_m():
    # Re (iV)² = -V² has variance 2.
    for m in (1, 8):
        loss = ccsgd.corrected_loss(lambda _, x: x**2, 1.0, rule=rules.MonteCarlo(m))
        draws = jax.jit(jax.vmap(lambda key, f=loss: f(None, jnp.zeros(1), key=key)))(
            jnp.arange(9999)
        )
        squares = (draws + 1) ** 2
        assert abs(squares.mean() - 2 / m) < 4 * squares.std() / math.sqrt(len(draws))


@pytest.mark.parametrize("rule", [rules.MonteCarlo(7), rules.SphericalRadial(5)], ids=str)
def test_chunks_change_no_derivative(rule, monkeypatch):
    theta, w = RNG.normal(size=3), RNG.normal(size=(4, 3))

    def derivatives():
        def loss(theta, omega):
            corrected = ccsgd.corrected_loss(
                lambda t, x: jnp.sin(x * t).sum(1) ** 2, omega, rule=rule
            )
            return corrected(theta, w, key=0)

        everything = lambda *at: (jax.value_and_grad(loss, (0, 1))(*at), jax.hessian(loss)(*at))
        return jax.tree.leaves(jax.jit(everything)(theta, 0.1))

    together = derivatives()
    monkeypatch.setattr(_chunks, "_CPU_CHUNK", 100)
    monkeypatch.setattr(_chunks, "_FEWEST_IN_A_CHUNK", 1)
    monkeypatch.setattr(_chunks, "_LARGEST_CHUNK", 100)
    for chunked, expected in zip(derivatives(), together, strict=True):
        np.testing.assert_allclose(chunked, expected, 1e-10)


def test_memory_does_not_grow_with_the_nodes(monkeypatch):
    monkeypatch.setattr(_chunks, "_LARGEST_CHUNK", _chunks._CPU_CHUNK)

    def temporary_bytes(m):
        loss = ccsgd.corrected_loss(lambda t, x: jnp.sin(x @ t) ** 2, 0.1, rule=rules.MonteCarlo(m))
        step = jax.jit(jax.grad(loss)).lower(jnp.ones((20, 30)), jnp.ones((200, 20)), key=0)
        return step.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10_000) < 1.5 * temporary_bytes(100)
