import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ccsgd_jax as ccsgd
from ccsgd_jax import noise

ROWS = 100_000
OMEGA = np.array([[0.5, 0.3], [0.3, 0.4]])
Z = np.array([0.3, -0.2])
KEY = jax.random.key(0)


def readings(count, cov=OMEGA, sizes=1.0, seed=0):
    generator = np.random.default_rng(seed)
    return Z + sizes * generator.multivariate_normal([0, 0], cov, (ROWS, count))


def features(x):
    a, b = x[..., 0], x[..., 1]
    return jnp.stack([a * b, b**2, (a + b) ** 4, jnp.cos(a + b)], axis=-1)


def bias(law, w):
    """The z-score of each feature's corrected gradient, taking each row's separately."""
    corrected = ccsgd.corrected_loss(lambda theta, x: jnp.sum(theta * features(x)), law)
    rows = np.asarray(jax.jit(jax.grad(corrected))(jnp.ones((ROWS, 4)), w, key=0), float)
    # Rows that borrow are not independent, which at most doubles the variance.
    return abs(rows.mean(axis=0) - features(Z)) / stats.sem(rows)


def uniforms(*shape):
    return np.random.default_rng(1).random((ROWS, *shape))


def test_exact_when_the_covariance_differs_by_row_and_readings_have_gaps():
    sizes = np.where(uniforms(1, 1) < 0.3, 1.5, 0.3)
    w = readings(4, sizes=sizes)
    # The noisiest rows lose the most, so a pooled variance would be wrong for them.
    w[sizes[:, 0, 0] > 1, 0] = np.nan
    w[:, 2][uniforms(2) < 0.4] = np.nan
    assert bias(noise.Replicates(axis=1), w).max() < 4
    assert bias(0 * noise.Replicates(axis=1), w).min() > 20


@pytest.mark.parametrize("pooled", [None, OMEGA])
def test_rows_without_two_whole_readings_use_the_others(pooled):
    w = readings(3)
    w[: ROWS // 4, 1:] = np.nan
    w[ROWS // 4 : ROWS // 2, [0, 2], [1, 0]] = np.nan
    law = noise.Replicates(axis=-1, pooled=pooled)
    np.testing.assert_allclose(law.observed(w.swapaxes(1, 2)), np.nanmean(w, axis=1), atol=1e-6)
    assert bias(law, w.swapaxes(1, 2)).max() < 5


def test_independent_features_use_all_their_values():
    w = readings(3, np.diag([0.5, 0.4]), sizes=0.3 + uniforms(1, 1))
    w[:, [0, 2], [0, 1]] = np.nan
    law = noise.Replicates(independent=True)
    np.testing.assert_allclose(law.observed(w), np.nanmean(w, axis=1), atol=1e-6)
    assert bias(law, w).max() < 4


def test_an_error_common_to_the_readings_adds_to_theirs():
    w = readings(2) + (2 * uniforms(1, 2) - 1) * 0.5
    assert bias(noise.Uniform(0.5) + noise.Replicates(), w).max() < 4
    assert bias(noise.Replicates(), w).max() > 20


def test_two_readings_give_half_their_difference():
    w = np.array([[1, 4], [10, 8], [3, 3]])
    for law, given in [(noise.Replicates(1), w), (noise.Replicates(0), w.T)]:
        np.testing.assert_allclose(law.observed(given), [2.5, 9, 3])
        np.testing.assert_allclose(abs(law.sample_partner(KEY, given)), [1.5, 1, 0], atol=1e-6)


def test_the_readings_of_one_observation_share_a_contrast():
    v = noise.Replicates(axis=0).sample_partner(KEY, np.outer([1.0, 5, 2], [1, -2]))
    assert v[1] == pytest.approx(-2 * v[0]) and v[0] != 0


def test_borrowing_from_one_row_under_jit():
    w = jnp.array([[1.0, 3.0], [7.0, jnp.nan]])
    v = jax.jit(noise.Replicates().sample_partner)(KEY, w)
    np.testing.assert_allclose(abs(v), [1, 2**0.5], rtol=1e-6)


def test_gaps_and_tied_draws_leave_gradients_finite():
    w, law = jnp.array([[1.0, 3, jnp.nan], [2, 2, 2], [jnp.nan, 5, jnp.nan]]), noise.Replicates()

    def total(w, draws):
        return jnp.sum(law.observed(w) ** 2 + law.components(w)[0].spread(draws) ** 2)

    assert all(np.isfinite(g).all() for g in jax.jit(jax.grad(total, (0, 1)))(w, jnp.ones((3, 4))))


def test_a_batch_of_single_readings_needs_the_whole_data():
    w = jnp.array([[1.0, 3.0], [7.0, jnp.nan]])
    corrected = lambda law: ccsgd.corrected_loss(lambda theta, x: theta * x**2, law)
    with pytest.raises(ValueError, match="pooled="):
        corrected(noise.Replicates())(1.0, w[1:], key=0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="pooled="):
        jax.jit(jax.grad(corrected(noise.Replicates())))(1.0, w[1:], key=0).block_until_ready()
    law = (1.0 * noise.Replicates()).for_data(w)
    squares = np.asarray(law.sample_partner(KEY, jnp.tile(w[1:], (20_000, 1)))) ** 2
    assert abs(squares.mean() - 2) < 4 * stats.sem(squares)


def test_replicates_across_devices():
    w = readings(2)[:16].astype(np.float32)
    w[::2, 1] = np.nan
    loss = lambda theta, x: theta * x[:, 0] * x[:, 1]
    opt = ccsgd.complex_correction(noise.Replicates(), loss_fn=loss, axis_name="rows")
    step = lambda theta, x: opt.update(None, opt.init(theta), theta, inputs=x)[0]
    mesh, spec = jax.sharding.Mesh(jax.devices()[:4], "rows"), jax.sharding.PartitionSpec
    sharded = jax.shard_map(step, mesh=mesh, in_specs=(spec(), spec("rows")), out_specs=spec())
    # Every row of a shard is given the same difference, so the choice of lender does not matter.
    w[3::4, 1] = w[3::4, 0] + w[1::4, 1] - w[1::4, 0]
    pooled = np.prod(w[1::4, 1] - w[1::4, 0], axis=-1).mean() / 2
    expected = np.nanmean(w, axis=1).prod(axis=-1).mean() - pooled * (1 + 1 / 2) / 2
    assert jax.jit(sharded)(jnp.ones(()), w) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: noise.Replicates().observed(np.ones((4, 1))), "at least 2 readings"),
        (lambda: noise.Replicates(2).observed(np.ones((4, 2))), "along axis 2"),
        (lambda: noise.Replicates().components(np.array([[1, 2], [np.nan] * 2])), "no reading"),
        (lambda: noise.Replicates() + noise.Replicates(), "Only one"),
        (lambda: noise.Replicates(pooled=noise.Uniform(1)), "Gaussian"),
        (lambda: noise.Replicates().moments(2), "no known moments"),
        (lambda: noise.estimate_from_replicates([[1, np.nan], [2, np.nan]]), "two whole readings"),
        (lambda: noise.estimate_from_replicates([[1, np.inf]]), "infinite"),
        (lambda: noise.estimate_from_validation(np.ones(3), np.ones((3, 1))), "shape"),
        (lambda: noise.from_reliability(0, [1, 2]), "reliability"),
        (lambda: noise.from_reliability([0.5, 0.5], np.ones((4, 3))), "broadcast"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_estimate_from_replicates_is_the_pooled_covariance():
    w = readings(3)[:40] + 1e6 * np.arange(40)[:, None, None]
    w[:10, 0], w[10:15, 1:], w[15, 2, 0] = np.nan, np.nan, np.nan
    whole = [row[~np.isnan(row).any(axis=1)] for row in w]
    whole = [row for row in whole if len(row) > 1]
    expected = np.average([np.cov(row.T) for row in whole], 0, [len(row) - 1 for row in whole])
    np.testing.assert_allclose(noise.estimate_from_replicates(w), expected, rtol=1e-7)
    np.testing.assert_allclose(noise.estimate_from_replicates(w.swapaxes(1, 2), -1), expected)
    first = noise.estimate_from_replicates(pd.DataFrame(w[..., 0]).convert_dtypes())
    assert first == pytest.approx(expected[0, 0])
    assert noise.estimate_from_replicates(w, diagonal=True)[0] == pytest.approx(first)


def test_a_feature_without_error_is_estimated_to_have_none():
    w = readings(3)[:40]
    w[..., 1] = np.linspace(0.1, 0.9, 40)[:, None]
    assert (noise.estimate_from_replicates(w)[1] == 0).all()


def test_estimate_from_validation_and_reliability():
    w = readings(2)[:50]
    observed, true = w[:, 0], w[:, 1].copy()
    true[30:] = np.nan
    expected = np.cov((observed - true)[:30].T)
    np.testing.assert_allclose(
        noise.estimate_from_validation(pd.DataFrame(observed), true), expected
    )
    law = noise.from_reliability([0.7, 1], observed)
    np.testing.assert_allclose(law.moments(2)[2], [0.3 * observed[:, 0].var(ddof=1), 0])
