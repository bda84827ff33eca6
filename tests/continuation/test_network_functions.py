"""Activations, normalisations and library losses against their mathematical definitions."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from continuation_tools import assert_continues, continued, points

import ccsgd_jax as ccsgd
from ccsgd_jax._continuation._functions import FUNCTIONS
from ccsgd_jax._numerics import sincos

pytestmark = pytest.mark.optimised

pytestmark = pytest.mark.usefixtures("x64")

LABELS = np.array([2, 0, 2, 1])
ONE_HOT = np.eye(3)[LABELS]
MASK = np.array([True, False, True])


def sigmoid(z):
    return 1 / (1 + jnp.exp(-z))


def softplus(z):
    return jnp.log(1 + jnp.exp(z))


def logsumexp(z, weights=1.0):
    return jnp.log((weights * jnp.exp(z)).sum(-1))


def softmax(z, mask=1.0):
    return mask * jnp.exp(z) / (mask * jnp.exp(z)).sum(-1, keepdims=True)


def erf(z):
    nodes, weights = np.polynomial.legendre.leggauss(60)
    return z * (jnp.exp(-((z[..., None] * nodes) ** 2)) @ weights) / np.sqrt(np.pi)


def standardised(z, axis, epsilon):
    centred = z - z.mean(axis, keepdims=True)
    return centred / jnp.sqrt((centred**2).mean(axis, keepdims=True) + epsilon)


def gelu(z):
    return z * (1 + jnp.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))) / 2


def applied(layer):
    def call(x):
        variables = layer.init(jax.random.key(0), jnp.zeros(x.shape))
        return layer.apply(variables, x, mutable=["batch_stats"])[0]

    return call


def attention(z):
    return softmax(z @ z.T / np.sqrt(3)) @ z


def equinox_batch_norm(x):
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "rows", mode="batch")
    return jax.vmap(lambda row: layer(row, state)[0], axis_name="rows")(x)


CASES = {
    "silu": (jax.nn.silu, lambda z: z * sigmoid(z)),
    "softplus": (jax.nn.softplus, softplus),
    "log_sigmoid": (jax.nn.log_sigmoid, lambda z: -softplus(-z)),
    "mish": (jax.nn.mish, lambda z: z * jnp.tanh(softplus(z))),
    "logaddexp": (lambda x: jnp.logaddexp(x, x[::-1]), lambda z: z + softplus(z[::-1] - z)),
    "gelu": (jax.nn.gelu, gelu),
    "exact gelu": (lambda x: jax.nn.gelu(x, False), lambda z: z * (1 + erf(z / np.sqrt(2))) / 2),
    "erf": (jax.scipy.special.erf, erf),
    "ndtr": (jax.scipy.special.ndtr, lambda z: (1 + erf(z / np.sqrt(2))) / 2),
    "softmax": (jax.nn.softmax, softmax),
    "masked softmax": (lambda x: jax.nn.softmax(x, where=MASK), lambda z: softmax(z, MASK)),
    "log_softmax": (jax.nn.log_softmax, lambda z: z - logsumexp(z)[:, None]),
    "logsumexp": (lambda x: jax.nn.logsumexp(x, -1), logsumexp),
    "weighted logsumexp": (
        lambda x: jax.nn.logsumexp(x, -1, b=np.arange(3.0)),
        lambda z: logsumexp(z, np.arange(3.0)),
    ),
    "standardize": (jax.nn.standardize, lambda z: standardised(z, -1, 1e-5)),
    "LayerNorm": (applied(nn.LayerNorm()), lambda z: standardised(z, -1, 1e-6)),
    "RMSNorm": (applied(nn.RMSNorm()), lambda z: z / jnp.sqrt((z**2).mean(-1)[:, None] + 1e-6)),
    "BatchNorm": (applied(nn.BatchNorm(False)), lambda z: standardised(z, 0, 1e-5)),
    "Equinox LayerNorm": (
        lambda x: jax.vmap(eqx.nn.LayerNorm(3))(x),
        lambda z: standardised(z, -1, 1e-5),
    ),
    "Equinox BatchNorm": (equinox_batch_norm, lambda z: standardised(z, 0, 1e-5)),
    "Flax attention": (lambda x: nn.dot_product_attention(*[x[:, None]] * 3)[:, 0], attention),
    "cross-entropy": (
        lambda x: optax.softmax_cross_entropy(x, ONE_HOT),
        lambda z: logsumexp(z) - (z * ONE_HOT).sum(-1),
    ),
    "safe cross-entropy": (
        lambda x: optax.safe_softmax_cross_entropy(x, ONE_HOT),
        lambda z: logsumexp(z) - (z * ONE_HOT).sum(-1),
    ),
    "integer cross-entropy": (
        lambda x: optax.softmax_cross_entropy_with_integer_labels(x, LABELS),
        lambda z: logsumexp(z) - (z * ONE_HOT).sum(-1),
    ),
    "binary cross-entropy": (
        lambda x: optax.sigmoid_binary_cross_entropy(x, ONE_HOT),
        lambda z: softplus(z) - z * ONE_HOT,
    ),
    "log-cosh": (optax.log_cosh, lambda z: jnp.log(jnp.cosh(z))),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_definition(name):
    function, definition = CASES[name]
    assert_continues(lambda x, t: function(x @ t), lambda z, t: definition(z @ t), spread=0.1)


def test_jax_attention():
    # It takes its softmax in float32.
    function = lambda x, t: jax.nn.dot_product_attention(*[(x @ t)[:, None]] * 3)[:, 0]
    assert_continues(function, lambda z, t: attention(z @ t), 1e-5, spread=0.1)


def test_gru():
    cell = nn.GRUCell(3, param_dtype=jnp.float64)
    variables = cell.init(jax.random.key(0), jnp.zeros(3), jnp.zeros(3))
    layers = variables["params"]

    def dense(name, z):
        return z @ layers[name]["kernel"] + layers[name].get("bias", 0)

    def definition(z, t):
        h = jnp.zeros(3)
        for x in z @ t:
            reset, keep = (sigmoid(dense("i" + g, x) + dense("h" + g, h)) for g in "rz")
            h = (1 - keep) * jnp.tanh(dense("in", x) + reset * dense("hn", h)) + keep * h
        return h

    def gru(x, t):
        return jax.lax.scan(lambda h, row: cell.apply(variables, h, row), jnp.zeros(3), x @ t)[0]

    assert_continues(gru, definition, spread=0.2)


MPMATH = {
    "exp": mpmath.exp,
    "expm1": mpmath.expm1,
    "sin": mpmath.sin,
    "cosh": mpmath.cosh,
    "tanh": mpmath.tanh,
    "logistic": lambda z: 1 / (1 + mpmath.exp(-z)),
    "softplus": lambda z: mpmath.log1p(mpmath.exp(z)),
    "erfc": mpmath.erfc,
    "log": mpmath.log,
    "log1p": mpmath.log1p,
    "sqrt": mpmath.sqrt,
    "rsqrt": lambda z: 1 / mpmath.sqrt(z),
    "division": lambda z: 1 / z,
}


@pytest.mark.parametrize("name", MPMATH)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
def test_relative_accuracy_in_the_tails_and_near_zero(name, dtype, tolerance):
    a = np.array([-60, -8, -0.5, -1e-5, 1e-5, 0.7, 8, 60], dtype)
    b = np.array([0.9, -0.3, 1e-9, 1e-6, -1e-5, 1.2, 0.5, -1], dtype)
    with mpmath.workdps(40):
        truth = [
            complex(MPMATH[name](mpmath.mpc(float(x), float(y)))) for x, y in zip(a, b, strict=True)
        ]
    re, im = jax.jit(FUNCTIONS[name])(a, b)
    np.testing.assert_allclose(np.array(re) + 1j * np.array(im), truth, tolerance, 1e-37)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-7), ("float64", 1e-15)])
def test_sincos(dtype, tolerance):
    x = np.concatenate([np.linspace(-7, 7, 2001), np.linspace(-9000, 9000, 2001)]).astype(dtype)
    wide = x.astype("float64")
    np.testing.assert_allclose(jax.jit(sincos)(x), [np.sin(wide), np.cos(wide)], 0, tolerance)
    assert np.abs(sincos(np.array([1e12, -1e30], dtype))).max() <= 1 + tolerance
    assert np.isnan(sincos(np.array([np.nan, np.inf], dtype))).all()


def test_large_logits_do_not_overflow():
    a, b, t = points()
    re, _ = continued(lambda x, t: jax.nn.logsumexp(x, -1))(1e4 * a, b, t)
    np.testing.assert_allclose(re, 1e4 * a.max(-1))


def test_sincos_of_any_float32():
    rng = np.random.default_rng(0)
    x = np.float32(10 ** rng.uniform(-3, 38.5, 20_000) * rng.choice([-1, 1], 20_000))
    wide = x.astype(float)
    np.testing.assert_allclose(jax.jit(sincos)(x), [np.sin(wide), np.cos(wide)], 0, 5e-7)
    assert np.isnan(sincos(np.float32([np.inf, -np.inf, np.nan]))).all()


@pytest.mark.parametrize("function", [jnp.sin, jnp.cos])
def test_a_large_clean_column_keeps_its_phase(function):
    x = jnp.array([[1e5, 5e6, 1.7e9, 0.3]])
    loss = ccsgd.corrected_loss(lambda theta, x: function(x) @ theta, [0, 0, 0, 0.01])
    np.testing.assert_allclose(
        jax.grad(loss)(jnp.ones(4), x, key=0)[:3], function(x[0, :3]), 0, 1e-6
    )
