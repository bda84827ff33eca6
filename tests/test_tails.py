"""Partners of bounded laws have exponential tails: a fast oscillation is never silently wrong."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ccsgd_jax as ccsgd
from ccsgd_jax import noise, rules
from ccsgd_jax._correction import NoisyLoss, _tails, frequency_load, read_batch

pytestmark = pytest.mark.optimised

# E exp(sV) needs |s| < π/b = 4, and a variance needs |s| < 2.
LAW = noise.Uniform(np.pi / 4)
W = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)


def trace(function, law=LAW, **options):
    loss = ccsgd.corrected_loss(lambda theta, x: theta * function(x), law, **options)
    return jax.make_jaxpr(jax.grad(loss))(1.0, W, key=0)


@pytest.mark.parametrize(
    ("function", "lost"),
    [
        (lambda x: jnp.sin(4.1 * x), "mean"),
        (lambda x: jnp.cos(2.1 * x), "variance"),
        (lambda x: jnp.cos(1.1 * x) ** 2, "variance"),
        (lambda x: jnp.sin(x @ np.array([0.1, 0.1, 3])) * jnp.sin(1.5 * x[:, 2]), "mean"),
        (lambda x: jnp.sin(3 * (x - x.mean(0))) ** 2, "mean"),
        (lambda x: jnp.exp(5j * x).real, "mean"),
    ],
)
def test_known_frequencies_are_refused_at_trace_time(function, lost):
    with pytest.raises(ccsgd.NotAnalyticError, match=f"(?s)test_tails.py.*no finite {lost}"):
        trace(function)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x: jnp.sin(1.9 * x), {}),
        (lambda x: jnp.sin(1.9 * x.sum(1)), {}),
        (lambda x: jnp.sin(1.9 * x[:, 0]) * jnp.sin(1.9 * x[:, 1]), {}),
        (lambda x: jnp.exp(9 * x), {}),
        (lambda x: jnp.sin(3 * x), {"rule": rules.Gauss(5)}),
        (lambda x: jnp.sin(9 * x), {"growth": ccsgd.GrowthControl()}),
        (lambda x: jnp.sin(9 * x), {"law": noise.Gaussian(0.2)}),
    ],
)
def test_what_is_safe_costs_nothing_at_run_time(function, options):
    assert "callback" not in str(trace(function, **options))


def test_the_refusal_names_the_sine_beside_other_functions():
    with pytest.raises(ccsgd.NotAnalyticError, match="`sin`"):
        trace(lambda x: jnp.exp(x) + jnp.sin(5 * x))


@pytest.fixture(scope="module")
def step():
    opt = ccsgd.complex_correction(LAW, loss_fn=lambda theta, x: jnp.sin(x @ theta) ** 2)

    def run(frequency):
        theta = jnp.array([0.1, frequency, 0.2])
        return opt.update(None, opt.init(theta), theta, inputs=W)

    compiled = jax.jit(jax.vmap(run))
    return lambda *frequencies: jax.block_until_ready(compiled(jnp.array(frequencies)))


def test_a_learnt_frequency_that_is_safe_is_quiet(step):
    with warnings.catch_warnings(action="error"):
        assert not ccsgd.diagnostics(step(0.5, -0.95)[1]).heavy_tailed.any()


def test_an_infinite_variance_is_reported(step):
    with pytest.warns(ccsgd.HeavyTailWarning, match="no finite variance"):
        assert ccsgd.diagnostics(step(0.5, -1.05)[1]).heavy_tailed.tolist() == [0, 1]


def test_an_infinite_mean_is_an_error(step):
    with pytest.raises(Exception, match="no finite mean"):
        step(0.5, 2.05)


def test_frequencies_add_up_in_a_loop_even_if_only_the_gradient_is_used():
    def loss_fn(theta, x):
        return lax.fori_loop(0, 5, lambda _, h: h * jnp.cos(theta * x), jnp.ones_like(x))

    gradient = jax.jit(jax.grad(ccsgd.corrected_loss(loss_fn, LAW)))
    assert jnp.isfinite(gradient(0.35, W, key=0))
    with pytest.raises(Exception, match="no finite mean"):
        gradient(0.85, W, key=0).block_until_ready()


def test_a_wide_network_is_screened():
    w, weights = np.zeros((64, 200), "float32"), np.full((200, 16), 0.1, "float32")
    loss = jax.jit(ccsgd.corrected_loss(lambda weights, x: jnp.sin(x @ weights) ** 2, LAW))
    assert jnp.isfinite(loss(weights, w, key=0))
    weights[137, 5] = 2.1
    with pytest.raises(Exception, match="no finite mean"):
        loss(weights, w, key=0).block_until_ready()


def test_a_custom_backward_pass_is_probed():
    wobble = jax.custom_jvp(lambda x: x)
    wobble.defjvps(lambda tangent, _, x: tangent * jnp.cos(9 * x))
    loss = ccsgd.corrected_loss(lambda theta, x: wobble(x + theta), LAW)
    with pytest.raises(ccsgd.NotAnalyticError, match="no finite mean"):
        jax.grad(loss)(0.0, W, key=0)


def load_of(loss_fn, theta, w, law, constant=False):
    """The check's reading, as a share of the frequency at which the mean is lost."""

    def read(theta):
        loss = NoisyLoss(loss_fn, theta, read_batch(law, w, ()))
        return frequency_load(loss, loss.values)

    return jax.jit(lambda: read(theta))() if constant else jax.jit(read)(theta)


def wide(theta, x):
    return jnp.sin(x @ theta).sum(1) ** 2


@pytest.mark.parametrize("constant", [False, True])
def test_one_fast_entry_is_found_at_once(constant):
    scales = np.full((64, 512), 0.01)
    scales[3, 100] = 3
    load = load_of(wide, jnp.ones((512, 16)), np.zeros((64, 512)), noise.Uniform(scales), constant)
    assert load == pytest.approx(6 / np.pi)


@pytest.mark.parametrize("shape", [(64, 512), (64, 1), (512,)])
def test_constant_weights_are_read_right(shape):
    law = noise.Uniform(np.linspace(0.9, 1, np.prod(shape)).reshape(shape))
    load = load_of(wide, jnp.ones((512, 16)), np.ones((64, 512)), law, constant=True)
    assert load == pytest.approx(2 / np.pi)


@pytest.mark.parametrize(
    ("function", "highest"),
    [
        (lambda theta, x: jnp.prod(jnp.cos(theta * x), axis=1), 1.5),
        (lambda theta, x: jnp.sin(theta * x) * jnp.sin(theta[::-1] * x), 2.0),
        (
            lambda theta, x: (
                jnp.sin(W[:, :1] * theta * x).sum(1) * jnp.sin((1 + W[:, 0]) * x[:, 0])
            ),
            1 + 1.5 * W[3, 0],
        ),
    ],
    ids=["columns", "units", "rows"],
)
def test_frequencies_that_never_meet_are_not_added(function, highest):
    assert load_of(function, jnp.array([0.5, 1.0, 1.5]), W, LAW) == pytest.approx(highest / 4)


HEADS = [
    lambda x, a, b: x @ a,
    lambda x, a, b: (x * b[:, :1].T / 2) @ a - x[:, :4],
    lambda x, a, b: (x @ a) @ b[:4],
    lambda x, a, b: jnp.concatenate([x[:, :3], x[:, :3]], axis=1) @ a,
    lambda x, a, b: (x[:, :, None] * a).sum(1) + x.sum(1, keepdims=True),
    lambda x, a, b: (x - x.mean(1, keepdims=True)) @ a,
    lambda x, a, b: jnp.cumsum(x * b[:, 0], axis=1),
    lambda x, a, b: (x * b[:5, :1]) @ a,
    lambda x, a, b: jnp.einsum("nd,nd->n", x, a[:, :1].T * b[:5, :1])[:, None],
    lambda x, a, b: jnp.where(b[:5] > 0, x @ a, 0),
    lambda x, a, b: (x @ a)[1:3],
    lambda x, a, b: lax.dynamic_update_slice(jnp.cumsum(x, 1), jnp.zeros((1, 1)), (1, 2)) @ a,
    lambda x, a, b: lax.conv(x[:, None], a[:3].T[:, None], (1,), "SAME").sum(2),
]


@pytest.mark.parametrize("scaled_rows", [1, 5])
@pytest.mark.parametrize("head", HEADS)
def test_the_quick_checks_hide_no_fault(head, scaled_rows, monkeypatch):
    rng = np.random.default_rng(0)
    loss_fn = lambda theta, x: jnp.sin(head(x, *theta)).sum(1) ** 2

    def load(theta, scales):
        loss = NoisyLoss(loss_fn, theta, read_batch(noise.Uniform(scales), np.ones((5, 6)), ()))
        return frequency_load(loss, loss.values)

    theta = list(rng.normal(size=(2, 50, 6, 4)))
    scales = rng.exponential(size=(50, scaled_rows, 6))
    exact = jax.jit(jax.vmap(load))(theta, scales)
    monkeypatch.setattr(_tails, "_PROBE_WORK", 1)
    found = jax.jit(jax.vmap(load))(theta, scales * 0.51 / exact[:, None, None])
    np.testing.assert_allclose(found, 0.51, rtol=1e-4)
