"""Types, transformations and ordinary input, through both interfaces."""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import reference_data
from jax import lax

import ccsgd_jax as ccsgd
from ccsgd_jax import noise, rules

RNG = np.random.default_rng(0)
W, Y = RNG.integers(-2, 3, size=(8, 3)), RNG.integers(-2, 3, size=8)
THETA = np.array([0.5, -1.0, 0.25], "float32")


def least_squares(theta, x, y):
    return optax.l2_loss(x @ theta, y.astype(x.dtype))


def sines(theta, x, y):
    return (jnp.sin(x) @ theta - y.astype(x.dtype)) ** 2


def descend(opt, loss_fn, theta, w, y, steps=20):
    def step(carry, _):
        theta, state = carry
        updates, state = opt.update(None, state, theta, loss_fn=loss_fn, inputs=w, args=(y,))
        return (optax.apply_updates(theta, updates), state), None

    return lax.scan(step, (theta, opt.init(theta)), length=steps)[0]


def sgd(omega, rate=0.1, **options):
    return optax.chain(ccsgd.complex_correction(omega, **options), optax.sgd(rate))


@pytest.mark.parametrize(
    ("w", "y", "omega"),
    [
        (W, Y, np.array([1, 0, 2])),
        (W.tolist(), Y.tolist(), [1, 0, 2]),
        (pd.DataFrame(W, columns=["a b", 1, "é"]), pd.Series(Y), pd.Series([1.0, 0, 2])),
        (pd.DataFrame(W, columns=list("abc")), Y, pd.Series({"c": 2, "a": 1, "b": 0})),
        (list(map(tuple, W.tolist())), Y, [1, 0, 2]),
        (pd.DataFrame(W).astype({0: "Int64", 1: float}), Y, np.diag([1, 0, 2]).tolist()),
    ],
    ids=["integers", "lists", "pandas", "labels", "tuples", "mixed columns"],
)
def test_ordinary_input(w, y, omega):
    found = ccsgd.corrected_loss(least_squares, omega)(THETA, w, y, key=0)
    assert found == pytest.approx(np.mean((W @ THETA - Y) ** 2) / 2 - THETA**2 @ [1, 0, 2] / 2)


def test_static_arguments_and_aux():
    def loss_fn(theta, x, y, name, halve):
        residual = x @ theta - y
        return residual**2 / (2 if halve else 1), {name: abs(residual).max(), "label": name}

    loss = ccsgd.corrected_loss(loss_fn, 0.5, has_aux=True)
    gradient, aux = jax.grad(loss, has_aux=True)(THETA, W, Y, "worst", True, key=0)
    np.testing.assert_allclose(gradient, W.T @ (W @ THETA - Y) / 8 - THETA / 2, 1e-5)
    assert aux == {"worst": abs(W @ THETA - Y).max(), "label": "worst"}


def flax_batch_norm(x):
    layer = nn.BatchNorm(False, momentum=0.0)
    out, state = layer.apply(
        layer.init(jax.random.key(0), W[:, :2] * 1.0), x, mutable="batch_stats"
    )
    return out, state["batch_stats"]["var"]


def equinox_batch_norm(x):
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "rows", momentum=0.0, mode="batch")
    out, state = jax.vmap(layer, (0, None), (0, None), axis_name="rows")(x, state)
    return out, state.get(layer.batch_state_index)[1]


@pytest.mark.parametrize("layer", [flax_batch_norm, equinox_batch_norm])
def test_batch_norm_keeps_the_statistics_of_clean_inputs(layer):
    def loss_fn(scale, x):
        out, variance = layer(scale * x)
        return out**4, (out, variance)

    w = (1.25**0.5 * np.random.default_rng(1).normal(size=(20_000, 2))).astype("float32")
    loss = ccsgd.corrected_loss(loss_fn, 0.25, growth=ccsgd.GrowthControl(), has_aux=True)
    _, (out, variance) = jax.jit(loss)(1.0, w, key=0)
    np.testing.assert_allclose(variance, 1, atol=4 * np.sqrt(2 * (1.25**2 + 0.25**2) / len(w)))
    np.testing.assert_allclose(out, (w - w.mean(0)) / w.std(0), atol=1e-3)


def test_numpy_arguments_stay_concrete():
    def loss_fn(theta, x, mask, power):
        return (x[:, mask] @ theta[mask]) ** power

    mask = np.array([True, False, True])
    found = ccsgd.corrected_loss(loss_fn, 0.5)(THETA, W, mask, np.array(2), key=0)
    assert found == pytest.approx(np.mean((W @ (mask * THETA)) ** 2) - mask @ THETA**2 / 2)


def test_masked_readings_are_missing():
    readings = np.ma.masked_equal([[1.0, 3, -999], [2, 2, 2]], -999)
    loss = ccsgd.corrected_loss(lambda _, x: x**2, noise.Replicates(axis=1))
    assert loss(None, readings, key=0) == pytest.approx((1 * 3 + 4) / 2)


def test_an_empty_batch_is_refused():
    with pytest.raises(ValueError, match="empty"):
        ccsgd.corrected_loss(sines, 0.1)(THETA, W[:0], Y[:0], key=0)


@pytest.mark.parametrize("unit", [1e-12, 1e9])
@pytest.mark.parametrize("theta", [0 * THETA, THETA])
def test_units_do_not_matter(unit, theta):
    law, rule = noise.Gaussian(std=0.5 * unit), rules.Gauss(8)
    loss = ccsgd.corrected_loss(lambda theta, x: jnp.exp(x @ theta / unit), law, rule=rule)
    truth = lambda theta: jnp.exp(W @ theta - theta @ theta / 8).mean()
    found = jax.jit(jax.hessian(loss))(theta, W * unit, key=0)
    np.testing.assert_allclose(found, jax.hessian(truth)(theta), atol=1e-3)


def test_strict_promotion_settings():
    loss_fn = lambda theta, x, y: (jnp.sin(x) @ theta - y) ** 2
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        theta, _ = descend(sgd([0.1, 0.2, 0.3]), loss_fn, THETA, W, jnp.float32(Y), 2)
    assert np.isfinite(theta).all()


def test_no_noise_is_the_plain_loss_whatever_it_holds():
    loss = ccsgd.corrected_loss(lambda theta, x: abs(x @ theta), 0)
    assert loss(THETA, W, key=0) == abs(W @ THETA).mean()
    with pytest.raises(ValueError, match="no input any noise"):
        ccsgd.corrected_loss(least_squares, None)(THETA, W, Y, key=0)


def test_integer_parameters_get_zero_updates():
    params = {"theta": THETA, "power": jnp.array(2), "scale": 1.0}
    opt = ccsgd.complex_correction(0.5, loss_fn=lambda p, x: p["scale"] * (x @ p["theta"]) ** 2)
    updates, _ = opt.update(None, opt.init(params), params, inputs=W)
    assert updates["power"] == 0
    assert updates["scale"] == pytest.approx(np.mean((W @ THETA) ** 2) - THETA @ THETA / 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_dtypes(dtype, x64):
    theta, w = jnp.asarray(THETA, dtype), jnp.asarray(W, dtype)
    estimate = jax.value_and_grad(ccsgd.corrected_loss(sines, 0.25))
    value, draws = jax.jit(jax.vmap(lambda key: estimate(theta, w, Y, key=key)))(jnp.arange(16_000))
    assert value.dtype == draws.dtype == dtype
    truth = jax.grad(ccsgd.corrected_loss(sines, 0.25, rule=rules.Gauss(8)))
    truth, draws = truth(THETA.astype(float), W, Y, key=0), np.asarray(draws, float)
    # Rounding may bias it as much as it does a plain gradient: about one unit in the last place.
    allowed = 4 * draws.std(0) / 16_000**0.5 + jnp.finfo(dtype).eps * abs(truth).max() + 1e-9
    assert np.all(abs(draws.mean(0) - truth) < allowed)
    naive = jax.grad(lambda theta: sines(theta, 1.0 * W, Y).mean())(THETA)
    assert np.any(abs(naive - truth) > 3 * allowed)
    assert descend(sgd(0.1), sines, theta, w, Y, 2)[0].dtype == dtype


def test_precision_settings_are_kept():
    def loss_fn(theta, x):
        return jnp.sin(jnp.dot(x, theta, precision="highest"))

    loss = ccsgd.corrected_loss(loss_fn, 0.1, rule=rules.MonteCarlo(1))
    text = jax.jit(jax.grad(loss)).lower(jnp.ones((3, 5)), W, key=0).as_text()
    products = re.findall("dot_general.*", text)
    assert len(products) == 4
    assert all("HIGHEST, HIGHEST" in product for product in products)


@pytest.mark.parametrize("omega", [0.1, np.full(3000, 0.1), noise.Gaussian(std=np.ones((2, 3000)))])
@pytest.mark.parametrize("loss_fn", [least_squares, sines])
def test_diagonal_noise_builds_no_matrix(omega, loss_fn):
    loss = jax.grad(ccsgd.corrected_loss(loss_fn, omega))
    jaxpr = jax.make_jaxpr(loss)(np.ones(3000), np.ones((2, 3000)), Y[:2], key=0)
    assert "3000,3000" not in str(jaxpr)


def test_a_covariance_is_not_factored_in_the_step():
    opt = sgd(np.eye(3) + 1, rule=rules.MonteCarlo(1))
    jaxpr = str(jax.make_jaxpr(lambda: descend(opt, sines, THETA, W, Y))())
    assert not re.search("cholesky|eigh|svd|while", jaxpr)


def test_vmap_over_runs():
    run = lambda key, omega: descend(sgd(omega, key=key), sines, THETA, W, Y, 3)[0]
    keys, omegas = jax.random.split(jax.random.key(0), 3), jnp.array([0.1, 0.1, 0.2])
    together = jax.jit(jax.vmap(run))(keys, omegas)
    np.testing.assert_allclose(together[2], jax.jit(run)(keys[2], omegas[2]), 1e-4)
    assert not np.array_equal(together[0], together[1])


@pytest.mark.parametrize(
    "loss_fn", [least_squares, sines, lambda t, x, y: jnp.exp(x @ t) - y * (x @ t)]
)
@pytest.mark.parametrize("shape", [np.array(1.0), np.eye(3) + 0.5])
def test_gradient_in_omega_through_the_training_loop(loss_fn, shape, x64):
    @jax.value_and_grad
    def outcome(omega):
        return descend(sgd(omega * shape), loss_fn, jnp.zeros(3), W, Y, 5)[0] @ THETA

    (_, slope), (above, _), (below, _) = map(jax.jit(outcome), [0.1, 0.1 + 1e-6, 0.1 - 1e-6])
    assert abs(slope) > 1e-4
    np.testing.assert_allclose(slope, (above - below) / 2e-6, 1e-5)


def test_lbfgs_and_its_line_search_use_the_corrected_loss():
    loss = lambda theta: ccsgd.corrected_loss(least_squares, 0.2)(theta, W, Y, key=0)
    opt = optax.lbfgs()

    def step(carry, _):
        theta, state = carry
        value, grad = jax.value_and_grad(loss)(theta)
        updates, state = opt.update(grad, state, theta, value=value, grad=grad, value_fn=loss)
        return (theta + updates, state), None

    theta = lax.scan(step, (THETA, opt.init(THETA)), length=15)[0][0]
    truth = np.linalg.solve(W.T @ W / 8 - 0.2 * np.eye(3), W.T @ Y / 8)
    np.testing.assert_allclose(theta, truth, atol=2e-3)


def test_diagnostics():
    opt = ccsgd.complex_correction(0.5, loss_fn=least_squares)
    step = jax.jit(lambda state, y: opt.update(None, state, THETA, inputs=W, args=(y,))[1])
    state = opt.init(THETA)
    for y in (Y * np.nan, Y * 1.0, Y * 0.0):
        state = step(state, y)
    losses = [np.mean((W @ THETA - y) ** 2) / 2 - THETA @ THETA / 4 for y in (Y, 0)]
    assert ccsgd.diagnostics(state) == (3, pytest.approx(np.mean(losses)), True, 0, 1, 0, 1)


@pytest.mark.parametrize(
    ("options", "controlled"),
    [
        ({"rule": rules.Gauss(3)}, 0),
        ({"growth": ccsgd.GrowthControl(cap=1e-3)}, 1),
        ({"growth": ccsgd.GrowthControl(cap=50.0)}, 0),
    ],
)
def test_diagnostics_say_when_the_correction_is_approximate(options, controlled):
    found = ccsgd.diagnostics(descend(sgd(0.1, **options), sines, THETA, W, Y, 3)[1])
    assert not found.exact
    assert found.controlled == controlled


def test_test_scores_with_an_error_for_each_row():
    data = reference_data.load("testscores.csv")
    columns = ["math_lag1", "lang_lag1", "sped", "frl"]
    scale = data[columns].std().to_numpy()
    w = jnp.asarray((data[columns] - data[columns].mean()) / scale)
    sd = jnp.pad(data[["math_lag1_csem", "lang_lag1_csem"]].to_numpy(), ((0, 0), (0, 2))) / scale
    y = jnp.asarray(data["math"] - data["math"].mean())
    opt = sgd(None, optax.linear_schedule(0.3, 0.0, 6000))

    def step(carry, rows):
        theta, state = carry
        batch = {"inputs": w[rows], "args": (y[rows],), "omega": noise.Gaussian(std=sd[rows])}
        updates, state = opt.update(None, state, theta, loss_fn=least_squares, **batch)
        return (theta + updates, state), None

    batches = np.concatenate([RNG.permutation(len(y)) for _ in range(300)])[: 6000 * 211]
    start = jnp.zeros(4)
    theta = lax.scan(step, (start, opt.init(start)), batches.reshape(6000, 211))[0][0]
    # R's eivreg: the slopes and their standard errors.
    assert np.all(
        abs((theta / scale)[:2] - np.array([0.7658, 0.1920])) < np.array([0.0334, 0.039]) / 4
    )
