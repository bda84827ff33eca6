import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import ccsgd_jax as ccsgd
from ccsgd_jax import noise

pytestmark = pytest.mark.optimised

ROWS = 4001
Z, U, E = np.random.default_rng(0).normal(size=(3, ROWS))


def squares(slope, x, y):
    return (slope * x - y) ** 2


@pytest.mark.parametrize("reduce", [lambda x: x, jnp.mean, jnp.sum], ids=["rows", "mean", "sum"])
def test_a_polynomial_risk_and_its_error_have_the_closed_form(reduce):
    sd = np.linspace(0, 1, ROWS)
    w, y = Z + sd * U, 2 * Z + E
    loss_fn = lambda *arguments: reduce(squares(*arguments))
    risk = ccsgd.clean_risk(loss_fn, 1.5, w, (y,), omega=noise.Gaussian(std=sd))
    terms = (1.5 * w - y) ** 2 - (1.5 * sd) ** 2
    np.testing.assert_allclose(risk[:2], [terms.mean(), terms.std(ddof=1) / ROWS**0.5], 1e-5)
    assert risk.exact
    assert abs(risk.value - 1.25) < 3 * risk.standard_error


@pytest.mark.parametrize(
    ("omega", "inputs"),
    [
        (0.25, Z + U / 2),
        (noise.Uniform(1.0), Z + np.random.default_rng(1).uniform(-1, 1, ROWS)),
        (noise.Replicates(), Z[:, None] + 0.7 * np.stack([U, E], 1)),
    ],
    ids=["Gaussian", "uniform", "replicates"],
)
def test_an_exponential_risk_is_the_clean_one(omega, inputs):
    risk = ccsgd.clean_risk(lambda a, x: jnp.cos(a * x), 1.2, inputs, omega=omega)
    assert abs(risk.value - np.exp(-0.72)) < 3 * risk.standard_error
    noisy = np.cos(1.2 * inputs.reshape(ROWS, -1).mean(1)).mean()
    assert abs(noisy - np.exp(-0.72)) > 4 * risk.standard_error


def test_a_singular_loss_is_refused_or_approximated_on_request():
    loss_fn = lambda a, x, y: (jnp.tanh(a * x) - y) ** 2
    data = 2.0, Z + 0.3 * U, (np.tanh(2 * Z),)
    with pytest.raises(ccsgd.NotAnalyticError, match="GrowthControl"):
        ccsgd.clean_risk(loss_fn, *data, omega=0.09)
    risk = ccsgd.clean_risk(loss_fn, *data, omega=0.09, growth=ccsgd.GrowthControl())
    noisy = ccsgd.clean_risk(loss_fn, *data, omega=0)
    assert not risk.exact
    assert "approximate" in str(risk)
    np.testing.assert_allclose(noisy.value, loss_fn(2.0, data[1], *data[2]).mean(), 1e-5)
    assert abs(risk.value) < 0.15 * noisy.value  # The clean risk is 0.


@pytest.mark.parametrize("bend", [lambda x: jnp.tanh(4 * x), lambda x: jnp.clip(4 * x, -1, 1)])
def test_an_approximate_risk_has_no_bias_beyond_its_standard_error(bend):
    loss_fn, data = lambda a, x, y: (a * bend(x) - y) ** 2, (1.0, Z + U / 2, (bend(Z),))
    risk = ccsgd.clean_risk(loss_fn, *data, omega=0.25, growth=ccsgd.GrowthControl())
    noisy = ccsgd.clean_risk(loss_fn, *data, omega=0)
    # The clean risk is 0, and a bare extrapolation gives half of the noisy one.
    assert abs(risk.value) < 2 * risk.standard_error < noisy.value


def test_rows_that_interact_are_scored_in_batches():
    risk = ccsgd.clean_risk(lambda a, x: a * x.var(), 1.0, Z + U, omega=1.0, batch_size=4)
    assert abs(risk.value - 3 / 4) < 3 * risk.standard_error < 0.2


@pytest.mark.parametrize(("reduce", "penalty"), [(jnp.sum, 4 / 32), (jnp.mean, 4)])
def test_a_penalised_loss_gives_the_risk_of_one_row(reduce, penalty):
    w, y = (Z + U / 2)[:4000], 2 * Z[:4000]
    loss_fn = lambda a, x, y: reduce(squares(a, x, y)) + 4 * a**2
    risk = ccsgd.clean_risk(loss_fn, 1.0, w, (y,), omega=0.25)
    assert risk.value == pytest.approx(((w - y) ** 2).mean() - 0.25 + penalty, abs=0.02)


def test_a_constant_of_a_nested_program_may_change():
    scale = np.ones(1, np.float32)
    loss_fn = lambda a, x: a * jax.jit(lambda x: x * scale)(x) ** 2
    first = ccsgd.clean_risk(loss_fn, 1.0, Z, omega=0.25).value
    scale = 2 * scale
    assert ccsgd.clean_risk(loss_fn, 1.0, Z, omega=0.25).value == pytest.approx(4 * first)


def test_the_standard_error_covers():
    def loss_fn(a, x):
        return optax.l2_loss(jnp.sin(a * x))

    samples = np.random.default_rng(2).normal(size=(100, 2, 200))
    risks = [
        ccsgd.clean_risk(loss_fn, 1.0, z + u / 2, omega=0.25, key=i)
        for i, (z, u) in enumerate(samples)
    ]
    scores = [(value - (1 - np.exp(-2)) / 4) / error for value, error, _ in risks]
    assert abs(np.mean(scores)) < 3 / 10
    assert abs(np.std(scores) - 1) < 3 / 200**0.5


def test_masked_rows_are_left_out_of_a_masked_mean():
    loss_fn, kept = lambda a, x, kept: jnp.mean((a * x) ** 2, where=kept), np.arange(ROWS) < 3000
    risk = ccsgd.clean_risk(loss_fn, 1.0, Z, (kept,), omega=0.25)
    assert risk.value == pytest.approx(np.mean(Z[kept] ** 2) - 0.25, abs=1e-5)


def test_a_missing_value_is_reported_by_its_row():
    with pytest.raises(ValueError, match="not finite at row 50"):
        ccsgd.clean_risk(squares, 1.0, list(range(51)), ([1] * 50 + [np.nan],), omega=1)


def test_a_labelled_omega_follows_the_columns():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["a", "b"])
    omega = pd.Series({"b": 0.0, "a": 0.5})
    risk = ccsgd.clean_risk(
        lambda theta, x: (x @ theta) ** 2, np.array([1.0, 0]), frame, omega=omega
    )
    assert risk.value == pytest.approx((frame["a"] ** 2).mean() - 0.5, abs=1e-5)
