import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ccsgd_jax as ccsgd
from benchmarks import problems
from ccsgd_jax import noise
from ccsgd_jax._data import Dataset
from ccsgd_jax._train._feeds import Finite, Stream

ROWS = 20_000
Z, U, E = np.random.default_rng(0).normal(size=(3, ROWS))
W, Y = Z + U / 2, 2 * Z
SGD = optax.sgd(0.02)
# The standard error of the corrected slope is about 0.01, and the naive one is 1.6.
TWO = pytest.approx(2, abs=0.04)


def squares(slope, x, y):
    return (slope * x - y) ** 2


def train(loss_fn=squares, params=0.0, inputs=W, args=(Y,), **options):
    defaults = {"omega": 0.25, "optimizer": SGD, "epochs": 2, "progress": False}
    return ccsgd.train(loss_fn, params, inputs, args, **defaults | options)


def batches(size=100):
    return ((W[i : i + size], Y[i : i + size]) for i in range(0, ROWS, size))


class Loader:
    def __iter__(self):
        return batches()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"replace": True},
        {"inputs": pd.Series(W), "args": [list(Y)], "key": jax.random.key(1)},
        {"inputs": W[500:], "args": (Y[500:],), "validation": (W[:500], Y[:500])},
        {"inputs": batches, "args": (), "batch_size": 64},
        {"inputs": Loader(), "args": (), "batch_size": 64},
        {"inputs": list(batches(5000)), "args": (), "batch_size": 64},
        {"inputs": list(batches(7000)), "args": (), "batch_size": 64},
        {"optimizer": optax.MultiSteps(optax.sgd(0.06), 3)},
        {"inputs": batches(77), "args": (), "epochs": 1, "batch_size": 64},
    ],
    ids="shuffled replace pandas validation function loader list ragged multi iterator".split(),
)
def test_the_clean_slope_is_recovered(options):
    result = train(**options)
    assert (result.chosen, result.growth, result.params) == ("exact", None, TWO)
    assert result.naive_params == pytest.approx(1.6, abs=0.04)
    assert result.risk.exact
    assert abs(result.risk.value) < 3 * result.risk.standard_error


def test_noise_that_differs_by_row_stays_with_its_rows():
    sd, weight = np.tile([0.0, 0.7], ROWS // 2), np.tile([0.1, 1.0], ROWS // 2)
    weighted = lambda slope, x, y, weight: jnp.mean(weight * squares(slope, x["a"], y))
    result = train(weighted, 0.0, {"a": Z + sd * U}, (Y, weight), omega=noise.Gaussian(std=sd))
    assert result.params == pytest.approx(2, abs=0.08)


def test_rows_may_bring_their_own_keys():
    jittered = lambda slope, x, y, keys: squares(
        slope, x, y + jax.vmap(jax.random.normal)(keys) / 9
    )
    assert train(jittered, args=(Y, jax.random.split(jax.random.key(0), ROWS))).params == TWO


def test_replicates_may_be_missing():
    readings = Z[:, None] + 0.5 * np.stack([U, E], 1)
    readings[::3, 1] = np.nan
    assert train(inputs=readings, omega=noise.Replicates()).params == TWO


def test_an_exact_model_is_not_capped():

    loss_fn = lambda p, x, y: (p[0] * jnp.sin(p[1] * x) - y) ** 2
    result = train(loss_fn, jnp.array([1.0, 1.5]), Z + 0.4 * U, (np.sin(2 * Z),), omega=0.16)
    assert result.chosen == "exact"
    np.testing.assert_allclose(result.params, [1, 2], atol=0.05)
    assert result.naive_params[0] < 0.8


def test_a_loss_that_oscillates_too_fast_is_corrected_approximately():
    w = Z + np.random.default_rng(1).uniform(-1, 1, ROWS)
    loss_fn = lambda a, x, y: (a * jnp.cos(x) - y) ** 2
    result = train(loss_fn, 0.0, w, (np.cos(Z),), omega=noise.Uniform(1.0))
    assert result.chosen not in ("naive", "exact")
    assert abs(result.params - 1) < abs(result.naive_params - 1) / 3


def test_a_corrected_loss_without_a_minimum_does_not_run_away():
    with pytest.warns(RuntimeWarning, match="larger than the true error"):
        result = train(omega=2.0)  # Var W is 1.25.
    assert abs(result.params) < 4


def test_a_network_beats_the_naive_fit(capsys):
    model = eqx.nn.MLP(4, "scalar", 24, 1, jax.nn.silu, key=jax.random.key(0))
    _, w, y = problems.b_rows(jax.random.key(1), 10_000, noise_sd=0.6)
    loss_fn = lambda model, x, y: optax.l2_loss(jax.vmap(model)(x), y).mean()
    options = {"optimizer": optax.adam(2e-2), "epochs": 8, "progress": True}
    result = train(loss_fn, model, w, (y,), omega=0.36, **options)
    z = problems.b_rows(jax.random.key(2), 2000).clean
    ours, naive = (
        loss_fn(m, z, problems.b_function(z)) for m in (result.params, result.naive_params)
    )
    assert ours < 0.6 * naive
    assert not result.risk.exact
    printed = capsys.readouterr()
    assert result.chosen in printed.out and result.assumes in printed.out
    assert "naive: 100%" in printed.err
    table = pd.DataFrame(result.history)
    assert len(result.plot().lines) == table.candidate.nunique() + 1


def test_without_noise_any_loss_is_trained_and_stopped_early():
    tokens = np.arange(400) // 2  # Each is seen twice, so its own parameter overfits.
    loss_fn = lambda p, x, y: jnp.abs(jax.nn.relu(p["all"]) + p["each"][x] - y)
    start = {"all": 0.1, "each": jnp.zeros(200)}
    options = {"omega": 0, "optimizer": optax.sgd(0.1), "epochs": 400, "validation": 0.3}
    result = train(loss_fn, start, tokens, (3 + E[:400],), **options)
    assert result.chosen == "naive"
    assert result.params["all"] == pytest.approx(3, abs=0.25)
    assert result.step < result.history[-1].step


def test_convolutions_and_rows_that_interact_are_trained():
    def loss_fn(slope, x, y):
        x = jax.lax.conv(x[:, None, None], slope.reshape(1, 1, 1), (1,), "VALID")[:, 0, 0]
        return jnp.var(x - y)

    assert train(loss_fn, epochs=1).params == TWO


def test_a_compiled_loop_is_not_reused_when_a_closed_over_value_changes():
    scale = np.ones(1)
    loss_fn = lambda slope, x, y: squares(slope, x, scale * y)
    first = train(loss_fn, omega=0).params
    scale = -scale
    assert train(loss_fn, omega=0).params == pytest.approx(-first)


def test_a_loader_may_refill_one_buffer():
    def loader():
        buffer = np.empty((2, 100))
        for buffer[:] in batches():
            yield tuple(buffer)

    assert train(inputs=loader, args=()).params == train(inputs=batches, args=()).params == TWO


def test_a_loader_that_returns_a_used_iterator_is_refused():
    used = batches()
    with pytest.raises(ValueError, match="new iterator"):
        train(inputs=lambda: used, args=(), epochs=1)


@pytest.mark.filterwarnings("ignore:No run improved")
def test_the_naive_fit_is_trained_even_from_the_truth():
    result = train(params=2.0)
    assert (result.params, result.naive_params) == (TWO, pytest.approx(1.6, abs=0.04))


@pytest.mark.parametrize("streamed", [False, True])
def test_columns_are_matched_by_name(streamed):
    loss_fn = lambda slope, x, y: squares(slope, x[:, 0], y)
    frame, omega = pd.DataFrame({"a": W, "b": E}), pd.Series({"b": 0, "a": 0.25})
    parts = [(frame[:9000], Y[:9000]), (frame[["b", "a"]][9000:], Y[9000:])]
    data = (lambda: parts, ()) if streamed else (frame, (Y,))
    fit = lambda own: train(loss_fn, 0.0, *data, omega=omega, batch_size=64, validation=(own, Y))
    result = fit(frame[["b", "a"]])
    assert result.params == TWO
    assert abs(result.risk.value) < 3 * result.risk.standard_error
    with pytest.raises(ValueError, match="same names"):
        fit(frame.rename(columns={"b": "c"}))


@pytest.mark.filterwarnings("error")
def test_few_held_out_rows_neither_stop_a_linear_fit_nor_raise_an_alarm():
    gaps = []
    for key, (w, y) in enumerate(zip(W.reshape(-1, 50)[:20], Y.reshape(-1, 50), strict=False)):
        result = train(squares, 0.0, w, (y,), epochs=200, key=key)
        gaps.append([result.params - w @ y / (w @ w - 12.5), result.naive_params - w @ y / (w @ w)])
    # The two closed forms lie 0.4 apart, and leaving out five rows moves each by about 0.1.
    assert (np.abs(gaps).mean(axis=0) < 0.15).all()


@pytest.mark.parametrize("independent", [False, True])
def test_replicates_of_images_may_be_missing(independent):
    # Errors that two pixels share add up in their mean; independent ones do not.
    errors = np.random.default_rng(1).normal(size=(ROWS, 2, 1 + independent, 1))
    readings = Z[:, None, None, None] + errors * np.full((2, 1), 0.5)
    readings[::3, 1] = np.nan
    loss_fn = lambda slope, x, y: squares(slope, x.mean(axis=(1, 2)), y)
    omega = noise.Replicates(independent=independent)
    result = train(loss_fn, inputs=readings, omega=omega)
    assert result.params == TWO
    risk = ccsgd.clean_risk(loss_fn, 2.0, readings, (Y,), omega=omega)
    assert abs(risk.value) < 3 * risk.standard_error


def test_twenty_rows_do_no_worse_than_least_squares():
    random, truth, errors = np.random.default_rng(0), np.array([1.0, -1.0, 0.5]), []
    for key in range(150):
        z, u = random.normal(size=(2, 20, 3))
        w, y = z + u / 2, z @ truth + random.normal(0, 0.5, 20)
        options = {"optimizer": optax.sgd(0.05), "epochs": 200, "key": key}
        result = train(lambda p, x, y: (x @ p - y) ** 2, jnp.zeros(3), w, (y,), **options)
        errors.append([np.asarray(result.params) - truth, np.linalg.lstsq(w, y)[0] - truth])
    gaps = np.subtract(*np.sum(np.square(errors), 2).T)
    assert gaps.mean() < gaps.std() / 150**0.5
    ours, theirs = np.abs(np.mean(errors, 0) @ truth)
    assert ours < 0.6 * theirs


def test_a_schedule_may_read_the_loss():
    # It stops all progress as soon as it has seen the loss fail to fall.
    halt = optax.contrib.reduce_on_plateau(factor=1e-9, patience=1, rtol=0.99)
    assert 0 < train(optimizer=optax.chain(SGD, halt), omega=0).params < 0.5


def test_a_diverging_optimiser_returns_the_start_with_a_warning():
    with pytest.warns(RuntimeWarning, match="learning rate"):
        assert train(params=1.0, optimizer=optax.sgd(50.0)).params == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"loss_fn": lambda a, x, y: jax.nn.relu(a * x), "omega": noise.StudentT(1, 2)},
            "a variance",
        ),
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 1.5}, "batch_size"),
        ({"validation": 1.0}, "validation"),
        ({"validation": (W[:9],)}, "like the training data"),
        ({"params": 0}, "floating-point"),
        ({"args": Y}, r"args=\(y,\)"),
        ({"args": (Y[1:],)}, "20000 rows"),
        ({"args": (np.where(np.arange(ROWS) == 7, np.nan, Y),)}, "row 7"),
        ({"inputs": W[:2], "args": (Y[:2],)}, "too few"),
        ({"omega": None}, "omega"),
        ({"optimizer": optax.chain(ccsgd.complex_correction(1.0), SGD)}, "Leave complex_corr"),
        ({"inputs": batches(), "args": ()}, "read once"),
        ({"inputs": iter([]), "epochs": 1}, "no rows"),
        ({"inputs": batches, "args": (), "replace": True}, "replacement"),
        ({"inputs": batches, "args": (), "omega": noise.Gaussian(std=U**2)}, "each row"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(**options)


def served(feed, length=7):
    blocks = feed.blocks(np.random.default_rng(0), length)
    return np.concatenate([block.batches[0][: block.steps].ravel() for block in blocks]).astype(int)


@given(st.integers(3, 300), st.integers(1, 5), st.integers(1, 70))
def test_each_epoch_shows_each_training_row_once(rows, epochs, size):
    table, random = Dataset.read(np.arange(rows) * 1.0, (), 1.0), np.random.default_rng(0)
    feed = Finite(table, 0.1, epochs, size, False, random, 1)
    training = np.setdiff1d(np.arange(rows), feed.held_out.by_row[0])
    seen = served(feed)
    assert len(seen) == feed.steps * feed.batch_size
    assert (np.sort(seen[: epochs * len(training)].reshape(epochs, -1)) == training).all()


def test_sampling_with_replacement_misses_a_share_of_1_over_e():
    table = Dataset.read(np.arange(10_000.0), (), 1.0)
    seen = served(Finite(table, 0.1, 1, 50, True, np.random.default_rng(0), 1))
    assert 1 - len(set(seen)) / 9000 == pytest.approx(1 / np.e, abs=0.015)


def test_a_loader_that_shuffles_never_serves_a_held_out_row():
    random = np.random.default_rng(0)
    loader = lambda: np.array_split(random.permutation(1000) * 1.0, 33)
    feed = Stream(loader, (), 1.0, 0.1, 3, 30, random)
    counts = np.bincount(served(feed), minlength=1000)
    assert (counts == np.where(np.isin(np.arange(1000), feed.held_out.by_row[0]), 0, 3)).all()
