import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import ccsgd_jax as ccsgd
from ccsgd_jax import noise

pytestmark = pytest.mark.optimised

ROWS = 4000
RNG = np.random.default_rng(0)
PRIOR = np.array([[1.0, 0.6], [0.6, 2.0]])
Z, U = RNG.multivariate_normal([3, -1], PRIOR, ROWS), RNG.normal(size=(ROWS, 2))
OMEGA, SD = np.array([[0.5, -0.2], [-0.2, 0.4]]), RNG.uniform(0.1, 1.2, (ROWS, 2))
BY_ROW = OMEGA * SD[:, :1, None] ** 2


def posterior(w, omega):
    """The mean and covariance of Z given W, under the true Gaussian law."""
    gain = PRIOR @ np.linalg.inv(PRIOR + omega)
    return [3, -1] + (gain @ (w - [3, -1])[..., None])[..., 0], PRIOR - gain @ PRIOR


def assert_near(found, exact, w):
    """Estimating the law costs a share of the order of its parameters over the rows."""
    assert np.mean((found - exact) ** 2) < 100 / ROWS * np.mean((w - exact) ** 2)


@pytest.mark.parametrize(
    ("omega", "covariance"),
    [
        (OMEGA, OMEGA),
        ([0.5, 0], np.diag([0.5, 1e-30])),
        (noise.Gaussian(std=SD), SD[..., None] ** 2 * np.eye(2)),
        (BY_ROW, BY_ROW),
    ],
    ids=["covariance", "clean column", "by entry", "covariance by row"],
)
def test_gaussian_errors_give_the_closed_form(omega, covariance):
    w = Z + (np.linalg.cholesky(covariance) @ U[..., None])[..., 0]
    model, (mean, spread) = ccsgd.deconvolve(w, omega=omega), posterior(w, covariance)
    assert_near(jax.jit(lambda model, w: model.mean(w))(model, w), mean, w)
    scatter = np.asarray(model.sample(0, w)) - mean
    expected = np.broadcast_to(spread, (ROWS, 2, 2)).mean(0)
    np.testing.assert_allclose(
        np.cov(scatter.T), expected, atol=5 * (2 / ROWS) ** 0.5 * expected.max()
    )


def test_replicates_are_averaged_and_may_be_missing():
    readings = Z[:, None] + 0.8 * np.random.default_rng(1).normal(size=(ROWS, 3, 2))
    model = ccsgd.deconvolve(readings, omega=noise.Replicates())
    for missing in (0, 2):
        readings[::2, :missing] = np.nan
        w, counts = np.nanmean(readings, 1), np.isfinite(readings).sum(1)
        assert_near(model.mean(readings), posterior(w, 0.64 / counts[..., None] * np.eye(2))[0], w)


@pytest.mark.parametrize(
    ("law", "error"),
    [
        (noise.Laplace(0.6), stats.laplace(0, 0.6)),
        (noise.Uniform(1.5), stats.uniform(-1.5, 3)),
        (noise.Gamma(0.6, 2), stats.gamma(2, -1.2, 0.6)),
        (noise.StudentT(0.6, 5), stats.t(5, 0, 0.6)),
    ],
    ids=["Laplace", "uniform", "skewed", "Student"],
)
def test_other_laws_give_the_posterior_by_quadrature(law, error):
    z = np.random.default_rng(2).normal(size=20_000)
    w, grid = z + error.rvs(len(z), 3), np.linspace(-7, 7, 1401)
    model, w = ccsgd.deconvolve(w, omega=law), w[:2000]
    density = stats.norm.pdf(grid) * error.pdf(w[:, None] - grid)
    density /= density.sum(1, keepdims=True)
    exact, as_if_gaussian = density @ grid, w / (1 + error.var())
    assert np.mean((model.mean(w) - exact) ** 2) < 0.15 * np.mean((as_if_gaussian - exact) ** 2)
    ranks = np.sum(density * (grid < np.asarray(model.sample(0, w))[:, None]), 1)
    assert stats.kstest(ranks, "uniform").pvalue > 1e-3


@pytest.fixture(scope="module")
def classes():
    """Two clusters in each of two classes, and a third class of three rows."""
    random = np.random.default_rng(4)
    label = np.r_[[7] * 3, random.integers(2, size=ROWS - 3)]
    z = np.where(label == 7, 6, label + random.choice([-2.0, 2.0], ROWS))
    w = z + 0.4 * random.normal(size=ROWS)
    return ccsgd.deconvolve(w, (label,), omega=0.16), z, w, label


def test_labels_sharpen_the_posterior(classes):
    model, z, w, label = classes
    points = np.array([-2.0, -1, 2, 3, 6])
    density = stats.norm.pdf(w[:, None], points, 0.4) * [1, 1, 1, 1, 0.003]
    assert_near(model.mean(w), density @ points / density.sum(1), w)
    assert np.mean((model.mean(w, label) - z) ** 2) < 0.16 / 20
    np.testing.assert_allclose(model.mean(w[:3], label[:3]), 6, atol=0.7)
    np.testing.assert_allclose(model.mean(w, 0 * label + 4), model.mean(w))  # An unseen class.


def test_the_model_is_stored_and_repeats_its_draws(classes):
    model, _, w, _ = classes
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.sample(jax.random.key(3), w), model.sample(3, w))
    assert (model.sample(4, w) != model.sample(3, w)).mean() > 0.99


@settings(max_examples=5)
@given(st.lists(st.floats(-1e3, 1e3), min_size=3, max_size=3))
def test_a_row_does_not_depend_on_its_batch(classes, rows):
    together = classes[0].mean(rows)
    assert np.isfinite(together).all()
    np.testing.assert_allclose(classes[0].mean(rows[:1]), together[:1], 1e-3, 1e-3)


def test_a_numeric_response_is_used_only_when_it_is_passed():
    w, y = Z + 0.7 * U, Z @ [1.0, -1.0]
    model = ccsgd.deconvolve(w, (y, "ignored"), omega=0.49)
    assert_near(model.mean(w), posterior(w, 0.49 * np.eye(2))[0], w)
    assert np.std(model.sample(0, w, y, "ignored") @ np.array([1, -1]) - y) < 0.25 * y.std()


def test_constant_collinear_and_discrete_columns():
    flag = Z[:, 1] > 0
    z = np.column_stack([Z[:, 0], 2 * Z[:, 0], np.full(ROWS, 5), np.ones(ROWS), flag])
    sd = np.array([0.5, 0.5, 0.5, 0, 0])
    w = z + sd * np.random.default_rng(5).normal(size=z.shape)
    found = np.asarray(ccsgd.deconvolve(w, omega=sd**2).mean(w))
    np.testing.assert_array_equal(found[:, 3:], z[:, 3:])
    # Together the first two columns measure Z with a variance of 0.05.
    assert (np.mean((found - z)[:, :3] ** 2, 0) < [0.055, 0.22, 0.005]).all()


def test_wide_inputs_get_a_low_rank():
    random = np.random.default_rng(6)
    z = random.normal(size=(2000, 5)) @ random.normal(size=(5, 144)) / 5**0.5
    w = (z + 0.5 * random.normal(size=z.shape)).reshape(-1, 12, 12)
    model = ccsgd.deconvolve({"image": w}, omega=0.25)
    assert "rank 8" in repr(model)
    # Projecting on the true subspace would leave 5 / 144 of the error.
    assert np.mean((model.mean({"image": w})["image"].reshape(z.shape) - z) ** 2) < 0.25 * 8 / 144


def test_tables_are_matched_by_name_and_offsets_keep_their_digits():
    w = Z + U * [0.7, 0.2]
    frame, omega = pd.DataFrame(w + 1e9, columns=["a", "b"]), pd.Series({"b": 0.04, "a": 0.49})
    model, exact = ccsgd.deconvolve(frame, omega=omega), posterior(w, np.diag([0.49, 0.04]))[0]
    for table in (frame[["b", "a"]], pl.DataFrame({name: frame[name].to_numpy() for name in "ba"})):
        assert_near(model.mean(table) - 1e9, exact, w)


def test_errors_by_row_are_not_applied_to_other_rows():
    w = Z + SD * U
    model = ccsgd.deconvolve(w, omega=noise.Gaussian(std=SD))
    own = model.mean(w[::-1], omega=noise.Gaussian(std=SD[::-1]))
    np.testing.assert_allclose(own[::-1], model.mean(w), atol=1e-4)
    for rows in (w[:5], w[::-1]):
        with pytest.raises(ValueError, match="their own errors"):
            model.mean(rows)


def test_rows_are_known_by_all_their_inputs():
    inputs = {"clean": np.ones(50, int), "noisy": np.c_[np.ones(50), Z[:50, 0]]}
    model = ccsgd.deconvolve(inputs, omega={"clean": None, "noisy": noise.Gaussian(std=SD[:50])})
    assert model.mean(inputs)["clean"].dtype.kind == "i"
    with pytest.raises(ValueError, match="their own errors"):
        model.mean(jax.tree.map(lambda x: x[::-1], inputs))


def test_bad_input_is_refused(classes):
    model, _, w, label = classes
    calls = {
        "two rows": lambda: ccsgd.deconvolve([1.0], omega=1),
        "Row 1 holds NaN": lambda: ccsgd.deconvolve([1.0, np.nan, 2], omega=1),
        "Row 2 holds NaN": lambda: ccsgd.deconvolve([1.0, 2, 3], ([1, 2, np.nan],), omega=1),
        "holds text": lambda: ccsgd.deconvolve([1.0, 2], (pd.Series(["a", "b"]),), omega=1),
        "Number its": lambda: ccsgd.deconvolve([1.0, 2], (["a", "b"],), omega=1),
        r"responses have \[3999": lambda: ccsgd.deconvolve(w, (label[1:],), omega=1),
        "a variance": lambda: ccsgd.deconvolve(w, omega=noise.StudentT(1, 2)),
        "row shapes": lambda: model.mean(jnp.ones((3, 2))),
        "same ones": lambda: model.mean(w, label, label),
        "each row": lambda: model.mean(w, label[1:]),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
