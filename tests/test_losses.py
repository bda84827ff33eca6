import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from ccsgd_jax import corrected_loss, losses, rules

SCALAR_LOSSES = [losses.squared_error, losses.poisson, losses.gamma, losses.binary_exponential]


def assert_least_at(loss, best, responses, weights):
    risk = lambda eta: weights @ loss(eta, responses)
    assert jax.grad(risk)(best) == pytest.approx(0, abs=2e-5)
    assert risk(best - 0.1) > risk(best) < risk(best + 0.1)


@given(st.floats(0.05, 0.95))
def test_scalar_losses_are_fisher_consistent(p):
    # Consistency needs only the mean, so these responses follow no likelihood.
    responses, weights = np.array([0.2, 0.5, 2.6]) * p, np.array([0.25, 0.45, 0.3])
    mean = weights @ responses
    assert_least_at(losses.squared_error, mean, responses, weights)
    assert_least_at(losses.poisson, np.log(mean), responses, weights)
    assert_least_at(losses.gamma, np.log(mean), responses, weights)
    assert_least_at(losses.binary_exponential, special.logit(p), [0, 1], np.array([1 - p, p]))


@given(st.lists(st.floats(-2, 2), min_size=4, max_size=4), st.floats(-50, 50))
def test_multiclass_is_fisher_consistent(scores, shift):
    p = special.softmax(scores)
    risk = lambda eta: p @ losses.multiclass_exponential(jnp.tile(eta, (4, 1)), np.arange(4))
    best = jnp.log(p) + shift
    np.testing.assert_allclose(jax.grad(risk)(best), 0, atol=1e-5)
    assert all(risk(best + move) > risk(best) for move in np.vstack([np.eye(4), -np.eye(4)]) / 5)
    assert losses.multiclass_exponential(best, p) == pytest.approx(float(risk(best)), rel=1e-5)


@pytest.mark.parametrize("loss", [*SCALAR_LOSSES, losses.multiclass_exponential])
def test_correction_recovers_the_clean_loss_and_gradient(x64, loss):
    weights = jnp.array([0.8, -0.5, 0.3] if loss is losses.multiclass_exponential else 0.8)
    loss_fn = lambda weights, w, y: loss(jnp.tensordot(w, weights, 0), y)
    corrected = corrected_loss(loss_fn, 0.25, rule=rules.Gauss(8))  # Without growth control.
    nodes, shares = special.roots_hermitenorm(10)
    z, y = jnp.array([0.7, -1.0]), jnp.array([1, 0])

    def mean_over_noise(weights):
        values = jax.vmap(lambda u: corrected(weights, z + 0.5 * u, y, key=0))(nodes)
        return values @ shares / shares.sum()

    clean = jax.value_and_grad(lambda weights: loss_fn(weights, z, y).mean())(weights)
    actual = jax.jit(jax.value_and_grad(mean_over_noise))(weights)
    np.testing.assert_allclose(np.hstack(actual), np.hstack(clean), rtol=1e-9)


def test_likelihoods_match_scipy():
    eta, y = np.array([-1.0, 0.3, 2.0]), 3
    for ours, theirs in [
        (losses.poisson(eta, y), -stats.poisson.logpmf(y, np.exp(eta))),
        (2 * losses.gamma(eta, y), -stats.gamma.logpdf(y, 2, scale=np.exp(eta) / 2)),
    ]:
        np.testing.assert_allclose(np.diff(ours), np.diff(theirs), rtol=1e-5)


def test_two_classes_are_the_binary_loss_even_at_huge_margins():
    eta, y = np.array([-500, -1.0, 0.5, 2, 500]), np.array([0, 1, 0, 1, 1])
    expected = np.exp((1 - 2 * y) * eta / 2)
    two_scores = np.stack([0 * eta, eta], axis=-1)
    np.testing.assert_allclose(losses.binary_exponential(eta, y), expected, atol=1e-6)
    np.testing.assert_allclose(losses.multiclass_exponential(two_scores, y), expected, atol=1e-6)


@pytest.mark.parametrize("loss", SCALAR_LOSSES)
def test_ordinary_input_and_mismatched_shapes(loss):
    expected = loss(jnp.array([1.0, 2.0]), jnp.array([1.0, 0.0]))
    for y in ([1, 0], np.array([True, False]), np.uint8([1, 0]), pd.Series([1, 0])):
        np.testing.assert_array_equal(loss([1, 2], y), expected)
    with pytest.raises(ValueError, match="squeeze"):
        loss(jnp.zeros((3, 1)), jnp.zeros(3))


@pytest.mark.parametrize(
    ("loss", "logits", "labels"),
    [
        (losses.binary_exponential, np.zeros(2), np.array([1, -1])),
        (losses.multiclass_exponential, np.zeros((2, 3)), np.array([0, 3])),
        (losses.multiclass_exponential, np.zeros((2, 3)), np.array([0, 0.5])),
        (losses.multiclass_exponential, np.zeros((2, 2)), np.array([[0, 1], [2, -1]])),
    ],
)
def test_bad_labels_never_give_a_number(loss, logits, labels):
    with pytest.raises(ValueError, match="labels must be"):
        loss(logits, labels)
    np.testing.assert_array_equal(np.isnan(jax.jit(loss)(logits, labels)), [False, True])


def test_multiclass_keeps_small_losses_and_allows_masked_classes():
    logits = jnp.array([[40.0, 0, 0], [1, 0, -jnp.inf]])
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        values = losses.multiclass_exponential(logits, jnp.zeros(2, int))
    np.testing.assert_allclose(values, [2 * np.exp(-20), np.exp(-0.5)], rtol=1e-6)


def test_multiclass_labels_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match="one class number"):
        losses.multiclass_exponential(np.zeros((4, 3)), np.zeros((4, 1)))
