"""`GrowthControl()` in the user's own loop, and the warning for an exact correction."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ccsgd_jax as ccsgd
from benchmarks import problems
from ccsgd_jax import GrowthControl
from ccsgd_jax._transform import CorrectionState

HOLDING = GrowthControl(gives_way=False)
RNG = np.random.default_rng(0)
W = RNG.normal(size=(32, 2)).astype("f4")
SLOPES = jnp.array([1.0, -1.0])
Y = W[:, 0] - W[:, 1] + 0.1 * RNG.normal(size=32).astype("f4")


def network_loss(layers, x, y):
    return (problems.network(layers, x, jax.nn.silu)[:, 0] - y) ** 2


def squares(slopes, x, y):
    return (x @ slopes - y) ** 2


def softmax_loss(weights, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(x @ weights, y)


def descend(loss_fn, start, batches, omega, growth=None, rate=0.01, chained=True):
    """The last iterate and the state, through `complex_correction` or `corrected_loss`."""
    first = ccsgd.complex_correction(omega, loss_fn=loss_fn, growth=growth)
    opt = optax.chain(*[first] * chained, optax.adam(rate), ccsgd.polyak_average())
    gradient = jax.grad(ccsgd.corrected_loss(loss_fn, omega, growth=growth))

    def step(carry, batch):
        (params, state), (number, x, y) = carry, batch
        given = None if chained else gradient(params, x, y, key=number)
        updates, state = opt.update(given, state, params, inputs=x, args=(y,))
        return (optax.apply_updates(params, updates), state), None

    return lax.scan(step, (start, opt.init(start)), (jnp.arange(len(batches[0])), *batches))[0]


def repeated(steps, *arrays):
    return [np.broadcast_to(x, (steps, *x.shape)) for x in arrays]


def test_a_network_on_few_collinear_rows_does_not_run_away():
    rng = np.random.default_rng(1)
    z = rng.normal(size=(2128, 1)) + 0.1 * rng.normal(size=(2128, 3))
    w, y = z + 0.7 * rng.normal(size=z.shape), z[:, 0] + 0.5 * rng.normal(size=len(z))
    rows = rng.integers(128, size=(1000, 32))
    start = problems.init_network(jax.random.key(0), [3, 8, 1])

    def clean_loss(omega, growth, chained=True):
        last, _ = descend(network_loss, start, (w[rows], y[rows]), omega, growth, chained=chained)
        return network_loss(last, z[128:], y[128:]).mean()

    naive = clean_loss(0.0, None)
    assert clean_loss(0.49, GrowthControl()) < 1.5 * naive
    assert clean_loss(0.49, GrowthControl(), chained=False) < 1.5 * naive
    assert clean_loss(0.49, HOLDING) > 3 * naive


def test_a_sharp_softmax_is_not_held_back():
    rng = np.random.default_rng(2)
    z = rng.normal(size=(600, 64, 2))
    logits = 10 * z @ np.array([[1, -0.5, -0.5], [0, 0.87, -0.87]])
    w, y = z + 0.5 * rng.normal(size=z.shape), np.argmax(logits + rng.gumbel(size=logits.shape), -1)

    def run(omega, growth):
        _, state = descend(softmax_loss, jnp.zeros((2, 3)), (w, y), omega, growth, rate=0.03)
        return softmax_loss(ccsgd.averaged_params(state), z, y).mean(), ccsgd.diagnostics(state)

    (naive, _), (ours, found), (held, unmoved) = (
        run(*options) for options in [(0.0, None), (0.25, GrowthControl()), (0.25, HOLDING)]
    )
    assert ours < 1.02 * naive
    assert held > 1.2 * naive
    assert 0 < found.applied < 0.5
    assert (found.controlled > 0.9, found.heavy_tailed, unmoved.applied) == (True, 0, 1)


@functools.partial(jax.jit, static_argnums=0)
def applied(loss_fn, params, omega, y=Y):
    opt = ccsgd.complex_correction(omega, loss_fn=loss_fn, growth=GrowthControl())
    return ccsgd.diagnostics(opt.update(None, opt.init(params), params, inputs=W, args=(y,))[1])[-1]


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda p, x, y: 1e4 * squares(p, x, y).mean() + 1e3,
        lambda p, x, y: -jax.scipy.stats.norm.logpdf(y, x @ p, 0.01),
        lambda p, x, y: (lambda r: (1 + y**2) * r * r)(x @ p - y) - 5,
        lambda p, x, y: (lambda r: r @ r)(x @ p - y),
        lambda p, x, y: jax.checkpoint(squares)(p, x, y).mean() + 7,
    ],
    ids=["scaled", "likelihood", "weighted", "dot", "no proven floor"],
)
def test_the_floor_moves_with_the_loss(loss_fn):
    assert applied(loss_fn, SLOPES, 1e-4) == 1
    assert applied(loss_fn, SLOPES, 0.1) == 0


def test_a_long_or_overfitting_run_gives_way_sooner():
    opt = ccsgd.complex_correction(0.0075, loss_fn=squares, growth=GrowthControl())
    update = jax.jit(lambda state: opt.update(None, state, SLOPES, inputs=W, args=(Y,)))
    plain = jax.grad(lambda p: squares(p, W, Y).mean())(SLOPES)
    weight = lambda state: ((plain - update(state)[0]) / (2 * 0.0075 * SLOPES))[0]
    sound = opt.init(SLOPES)._replace(loss=jnp.float32(1))
    assert squares(SLOPES, W, Y).mean() < 2 * 0.0075  # This batch is under the floor.
    assert weight(sound) == pytest.approx(1, abs=1e-3)
    assert weight(sound._replace(count=jnp.uint32(10**5))) == pytest.approx(0.97, abs=1e-3)
    gave_way = update(opt.init(SLOPES))[1]._replace(loss=sound.loss)
    assert weight(gave_way) < 0.8


def test_a_softmax_is_found_inside_a_call():
    weights, labels = jnp.array([[9.0, -9.0], [0.0, 0.0]]), np.arange(32) % 2
    losses = softmax_loss, jax.checkpoint(softmax_loss)
    assert all(applied(loss_fn, weights, 0.25, labels) < 0.01 for loss_fn in losses)


def test_an_impossible_batch_gets_the_plain_gradient():
    loss = ccsgd.corrected_loss(squares, 0.1, growth=GrowthControl())
    plain = jax.grad(lambda p: squares(p, W, Y).mean())(SLOPES)
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(SLOPES, W, Y, key=0), plain, atol=1e-6)


def test_a_possible_quadratic_loss_keeps_its_whole_correction():
    gradients = [
        jax.jit(jax.grad(ccsgd.corrected_loss(squares, 0.1, growth=growth)))(-SLOPES, W, Y, key=0)
        for growth in (GrowthControl(), None)
    ]
    np.testing.assert_allclose(*gradients, rtol=1e-5)


def runaway_warnings(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.block_until_ready(run())
    return sum(warning.category is ccsgd.RunawayWarning for warning in caught)


def test_an_exact_runaway_warns_once_and_stays_exact():
    def run():
        found = ccsgd.diagnostics(descend(squares, SLOPES, repeated(400, W, Y), 2.0)[1])
        assert (found.exact, found.applied, found.controlled, found.loss < 0) == (True, 1, 0, True)

    assert runaway_warnings(run) == 1


def test_one_runaway_among_mapped_runs_warns():
    last = lambda omega: descend(squares, SLOPES, repeated(200, W, Y + W[::-1, 0]), omega)[1]
    states = jax.jit(jax.vmap(last))
    assert runaway_warnings(lambda: states(jnp.array([0.01, 0.02]))) == 0
    assert runaway_warnings(lambda: states(jnp.array([0.01, 2.0]))) == 1


def test_an_exported_run_warns_when_diagnostics_are_read():
    def run(slopes):
        return tuple(descend(squares, slopes, repeated(200, W, Y), 2.0)[1][0])

    state = CorrectionState(*jax.export.export(jax.jit(run))(SLOPES).call(SLOPES))
    assert runaway_warnings(lambda: ccsgd.diagnostics(state)) == 1


def test_single_rows_warn_when_diagnostics_are_read():
    _, state = descend(squares, SLOPES, repeated(200, W[:1], Y[:1]), 2.0)
    assert runaway_warnings(lambda: ccsgd.diagnostics(state)) == 1


@pytest.mark.parametrize(
    "loss_fn",
    [
        squares,
        lambda p, x, y: squares(p, x, y) - 9,
        lambda p, x, y: squares(p, x, y) - x[:, 0] ** 2,
    ],
    ids=["clean loss of 0", "negative floor", "no floor"],
)
def test_a_sound_run_does_not_warn(loss_fn):
    rng = np.random.default_rng(3)
    z = rng.normal(size=(3000, 2, 2))
    batches = z + 0.5 * rng.normal(size=z.shape), z @ SLOPES
    assert runaway_warnings(lambda: descend(loss_fn, SLOPES, batches, 0.25, rate=1e-4)) == 0
