"""The mean corrected gradient is the clean gradient, for every rule that is offered as unbiased."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ccsgd_jax as ccsgd
from ccsgd_jax import noise, rules
from ccsgd_jax._numerics._keys import as_key

pytestmark = pytest.mark.optimised

DRAWS = 12_000
RNG = np.random.default_rng(0)
FACTOR = np.array([[0.5, 0.0], [0.3, 0.35], [-0.2, 0.4]])
OMEGA = FACTOR @ FACTOR.T  # correlated, of rank 2
CLEAN, RESPONSE = RNG.normal(size=(4, 3)) * 0.7, RNG.normal(size=4)
THETA = np.array([0.9, -0.2, 0.6])


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@jax.custom_vjp
def dense(x, theta):
    return x @ theta


dense.defvjp(
    lambda *both: (dense(*both), both), lambda both, g: (g[:, None] * both[1], g @ both[0])
)


def real_carry(theta, x, y):
    return lax.scan(lambda total, row: (0.8 * total + (row @ theta) ** 2, None), 0.0, x)[0]


def recurrent(theta, x, y):
    step = lambda h, column: (0.7 * h + jnp.sin(theta[0] * column), None)
    return (theta[1] * lax.scan(step, jnp.zeros(len(x)), x.T)[0] - y) ** 2


def residual_dot(theta, x, y):
    residual = jnp.cos(x) @ theta - y
    return residual @ residual


LOSSES = {
    "quartic": lambda theta, x, y: ((x**2 + x * x[:, ::-1]) @ theta - y) ** 2,
    "poisson": lambda theta, x, y: jnp.mean(jnp.exp(x @ theta) - y * (x @ theta)),
    "sine features": lambda theta, x, y: jnp.mean((jnp.sin(1.2 * x) @ theta - y) ** 2),
    "l2_loss": lambda theta, x, y: optax.l2_loss(x @ theta, y),
    "var": lambda theta, x, y: jnp.var(x * theta),
    "norm squared": lambda theta, x, y: jnp.linalg.norm(x * theta) ** 2,
    "real carry": real_carry,
    "recurrent": recurrent,
    "dot over rows": residual_dot,
    "rows interact": lambda theta, x, y: jnp.mean(jnp.cos(x @ theta)) ** 2,
    "gradient reversal": lambda theta, x, y: jnp.cos(reversed_gradient(x @ theta)),
}


def errors(estimator, loss_fn, sample, clean=CLEAN, theta=THETA):
    """The mean corrected and naive gradients' distances from the truth, in standard errors."""

    def plain(theta, x):
        return jnp.mean(loss_fn(theta, x, RESPONSE))

    def gradients(key):
        noise_key, key = jax.random.split(key)
        w = jax.tree.map(jnp.add, clean, sample(noise_key))
        return jax.grad(estimator)(theta, w, RESPONSE, key=key), jax.grad(plain)(theta, w)

    @jax.jit
    def run():
        keys = jax.random.split(as_key(1), DRAWS)
        return jax.vmap(gradients)(keys), jax.grad(plain)(theta, clean)

    draws, truth = jax.tree.map(lambda x: np.asarray(x, float), run())
    return [np.max(abs(g.mean(0) - truth) / (g.std(0) / DRAWS**0.5 + 1e-6)) for g in draws]


def assert_unbiased(loss_fn, omega, sample, rule, **where):
    estimator = ccsgd.corrected_loss(loss_fn, omega, rule=rule)
    corrected, naive = errors(estimator, loss_fn, sample, **where)
    assert corrected < 4
    assert naive > 8


def correlated(key):
    return jax.random.normal(key, (4, 2)) @ FACTOR.T


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    "rule",
    [None, rules.MonteCarlo(2), rules.SphericalRadial(), rules.SphericalRadial(5)],
    ids=str,
)
def test_correlated_singular_noise(name, rule):
    assert_unbiased(LOSSES[name], OMEGA, correlated, rule)


@pytest.mark.parametrize("name", ["quartic", "l2_loss", "var", "norm squared", "real carry"])
def test_exact_rule(name):
    assert_unbiased(LOSSES[name], OMEGA, correlated, rules.Exact())


SCALES = RNG.uniform(0.2, 0.6, size=(4, 3))


@pytest.mark.parametrize("name", ["poisson", "sine features"])
@pytest.mark.parametrize(
    ("omega", "sd"),
    [
        (0.2, 0.2**0.5),
        ([0.25, 0, 0.09], np.array([0.5, 0, 0.3])),
        (noise.Gaussian(std=SCALES), SCALES),
        (noise.Gaussian(std=SCALES[:, :1]), SCALES[:, :1]),
    ],
    ids=["scalar", "per feature", "per entry", "per row"],
)
def test_diagonal_noise(name, omega, sd):
    assert_unbiased(LOSSES[name], omega, lambda key: sd * jax.random.normal(key, (4, 3)), None)


@pytest.mark.parametrize("rule", [None, rules.MonteCarlo(1)], ids=str)
def test_pytree_inputs_with_clean_and_integer_leaves(rule):
    clean = {"a": CLEAN, "b": CLEAN[:, 0], "exact": CLEAN[:, 1], "group": np.array([0, 2, 1, 0])}

    def loss_fn(theta, x, y):
        return jnp.cos(x["a"] @ theta + x["b"] * theta[x["group"]] + abs(x["exact"]))

    def sample(key):
        u = jax.random.normal(key, (4, 3))
        return {"a": u[:, :2] @ FACTOR.T, "b": 0.5 * u[:, 2], "exact": 0.0, "group": 0}

    omega = {"a": OMEGA, "b": 0.25, "exact": None, "group": None}
    assert_unbiased(loss_fn, omega, sample, rule, clean=clean)


@pytest.mark.parametrize("theta", [[0.9, -0.2, 0.6], [0.0, 0.0, 0.0], [0.7, 0.0, 0.0]], ids=str)
def test_two_linear_forms_even_when_they_vanish_or_coincide(theta):
    def loss_fn(theta, x, y):
        first, second = x @ theta, x @ (theta * np.array([1.0, 2, -1]))
        return jnp.exp(first) * jnp.cos(second) + (first + x[:, 0]) ** 2

    sample = lambda key: 0.5 * jax.random.normal(key, (4, 6))
    wide = lambda theta, x, y: loss_fn(theta, x[:, :3] + x[:, 3:] / 2, y)
    clean = np.hstack([CLEAN, CLEAN[::-1]])
    assert_unbiased(wide, 0.25, sample, rules.MonteCarlo(1), clean=clean, theta=np.array(theta))


def test_one_observation_without_a_row_axis():
    loss_fn = lambda theta, x, y: (jnp.sin(x) @ theta - y[0]) ** 2
    assert_unbiased(loss_fn, OMEGA, lambda key: correlated(key)[0], None, clean=CLEAN[0])


def heads(theta, x):
    return x @ jnp.resize(theta, 6), x @ jnp.resize(theta[::-1] ** 2, 6)


WIDE = {
    "custom affine layer": lambda theta, x, y: (dense(x[:, :3], theta) - y) ** 2,
    "teacher": lambda t, x, y: (heads(t, x)[0] - lax.stop_gradient(heads(t, x)[1])) ** 2,
    "reversed head": lambda t, x, y: heads(t, x)[0] * reversed_gradient(heads(t, x)[1]),
    "complex form": lambda t, x, y: t[0] * abs(jnp.fft.rfft(x)[:, 1]) ** 2,
    "poisson pmf": lambda t, x, y: jax.scipy.stats.poisson.logpmf(2, 3 * jnp.exp(heads(t, x)[0])),
    "normal pdf": lambda t, x, y: jax.scipy.stats.norm.logpdf(y, 0, jnp.exp(heads(t, x)[1] / 2)),
}


@pytest.mark.parametrize("name", WIDE)
@pytest.mark.parametrize("rule", [None, rules.MonteCarlo(3)], ids=str)
def test_losses_of_few_linear_forms(name, rule):
    sample = lambda key: 0.5 * jax.random.normal(key, (4, 6))
    assert_unbiased(WIDE[name], 0.25, sample, rule, clean=np.hstack([CLEAN, CLEAN[::-1]]))
