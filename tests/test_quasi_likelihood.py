"""How `train` recognises a squared error, and fits and scores its mean prediction."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ccsgd_jax as ccsgd
from ccsgd_jax._data import Dataset, Response, bind_loss

ROWS = 8000
RNG = np.random.default_rng(0)
Z, U, E = RNG.normal(size=(3, ROWS))
W, SIZES = Z + 0.6 * U, RNG.uniform(0.5, 2, ROWS)


def found(loss_fn, *args):
    data = Dataset.read(W[:16], tuple(arg[:16] for arg in args), 1.0)
    loss, weights, constants = bind_loss(loss_fn, 0.7, data, 16)
    response = Response.find(loss, weights, data.by_row, constants)
    return response and response.residuals(loss, weights, data.by_row, constants, [])


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda p, x, s, y: (y - p * x) ** 2,
        lambda p, x, s, y: optax.l2_loss(p * x, y).sum() + 5 * p**2,
        lambda p, x, s, y: jnp.average((p * x - y) ** 2, weights=s),
        lambda p, x, s, y: (s * (p * x - y)) ** 2,
        lambda p, x, s, y: -jax.scipy.stats.norm.logpdf(y, p * x, s),
    ],
    ids=["rows", "penalised sum", "weighted", "weighted inside", "normal density"],
)
@pytest.mark.parametrize("y", [100 * Z, np.rint(3 * Z).astype(int)], ids=["float", "integer"])
def test_a_squared_error_gives_its_residuals(loss_fn, y):
    np.testing.assert_allclose(found(loss_fn, SIZES, y), (0.7 * W - y)[:16], 1e-4)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda p, x, y: optax.huber_loss(p * x, y, delta=5.0),
        lambda p, x, y: optax.log_cosh(p * x, y),
        lambda p, x, y: (p * x - y) ** 4,
        lambda p, x, y: optax.sigmoid_binary_cross_entropy(p * x, y),
        lambda p, x, y: (p * x - y) ** 2 + abs(x),
        lambda p, x, y: -jax.scipy.stats.norm.logpdf(y, p * x, jnp.exp(p * x)),
        lambda p, x, y: -jax.scipy.stats.norm.logpdf(y, x, p),
        lambda p, x, y: (1 - y * p * x) ** 2,
        lambda p, x, y: jnp.where(y > p * x, 0.9, 0.1) * (p * x - y) ** 2,
    ],
    ids="Huber log-cosh quartic log-loss two-heads variance-head variance margin expectile".split(),
)
def test_other_losses_are_not_taken_for_one(loss_fn):
    assert found(loss_fn, Z + 300) is None


def test_a_kink_is_fitted_whatever_the_law_of_the_residuals():
    y, checks = 2 * np.maximum(Z, 0) + 0.5 * (E**2 - 1), []
    result = ccsgd.train(
        lambda p, x, y: (p * jax.nn.relu(x) - y) ** 2,
        0.0,
        W,
        (y,),
        omega=0.36,
        optimizer=optax.adam(0.01),
        epochs=6,
        validation=0.3,
        callback=checks.append,
        progress=False,
    )
    last = [check for check in checks if check.candidate == "quasi-likelihood"][-1]
    # The slope's standard error is about 0.025.
    assert abs(last.params - 2) < 3 * 0.025 < (2 - result.naive_params) / 4
    # Z given W is normal, so the least score is 0.5 + 4 E Var(max(Z, 0) | W).
    draws = np.maximum(W[:, None] / 1.36 + (0.36 / 1.36) ** 0.5 * RNG.normal(size=100), 0)
    assert result.score == "loss of the mean prediction"
    assert abs(last.risk - 0.5 - 4 * draws.var(1).mean()) < 3 * last.standard_error
