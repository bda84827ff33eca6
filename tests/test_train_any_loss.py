"""Losses that have no complex correction, and models with keys, state and metrics."""

import shutil
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ccsgd_jax as ccsgd
from ccsgd_jax import noise
from ccsgd_jax._data import Dataset, bind_loss, row_losses

FIXTURES = Path(__file__).parent / "fixtures"
ROWS = 8000
RNG = np.random.default_rng(0)
Z, U, E = RNG.normal(size=(3, ROWS))
W = Z + 0.6 * U


def train(loss_fn, params, inputs, y, **options):
    defaults = {"omega": 0.36, "optimizer": optax.adam(0.03), "epochs": 6, "progress": False}
    return ccsgd.train(loss_fn, params, inputs, (y,), **defaults | options)


def hinge(p, x, y):
    return optax.huber_loss(p[0] * jax.nn.relu(x) + p[1], y).mean()


@pytest.mark.parametrize(
    ("omega", "error"),
    [(0.36, 0.6 * U), (noise.Laplace(0.45), RNG.laplace(0, 0.45, ROWS))],
    ids=["Gaussian", "Laplace"],
)
def test_a_kink_is_trained_by_deconvolution(omega, error):
    result = train(hinge, jnp.zeros(2), Z + error, 2 * np.maximum(Z, 0) + 0.2 * E, omega=omega)
    assert result.chosen in ("imputation", "marginal likelihood")
    assert "deconvolution" in str(result) and "Gaussian mixture" in str(result)
    ours, naive = (abs(p - np.array([2, 0])).max() for p in (result.params, result.naive_params))
    assert ours < naive / 3
    assert abs(result.risk.value - 0.02) < 2 * result.risk.standard_error


def test_masked_responses_cost_only_their_own_rows():
    def masked(p, x, y):
        losses = optax.huber_loss(p[0] * jax.nn.relu(x) + p[1], jnp.nan_to_num(y))
        return jnp.mean(losses, where=jnp.isfinite(y))

    y, checks = np.where(np.arange(ROWS) % 100 == 99, np.nan, 2 * np.maximum(Z, 0) + 0.2 * E), []
    result = train(masked, jnp.zeros(2), W, y, callback=checks.append)
    imputed = [check.params for check in checks if check.candidate == "imputation"][-1]
    for params in (imputed, result.params):
        assert abs(params[0] - 2) < abs(result.naive_params[0] - 2) / 3


def test_a_classifier_regains_its_sharpness():
    labels = (RNG.logistic(size=ROWS) < 3 * Z).astype(int)
    loss_fn = lambda p, x, y: optax.sigmoid_binary_cross_entropy(p * x, y).sum()
    result = train(loss_fn, 0.0, W, labels, optimizer=optax.adam(0.05))
    assert result.score == "marginal log-loss"
    # The likelihood estimate's standard error is about 0.12.
    assert abs(result.params - 3) < 0.4 < 1 < 3 - result.naive_params


@pytest.mark.parametrize(
    "reduce",
    [lambda x: x, jnp.sum, jnp.mean, jax.jit(jnp.mean), lambda x: jnp.stack([x, x], 1).mean() + 7],
    ids=["rows", "sum", "mean", "jit", "penalty"],
)
def test_the_terms_of_the_rows_are_found(reduce):
    data = Dataset.read(W[:9], (Z[:9],), 1.0)
    loss, *arrays = bind_loss(lambda p, x, y: reduce(abs(p * x - y)), 2.0, data, 9)
    found = row_losses(loss, arrays[0], data.by_row, arrays[1], [jnp.ones(9)])
    np.testing.assert_allclose(found, abs(2 * (W + 1) - Z)[:9], 1e-5)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.BatchNorm(not training, momentum=0.9)(x[:, None])
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=not training)(x))[:, 0]


VARIABLES = Net().init(jax.random.key(0), W[:2], False)


def stateful(params, x, y, *, state, key, training):
    variables = {"params": params, **state}
    out, state = Net().apply(variables, x, training, rngs=key, mutable=list(state))
    return (out - y) ** 2, (state, {"size": abs(out), "rows": len(x)})


def test_state_keys_metrics_and_callbacks():
    checks, state = [], {"batch_stats": VARIABLES["batch_stats"]}
    options = {"state": state, "has_aux": True, "callback": checks.append}
    result = train(stateful, VARIABLES["params"], 5 + W, Z, **options)
    ours, naive = (s["batch_stats"]["BatchNorm_0"] for s in (result.state, result.naive_state))
    # The statistics are those of the true inputs. Their standard errors are below 0.03.
    np.testing.assert_allclose(
        [ours["mean"], ours["var"], naive["var"]], [[5], [1], [1.36]], atol=0.1
    )
    # Dropout of a tenth shrinks the slope by a tenth.
    fitted = Net().apply({"params": result.params, **result.state}, 5 + Z, False)
    assert np.polyfit(Z, fitted, 1)[0] == pytest.approx(0.9, abs=0.06)
    assert [check[:4] for check in checks] == result.history
    assert result.metrics["rows"] == checks[0].metrics["rows"] == 64
    assert result.metrics["size"] == pytest.approx(0.9 * (1.36 * 2 / np.pi) ** 0.5, abs=0.1)


def test_each_step_has_a_new_key():
    loss_fn = lambda p, x, y, key: (p * x - y + 0.3 * x * jax.random.normal(key)) ** 2
    slopes = [train(loss_fn, 0.0, Z, Z, omega=0, key=key).params for key in range(3)]
    np.testing.assert_allclose(slopes, 1, atol=0.05)


def test_state_is_never_lost_in_silence(nnx):
    with pytest.raises(ValueError, match=r"batch_stats.*state="):
        train(lambda v, x, y: Net().apply(v, x, True), VARIABLES, W, Z)
    module = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"in place.*state="):
        train(lambda m, x, y: (m(x[:, None])[:, 0] - y) ** 2, module, W, Z, omega=0)
    graph, weights, rest = nnx.split(module, nnx.Param, ...)
    merged = lambda p, x, y, rest: (nnx.merge(graph, p, rest)(x[:, None])[:, 0] - y) ** 2
    with pytest.raises(ValueError, match=r"in place.*state="):
        ccsgd.train(merged, weights, W, (Z, rest), omega=0, optimizer=optax.sgd(0.1), epochs=1)
    with pytest.raises(ValueError, match="has_aux=True"):
        train(lambda p, x, y: (p * x, {}), 0.0, W, Z)
    with pytest.raises(ValueError, match="same structure"):
        train(lambda p, x, y, state: (p * x, {}), 0.0, W, Z, state={"count": 0})


@pytest.mark.parametrize("stop", [1, 5, 17])
def test_a_resumed_call_ends_as_an_unbroken_one(tmp_path, stop):
    data, path, seen = (
        (hinge, jnp.zeros(2), W, 2 * np.maximum(Z, 0) + 0.2 * E),
        tmp_path / "run",
        [],
    )

    def interrupt(check):
        seen.append(check)
        if len(seen) == stop:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(*data, checkpoint=path, callback=interrupt)
    resumed, whole = train(*data, checkpoint=path, callback=interrupt), train(*data)
    chex.assert_trees_all_equal(resumed.params, whole.params)
    assert resumed.history == whole.history
    assert len(seen) == len(whole.history) + 1  # Only the broken check is made again.
    saved = path.read_bytes()
    with pytest.raises(ValueError, match="other data"):
        train(*data, checkpoint=path, omega=0.2)
    with pytest.raises(ValueError, match="other data"):  # Row 0 is not held out.
        train(*data[:3], np.r_[9, data[3][1:]], checkpoint=path)
    assert path.read_bytes() == saved


def test_another_file_is_not_overwritten(tmp_path):
    (path := tmp_path / "notes").write_text("text")
    with pytest.raises(ValueError, match="not a checkpoint"):
        train(hinge, jnp.zeros(2), W, Z, checkpoint=path)
    assert path.read_text() == "text"


def test_one_pass_trains_every_candidate():
    y = 2 * np.maximum(Z, 0) + 0.2 * E
    batches = ((W[i : i + 16], y[i : i + 16]) for i in range(0, ROWS, 16))
    options = {"omega": 0.36, "optimizer": optax.adam(0.03), "epochs": 1, "progress": False}
    result = ccsgd.train(hinge, jnp.zeros(2), batches, **options)
    assert abs(result.params[0] - 2) < abs(result.naive_params[0] - 2) / 2


def test_a_stored_checkpoint_resumes(tmp_path):
    """The file stands for a user's. It was left by this call, interrupted at its 20th check."""
    path, checks = shutil.copy(FIXTURES / "train_1.npz", tmp_path), []
    x = np.arange(2000) * 0.618 % 2 - 1
    data = lambda p, x, y: (p * x - y) ** 2, 0.0, x + np.resize([0.3, -0.3], 2000), 2 * x
    result = train(*data, omega=0.09, epochs=10, checkpoint=path, callback=checks.append)
    assert len(result.history) == 19 + len(checks)
    assert result.params == pytest.approx(2, abs=0.05)
