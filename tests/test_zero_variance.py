"""The derivative in omega where a variance is zero, against closed forms."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ccsgd_jax as ccsgd
from ccsgd_jax import noise, rules

X, THETA = jnp.array([[0.3, -0.2], [0.1, 0.4], [-0.5, 0.2]]), jnp.array([1.0, 2.0])
OUTER = jnp.outer(THETA, THETA)


def squares(theta, x):
    return (x @ theta) ** 2


def slope(omega, law=lambda omega: omega, loss_fn=squares, inputs=X, **options):
    value = lambda omega: ccsgd.corrected_loss(loss_fn, law(omega), **options)(THETA, inputs, key=0)
    return jax.jit(jax.grad(value))(omega)


@pytest.mark.parametrize(
    ("omega", "law", "right"),
    [
        (0.0, noise.Gaussian, -5),
        (jnp.array([0, 0.1]), noise.Gaussian, -(THETA**2)),
        (jnp.zeros(2), lambda omega: [omega[0], omega[1]], -(THETA**2)),
        (jnp.zeros((2, 2)), noise.Gaussian, -OUTER),
        (jnp.array([[0.2, 0], [0, 0]]), noise.Gaussian, -OUTER),
        (jnp.ones((2, 2)), noise.Gaussian, -OUTER),
        (jnp.stack([jnp.eye(2), jnp.ones((2, 2)), 0 * OUTER]), noise.Gaussian, -OUTER / 3),
        (0.0, lambda omega: 3 * noise.Gaussian(omega) + noise.Uniform(1.0), -45),
        (0.0, lambda omega: noise.Columns([noise.Uniform(1.0), omega]), -4),
        (0.0, lambda omega: noise.LinearMap([[1.0], [1.0]], noise.Gaussian(omega)), -9),
        (1.0, lambda share: noise.from_reliability(share, X), X.var(0, ddof=1) @ THETA**2),
    ],
)
def test_every_form(omega, law, right):
    np.testing.assert_allclose(slope(omega, law), jnp.broadcast_to(right, np.shape(omega)), 1e-5)


def test_a_pytree_of_variances():
    loss_fn = lambda theta, x: squares(theta, x["a"]) + 3 * x["b"] ** 2
    found = slope({"a": 0.0, "b": 0.0}, loss_fn=loss_fn, inputs={"a": X, "b": X[:, 0]})
    chex.assert_trees_all_close(found, {"a": -5.0, "b": -3.0}, rtol=1e-6)


@pytest.mark.parametrize("rule", [None, rules.MonteCarlo(1)], ids=str)
def test_beside_other_noise_the_slope_is_unbiased_and_of_ordinary_variance(rule):
    loss_fn = lambda theta, x: jnp.prod(jnp.cos(theta * x), axis=1)
    value = lambda omega, key: ccsgd.corrected_loss(loss_fn, omega, rule=rule)(THETA, X, key=key)
    omega, keys = jnp.array([0, 0.1]), jax.random.split(jax.random.key(0), 2000)
    draws = jax.jit(jax.vmap(jax.grad(value), (None, 0)))(omega, keys)
    right = THETA**2 / 2 * loss_fn(THETA, X).mean() * np.exp(omega @ THETA**2 / 2)
    error = draws.std(0) / 2000**0.5
    assert (error < 0.05 * right).all()
    assert (abs(draws.mean(0) - right) < 4 * error + 1e-5).all()


def test_a_training_step_has_the_derivative_too():
    def step(omega):
        opt = ccsgd.complex_correction(omega, loss_fn=squares)
        return opt.update(None, opt.init(THETA), THETA, inputs=X)[0]

    for jacobian in jax.jacrev, jax.jacfwd:
        found = jax.jit(jacobian(step))(jnp.array([0, 0.1]))
        np.testing.assert_allclose(found, -2 * jnp.diag(THETA), atol=1e-5)


def test_a_step_that_is_not_differentiated_in_omega_pays_nothing():
    gradient = lambda omega: jax.grad(ccsgd.corrected_loss(squares, omega))(THETA, X, key=0)
    assert "stablehlo.case" not in jax.jit(gradient).lower(jnp.zeros(2)).as_text()


def test_a_hessian_has_its_derivative():
    def trace(omega):
        return jax.hessian(ccsgd.corrected_loss(squares, omega))(THETA, X, key=0).trace()

    assert jax.jit(jax.grad(trace))(0.0) == pytest.approx(-4)


def test_a_second_derivative_in_omega_is_not_passed_off_as_zero():
    fourth = lambda theta, x: (x @ theta) ** 4
    assert not np.isfinite(jax.grad(lambda omega: slope(omega, loss_fn=fourth))(0.0))


def test_rows_with_two_axes_need_no_draws():
    loss_fn = lambda theta, x: squares(theta, x.sum(1))
    assert slope(0.0, loss_fn=loss_fn, inputs=jnp.ones((4, 3, 2))) == pytest.approx(-15)


def test_the_derivative_follows_its_label():
    frame = pd.DataFrame(np.asarray(X), columns=["a", "b"])
    law = lambda lost: noise.from_reliability(jnp.array([1 - lost, 0.5]), frame)
    assert slope(0.0, law, inputs=frame[["b", "a"]]) == pytest.approx(-4 * frame.a.var(), rel=1e-5)
