"""Every way of writing the noise gives the covariance that it says."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag

import ccsgd_jax as ccsgd
from ccsgd_jax import noise
from ccsgd_jax.noise._omega import as_laws, laws_by_leaf

FULL = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])
SINGULAR = np.array([[1.0, 2, 0], [2, 4, 0], [0, 0, 0]])
MAP = np.array([[1.0, 0], [2, -1], [0, 3]])


def parts(omega, shape=(2, 3)):
    (law,) = laws_by_leaf(as_laws(omega), np.zeros(shape))
    return [part for part in law.components(np.zeros(shape)) if not part.vanishing]


def covariance(omega, shape=(2, 3)):
    """That of all the entries of the inputs."""
    total = jnp.zeros((np.prod(shape),) * 2)
    for part in parts(omega, shape):
        basis = np.eye(np.prod(part.shape)).reshape(-1, *part.shape)
        images = jax.vmap(part.spread)(jnp.asarray(basis)).reshape(len(basis), -1)
        total += part.standard.moments(2)[2] * images.T @ images
    return total


@pytest.mark.parametrize(
    ("omega", "rows", "variables"),
    [
        (2, [2 * np.eye(3)] * 2, 3),
        (0.0, [np.zeros((3, 3))] * 2, 0),
        (np.zeros((3, 3)), [np.zeros((3, 3))] * 2, 0),
        ([1, 0, 4], [np.diag([1, 0, 4])] * 2, 2),
        (pd.Series([1, 0, 4], index=["a b", 2, "λ"]), [np.diag([1, 0, 4])] * 2, 2),
        (FULL.tolist(), [FULL] * 2, 3),
        (pd.DataFrame(FULL).convert_dtypes(), [FULL] * 2, 3),
        (SINGULAR.astype(int), [SINGULAR] * 2, 1),
        (jnp.asarray(np.outer([0.1, 0.7, 0.3], [0.1, 0.7, 0.3])), None, 1),
        (np.stack([FULL, SINGULAR]), [FULL, SINGULAR], 3),
        (noise.Gaussian(std=[[1], [2]]), [np.eye(3), 4 * np.eye(3)], 3),
        (noise.Gaussian(std=[[1, 0, 0], [2, 0, 3]]), [np.diag([1, 0, 0]), np.diag([4, 0, 9])], 2),
        (np.array([[1], [-2]]) * noise.Gaussian(FULL), [FULL, 4 * FULL], 3),
        (0 * noise.Gaussian(FULL), [0 * FULL] * 2, 0),
        (sum([noise.Gaussian(SINGULAR), noise.Uniform(3)]), [SINGULAR + 3 * np.eye(3)] * 2, 4),
        (noise.LinearMap(MAP, noise.TwoPoint([1, 2])), [MAP @ np.diag([1, 4]) @ MAP.T] * 2, 2),
        (noise.Columns([noise.Uniform(3), None, 2]), [np.diag([3, 0, 2])] * 2, 2),
        (
            noise.Columns({(2, 0): [[1, 0.5], [0.5, 2]], 1: 2 * noise.TwoPoint([[1], [0]])}),
            [[[2, 0, 0.5], [0, v, 0], [0.5, 0, 1]] for v in (4, 0)],
            3,
        ),
    ],
)
def test_forms_of_omega(omega, rows, variables):
    rows = [omega] * 2 if rows is None else rows
    laws = pickle.loads(pickle.dumps(as_laws(as_laws(omega))))
    np.testing.assert_allclose(jax.jit(covariance)(laws), block_diag(*rows), atol=1e-5)
    assert sum(part.shape[1] for part in parts(omega)) == variables
    assert all(part.by_row and part.shape[0] == 2 for part in parts(omega))
    (law,) = laws_by_leaf(laws, np.zeros((2, 3)))
    variances = np.broadcast_to(law.moments(2)[2], (2, 3))
    np.testing.assert_allclose(variances, np.diagonal(np.array(rows), 0, 1, 2), atol=1e-6)


@given(st.integers(0, 2**31), st.integers(2, 12), st.integers(1, 12))
def test_rank_and_factor_do_not_depend_on_units(seed, size, rank):
    generator = np.random.default_rng(seed)
    units = 10.0 ** generator.uniform(-9, 9, (size, 1))
    loadings = generator.normal(size=(size, rank))
    factor = noise.Gaussian((units * loadings) @ (units * loadings).T).factor / units
    assert factor.shape == (size, min(size, rank))
    np.testing.assert_allclose(factor @ factor.T, loadings @ loadings.T, atol=1e-11)


def test_wide_inputs_never_meet_a_square_matrix():
    width = 200_000
    for law in [
        noise.Gaussian(np.arange(width) % 2),
        noise.Columns({range(0, width, 2): noise.Uniform(1), 1: 0.5}),
    ]:
        program = jax.make_jaxpr(law.sample_partner, static_argnums=1)(
            jax.random.key(0), (2, width)
        )
        assert max(v.aval.size for e in program.eqns for v in e.outvars) <= 2 * width
    assert len(parts(noise.Columns([noise.Uniform(b) for b in range(1, 501)]), (2, 500))) == 1


@pytest.mark.parametrize("omega", [FULL, 0.5 * np.eye(3), np.array([1.0, 2, 3])])
def test_a_traced_omega_gives_the_same_draws_and_the_right_derivatives(omega, x64):
    draws = jnp.arange(6.0).reshape(2, 3)
    traced = jax.jit(lambda omega: parts(omega)[0].spread(draws))(omega)
    np.testing.assert_allclose(traced, parts(omega)[0].spread(draws), atol=1e-12)
    # tr(AΩ) is linear in Ω, so its gradient is A and its Hessian is zero.
    trace = lambda omega: jnp.sum(FULL * covariance(omega, (1, 3)))
    gradient, curvature = jax.jit(lambda o: jax.jvp(jax.grad(trace), (o,), (o**2,)))(omega)
    np.testing.assert_allclose(gradient, FULL if omega.ndim == 2 else np.diag(FULL), atol=1e-12)
    np.testing.assert_allclose(curvature, 0, atol=1e-11)


def test_a_traced_omega_is_finite_if_singular_and_nan_if_invalid():
    indefinite, asymmetric, negative = SINGULAR + 0.1 * (1 - np.eye(3)), np.triu(FULL), -FULL
    stack = np.stack([SINGULAR, 0 * FULL, np.ones((3, 3)), indefinite, asymmetric, negative])
    total = jax.jit(jax.vmap(jax.value_and_grad(lambda omega: covariance(omega, (1, 3)).sum())))
    values, gradients = total(np.concatenate([stack, [np.nan * FULL, 2 - np.eye(3)]]))
    np.testing.assert_allclose(values, [9, 0, 9] + [np.nan] * 5, rtol=1e-5)
    assert np.isfinite(gradients[:3]).all()
    values, gradients = total(np.array([[1.0, 0, 2], [1, -1e-9, 2], [1, np.inf, 2]]))
    np.testing.assert_allclose(values, [3, np.nan, np.nan], rtol=1e-6)
    assert np.isfinite(gradients[0]).all()


def test_the_derivative_at_no_noise():
    def loss(omega):
        corrected = ccsgd.corrected_loss(
            lambda theta, x: jnp.exp(x @ theta), omega, rule=ccsgd.rules.Gauss(3)
        )
        return corrected(jnp.array([1.0, 2.0]), jnp.zeros((4, 2)), key=0)

    # The corrected loss is exp(−ω‖θ‖²/2).
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(loss))(0.0), [1, -2.5], rtol=1e-5)
    scaled = jax.jit(jax.value_and_grad(lambda scale: loss(scale * noise.Gaussian(1.0))))
    np.testing.assert_allclose(scaled(0.0), [1, 0], atol=1e-6)


@pytest.mark.parametrize("omega", [jnp.asarray(FULL), noise.Uniform([1, 0, 2])])
def test_omega_survives_inject_hyperparams(omega):
    def update(opt):
        loss = lambda theta, x: (x @ theta) ** 4
        theta, x = jnp.ones(3), jnp.ones((2, 3))
        return jax.jit(lambda: opt.update(None, opt.init(theta), theta, loss_fn=loss, inputs=x))()[
            0
        ]

    build = lambda omega: ccsgd.complex_correction(omega, rule=ccsgd.rules.MonteCarlo(2))
    injected = optax.inject_hyperparams(build)(omega)
    np.testing.assert_allclose(update(injected), update(build(omega)), rtol=1e-4)


def variances(omega, inputs):
    return [
        law and law.moments(2)[2].round(9).tolist() for law in laws_by_leaf(as_laws(omega), inputs)
    ]


def test_prefixes_and_integer_leaves():
    x, ids = np.zeros((4, 2)), np.zeros(4, int)
    assert variances([1, 4], x) == [[1, 4]]
    assert variances([1, 4], (x, x)) == [1, 4]
    assert variances([1, 4], {"a": x}) == [[1, 4]]
    assert variances(((1, 2), (3, 4)), [x, x]) == [[1, 2], [3, 4]]
    assert variances(((1, 2), (3, 4)), [x, (x, x)]) == [[1, 2], 3, 4]
    assert variances({"a": (1, None), "b": 2}, {"a": [x, x], "b": (x, ids)}) == [1, None, 2, 2]
    assert variances(1, (x, ids, ids > 0, jax.random.key(0))) == [1, 1, 1, None]
    assert variances((None, 1), (x, ids)) == [None, 1]
    assert variances(1, ids) == [1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: -0.1, "negative"),
        (lambda: [1, -1, 1], "negative"),
        (lambda: FULL - np.diag([0, 0, 1]), "negative"),
        (lambda: np.nan, "finite"),
        (lambda: [1, np.inf, 1], "finite"),
        (lambda: 1j, "real number"),
        (lambda: "0.1", "real number"),
        (lambda: np.triu(FULL), "symmetric"),
        (lambda: np.triu(abs(FULL)).tolist(), "symmetric"),
        (lambda: 1e-20 * (2 - np.eye(3)), "indefinite"),
        (lambda: np.array([[1e12, 0, 0], [0, 1e-9, 2e-9], [0, 2e-9, 1e-9]]), "indefinite"),
        (lambda: np.array([[1, 1e-9, 0], [1e-9, 0, 0], [0, 0, 1]]), "indefinite"),
        (lambda: np.ones((2, 3)), "square"),
        (lambda: np.eye(1), "matrix for 1 features"),
        (lambda: np.stack([FULL] * 5), "broadcast"),
        (lambda: [1, 2], "broadcast"),
        (lambda: noise.Gaussian(std=np.ones((1, 2, 3))), "broadcast"),
        (lambda: np.ones(4) * noise.Uniform(1), "broadcast"),
        (lambda: noise.Gaussian(1, std=1), "exactly one"),
        (lambda: [1, None, 2], "noise.Columns"),
        (lambda: {"a": 1}, "not a prefix"),
        (lambda: noise.Columns([1, 1]), "2 columns"),
        (lambda: noise.Columns({3: 1}), "4 columns"),
        (lambda: noise.Columns({0: 1, (0, 1): 1}), "twice"),
        (lambda: noise.Columns({"age": 1}), "position"),
        (lambda: noise.Columns([noise.Replicates()]), "whole array"),
        (lambda: noise.LinearMap(MAP.T, noise.Uniform(1)), "matrix for 2 features"),
    ],
)
def test_bad_omega(build, message):
    with pytest.raises(ValueError, match=message):
        parts(build())


def test_a_law_plus_a_number_is_refused():
    with pytest.raises(TypeError, match=r"noise\.Gaussian"):
        noise.Uniform(1) + 0.5


def test_a_linear_map_and_its_partner_jointly():
    law = noise.LinearMap(MAP, noise.Columns([noise.Uniform(0.5), noise.TwoPoint(0.2)]))
    s = np.random.default_rng(0).normal(size=(5, 3))
    first, second = (s @ MAP * [0.5, 0.2]).T
    expected = np.sinh(first) / first * np.cosh(second)
    np.testing.assert_allclose(law.mgf(s, joint=True), expected)
    waves = np.cos(np.asarray(law.sample_partner(jax.random.key(0), (50_000, 3))) @ s.T)
    assert (abs(waves.mean(axis=0) - 1 / expected) < 4 * waves.std(axis=0) / 50_000**0.5).all()
    assert law.moments(4)[4, 1] == pytest.approx(1 / 5 + 6 * 0.04 / 3 + 0.2**4)
