"""The class of a function, which rows it mixes, and what a refusal says."""

import inspect
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from continuation_tools import trait_of
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import Primitive

import ccsgd_jax as ccsgd
from ccsgd_jax._continuation import Kind, RowMixing


def product_over_time(x):
    return lax.scan(lambda total, row: (total * row, None), jnp.ones(3), x)[0]


@pytest.mark.parametrize(
    ("function", "degree"),
    [
        (lambda x: 2 * x + 1, 1),
        (lambda x: x**2.0, 2),
        (lambda x: jnp.sqrt(x) ** 2, 1),
        (lambda x: abs(x) * abs(x + 1), None),
        (lambda x: abs(x) * abs(x), 2),
        (lambda x: jnp.std(x) ** 2, 2),
        (lambda x: (x @ x.T) ** 3, 6),
        (lambda x: jnp.prod(x, 0), 4),
        (lambda x: lax.scan(lambda total, row: (total + row**2, None), jnp.ones(3), x)[0], 2),
        (product_over_time, 4),
        (lambda x: product_over_time(jnp.tile(x, (9, 1))), math.inf),
    ],
)
def test_degree(function, degree):
    dependence = trait_of(function)
    assert (dependence.degree if dependence.kind == Kind.POLYNOMIAL else None) == degree


def test_polyval_has_a_bounded_degree():
    # JAX 0.10 starts its loop from zero times x, which counts for one more.
    assert trait_of(lambda x: jnp.polyval(np.ones(6), x)).degree in (5, 6)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x**3 * jnp.exp(2 * x) * jnp.sin(x.sum()), Kind.EXPONENTIAL),
        (lambda x: jnp.log(jnp.exp(x)) / jnp.exp(x) + jnp.exp(x) ** 0.5, Kind.EXPONENTIAL),
        (lambda x: 2.0**x, Kind.EXPONENTIAL),
        (lambda x: jnp.exp(-(x**2)), Kind.FAST_GROWTH),
        (lambda x: jnp.sin(jnp.sin(x)), Kind.FAST_GROWTH),
        (lambda x: lax.fori_loop(0, 2, lambda _, h: jnp.sin(h), x), Kind.FAST_GROWTH),
        (lax.erf, Kind.FAST_GROWTH),
        (jnp.tanh, Kind.SINGULAR),
        (jnp.linalg.norm, Kind.SINGULAR),
        (lambda x: x**0.5, Kind.SINGULAR),
        (lambda x: x**-2, Kind.SINGULAR),
        (jax.nn.softmax, Kind.SINGULAR),
    ],
)
def test_kind(function, kind):
    assert trait_of(function).kind == kind


def softmax(x):
    """Named like the library's, but its max is no idle shift."""
    return x - lax.stop_gradient(x.max())


@jax.custom_jvp
def logaddexp(x):
    return jnp.maximum(x, 0)


logaddexp.defjvps(lambda tangent, value, x: tangent)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


@jax.custom_jvp
def kinked_slope(x):
    return x


kinked_slope.defjvps(lambda tangent, value, x: tangent * jnp.sign(x))

mystery = Primitive("mystery")
mystery.def_abstract_eval(lambda x: x)

REFUSED = [
    (lambda x: jax.nn.relu(x), "`max` .in `relu`", "silu"),
    (lambda x: jax.nn.leaky_relu(x), "leaky_relu", "silu"),
    (lambda x: jax.nn.elu(x), "elu", "silu"),
    (lambda x: abs(x) ** 3, "`abs`", "log_cosh"),
    (lambda x: optax.huber_loss(x), "huber_loss", "log_cosh"),
    (lambda x: jnp.floor(x), "`floor`", "smooth"),
    (lambda x: x.astype(int) * x, "convert_element_type", "floating-point"),
    (lambda x: jnp.where(x > 0, x, 2 * x), "`gt`", "sigmoid"),
    (lambda x: jnp.sort(x), "`sort`", "logsumexp"),
    (lambda x: nn.max_pool(x[..., None], (2,)), "max_pool", "average pooling"),
    (lambda x: x * lax.stop_gradient(abs(x)), "`abs`", "square"),
    (lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), "`gt`", "piecewise"),
    (lambda x: lax.while_loop(lambda h: h.sum() < 9, lambda h: 2 * h, x), "`lt`", "piecewise"),
    (lambda x: lax.scan(lambda h, row: (h, jax.nn.relu(row)), 0.0, x)[1], "relu", "silu"),
    (lambda x: mystery.bind(x), "`mystery`", "No analytic continuation"),
    (lambda x: jnp.linalg.cholesky(x.T @ x), "`cholesky`", "No analytic continuation"),
    (lambda x: clip_gradient(x), "custom derivative", "after complex_correction"),
]


def trace(function, **options):
    loss = ccsgd.corrected_loss(lambda scale, x: function(scale * x), 0.1, **options)
    return jax.eval_shape(lambda: loss(jnp.ones(3), jnp.ones((4, 3)), key=0))


@pytest.mark.parametrize(("function", "operation", "remedy"), REFUSED)
def test_a_refusal_names_the_operation_the_line_and_a_remedy(function, operation, remedy):
    line = function.__code__.co_firstlineno
    message = f"(?s){operation}.*test_classes.py:{line}\n.*lambda x.*\n.*{remedy}"
    with pytest.raises(ccsgd.NotAnalyticError, match=message):
        trace(function, growth=ccsgd.GrowthControl())


@pytest.mark.parametrize("function", [softmax, logaddexp, kinked_slope])
def test_names_and_custom_rules_excuse_nothing(function):
    with pytest.raises(ccsgd.NotAnalyticError, match="not analytic"):
        trace(function, growth=ccsgd.GrowthControl())


def test_a_layer_is_refused_on_the_users_line_with_growth_control_on_offer():
    def model(x):
        return nn.LayerNorm(use_bias=False, use_scale=False).apply({}, x)

    line = inspect.getsourcelines(model)[1] + 1
    with pytest.raises(ValueError, match=rf"(?s)LayerNorm.*test_classes.py:{line}.*GrowthControl"):
        trace(model)
    assert trace(model, growth=ccsgd.GrowthControl()).shape == ()


def test_the_log_loss_is_refused_with_its_exact_alternative():
    with pytest.raises(ccsgd.NotAnalyticError, match=r"GrowthControl.*ccsgd\.losses.*log-odds"):
        trace(lambda x: optax.sigmoid_binary_cross_entropy(x, 1.0))


def test_kinks_off_the_noisy_path_are_left_alone():
    def loss_fn(params, x):
        jax.debug.print("{}", jnp.argmax(x))
        return (x @ jax.nn.relu(params)) ** 2 + abs(params).sum()

    value = ccsgd.corrected_loss(loss_fn, 0.25)(jnp.array([2.0, -1]), jnp.ones((1, 2)), key=0)
    assert value == pytest.approx(4 * 0.75 + 3)


def test_noise_written_to_mutable_state_is_refused():
    def smuggle(x):
        cell = jax.new_ref(jnp.zeros_like(x))
        cell[...] = x
        return cell[...] + x

    with pytest.raises(ccsgd.NotAnalyticError):
        trace(smuggle)


MATRIX = np.arange(9.0).reshape(3, 3) / 9
# Square arrays, so that sizes cannot tell the axes apart.
MOVES = [
    jnp.sin,
    jnp.transpose,
    lambda x: x @ MATRIX,
    lambda x: MATRIX @ x,
    lambda x: x * x,
    lambda x: x * x.T,
    lambda x: x @ x.T,
    lambda x: x.T @ x,
    lambda x: x[::-1],
    lambda x: x[:, np.array([2, 0, 0])],
    lambda x: jnp.take_along_axis(x, np.eye(3, dtype=int), 1),
    lambda x: x.at[:, 0].set(x[:, 1]),
    lambda x: x.at[0].add(x[:, 1]),
    lambda x: x - x.mean(0),
    lambda x: x - x.mean(1, keepdims=True),
    lambda x: jnp.cumsum(x, 1),
    lambda x: jnp.roll(x, 1, 1),
    lambda x: jnp.pad(x, ((1, 0), (0, 0)))[:3],
    lambda x: x.reshape(3, 1, 3).reshape(1, 3, 3)[0],
    lambda x: jnp.stack([x, 2 * x], 1).sum(1),
    lambda x: jnp.fft.fft(x).real,
    lambda x: lax.conv(x[:, None], MATRIX[:1, None], (1,), "SAME")[:, 0],
    lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2), (1, 1), "SAME"),
    lambda x: lax.scan(lambda h, column: (jnp.sin(h) + column,) * 2, jnp.zeros(3), x.T)[1],
    jax.nn.softmax,
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(MOVES), min_size=1, max_size=4))
def test_what_is_claimed_about_rows_is_true(moves):
    def function(x):
        for move in moves:
            x = move(x)
        return x

    rows = trait_of(function, (3, 3)).rows
    if rows < RowMixing.SUMMED:
        return
    # Entry [i, j] replaces row 0 if i and row 1 or 2 if j.
    old, new = np.random.default_rng(0).normal(size=(2, 3, 3)) / 2
    masks = np.array([[[i, j, j] for j in (0, 1)] for i in (0, 1)])[..., None]
    with jax.enable_x64(True):
        f = np.asarray(jax.jit(jax.vmap(jax.vmap(function)))(np.where(masks, new, old)))
    np.testing.assert_allclose(f[1, 1] - f[1, 0], f[0, 1] - f[0, 0], atol=1e-9)
    if rows >= 0:
        np.testing.assert_allclose(*(np.take(y, [1, 2], rows) for y in f[:, 0]), atol=1e-9)


def test_rows_stay_apart_through_ordinary_layers():
    model = nn.Sequential(
        [nn.Conv(2, (2,)), nn.LayerNorm(), nn.silu, lambda x: nn.avg_pool(x, (2,)), nn.Dense(3)]
    )
    variables = jax.eval_shape(model.init, jax.random.key(0), jnp.ones((5, 4, 3)))
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), variables)

    def loss(x):
        logits = model.apply(variables, x).reshape(5, -1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(5))

    assert trait_of(loss, (5, 4, 3)).rows == 0
