"""One contract for every interface that reads a data set.

Each form of the data must give what the same numbers give as plain arrays, or be refused.
"""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from jax.scipy import stats

import ccsgd_jax as ccsgd
from ccsgd_jax import noise
from ccsgd_jax._data import Dataset

ROWS = 600
RNG = np.random.default_rng(0)
Z, SD = RNG.normal(0, 4, (ROWS, 2)), RNG.uniform(0.5, 2.5, (ROWS, 1)) * [1, 0.2]
W, Y = np.rint(Z + SD * RNG.normal(size=Z.shape)), Z @ [2.0, -1.0] + RNG.normal(size=ROWS)
INDEX, SHUFFLE = pd.Index([f"row {i}" for i in range(ROWS)]), RNG.permutation(ROWS)
FRAME, RESPONSE = pd.DataFrame(W, INDEX, ["a", "b"]), pd.Series(Y, INDEX)
VARIANCES, COVARIANCE = np.array([2.5, 0.1]), np.array([[2.5, 0.3], [0.3, 0.1]])
THETA = np.array([1.5, -0.5])


def squares(theta, x, y):
    return (x @ theta - y) ** 2


def as_law(omega):
    return omega if isinstance(omega, noise.Law) else noise.Gaussian(omega)


def train(x, y, omega, loss=squares):
    options = {"optimizer": optax.sgd(0.01), "epochs": 10, "progress": False}
    return ccsgd.train(loss, np.zeros(2), x, (y,), omega=omega, **options).params


def fit(x, y, omega, loss=squares):
    return ccsgd.fit(loss, np.zeros(2), x, (y,), omega=omega).params


def check(x, y, omega, loss=squares):
    return ccsgd.check(loss, THETA, x, (y,), omega=omega).tail_index


def clean_risk(x, y, omega, loss=squares):
    return ccsgd.clean_risk(loss, THETA, x, (y,), omega=omega).value


def bounds(x, y, omega, loss=squares):
    return ccsgd.bounds.gradient_bound(loss, [THETA], x, (y,), omega=omega)


def curve_fit(x, y, omega):
    return ccsgd.curve_fit(lambda x, p, q: x @ jnp.array([p, q]), x, y, x_err=as_law(omega)).params


def glm(x, y, omega):
    if isinstance(x, pl.DataFrame):
        data = x.with_columns(y=y)
    else:
        data = (
            x.assign(y=y) if isinstance(x, pd.DataFrame) else {"a": x[:, 0], "b": x[:, 1], "y": y}
        )
    return ccsgd.glm("y ~ 0 + a + b", data, omega={("a", "b"): omega}).params.to_numpy()


def deconvolve(x, y, omega):
    return np.std(ccsgd.deconvolve(x, (y,), omega=omega).mean(x, y) @ THETA - Y)


OF_A_LOSS = [train, fit, check, clean_risk, bounds]
everywhere = pytest.mark.parametrize("run", [*OF_A_LOSS, curve_fit, glm, deconvolve])
for_any_loss = pytest.mark.parametrize("run", OF_A_LOSS)

PLAIN = {
    "none": 0.0,
    "variances": VARIANCES,
    "covariance": COVARIANCE,
    "by row": noise.Gaussian(std=SD),
    "one by row": noise.Gaussian(std=SD[:, :1]),
    "first by row": noise.Columns([noise.Gaussian(std=SD[:, :1]), None]),
}


@functools.cache
def expected(run, form):
    return run(W, Y, PLAIN[form])


def assert_agrees(run, found, form, tolerance=1e-4):
    chex.assert_trees_all_close(found, expected(run, form), rtol=tolerance)
    uncorrected = np.abs(np.divide(expected(run, "none"), expected(run, form)) - 1).max()
    assert uncorrected > 10 * tolerance


BACKWARDS = pd.Series(VARIANCES, ["a", "b"])[::-1]
SD_FRAME = pd.DataFrame(SD, INDEX, ["a", "b"]).iloc[SHUFFLE, ::-1]
MATRIX = pd.DataFrame(COVARIANCE, ["a", "b"], ["a", "b"])
ROOT = pd.DataFrame(np.linalg.cholesky(COVARIANCE), ["a", "b"], ["u", "v"])
LABELLED = {
    "Series": (BACKWARDS, "variances"),
    "more labels": (pd.concat([pd.Series({"c": 9.0}), BACKWARDS]), "variances"),
    "Gaussian": (noise.Gaussian(BACKWARDS), "variances"),
    "std": (noise.Gaussian(std=BACKWARDS**0.5), "variances"),
    "Uniform": (noise.Uniform((3 * BACKWARDS) ** 0.5), "variances"),
    "multiple": (BACKWARDS**0.5 * noise.Gaussian(1.0), "variances"),
    "sum": (noise.Gaussian(BACKWARDS / 2) + noise.Gaussian(VARIANCES / 2), "variances"),
    "Columns": (noise.Columns(BACKWARDS), "variances"),
    "matrix": (MATRIX.iloc[::-1, ::-1], "covariance"),
    "matrix with axes in two orders": (MATRIX.iloc[:, ::-1], "covariance"),
    "LinearMap": (noise.LinearMap(ROOT[::-1], noise.Gaussian(1.0)), "covariance"),
    "frame of SDs": (noise.Gaussian(std=SD_FRAME), "by row"),
    "frame named after the columns": (noise.Gaussian(std=SD_FRAME.add_suffix("_sd")), "by row"),
    "Series of SDs": (noise.Gaussian(std=SD_FRAME.a), "one by row"),
    "Series in Columns": (noise.Columns([noise.Gaussian(std=SD_FRAME.a), None]), "first by row"),
}


@everywhere
@pytest.mark.parametrize("name", LABELLED)
def test_labels_are_matched(run, name):
    if run is deconvolve and name == "Uniform":
        pytest.skip("It alone sees more of the law than its variance.")
    omega, form = LABELLED[name]
    assert_agrees(run, run(FRAME, RESPONSE.iloc[SHUFFLE], omega), form)


@pytest.mark.parametrize("name", LABELLED)
def test_the_corrected_loss_matches_labels_too(name):
    value = lambda x, y, omega: ccsgd.corrected_loss(squares, omega)(THETA, x, y, key=0)
    omega, form = LABELLED[name]
    found = value(FRAME, RESPONSE.iloc[SHUFFLE], omega)
    chex.assert_trees_all_close(found, value(W, Y, PLAIN[form]), rtol=1e-5)


@everywhere
@pytest.mark.parametrize(
    "omega",
    [
        BACKWARDS.rename(str.upper),
        noise.Uniform(BACKWARDS[:1]),
        noise.Gaussian(std=SD_FRAME.reset_index(drop=True)),
        noise.Gaussian(std=SD_FRAME.a.reset_index(drop=True)),
        noise.Gaussian(std=SD_FRAME.set_axis(["first", "second"], axis=1)),
        noise.Gaussian(std=pl.DataFrame({"first": SD[:, 0], "second": SD[:, 1]})),
    ],
)
def test_labels_that_do_not_match_are_refused(run, omega):
    with pytest.raises(ValueError, match="to_numpy"):
        run(FRAME, RESPONSE, omega)


@pytest.mark.parametrize("run", [*OF_A_LOSS, curve_fit])
def test_rows_in_two_orders_need_the_inputs_index(run):
    with pytest.raises(ValueError, match="does not match"):
        run(FRAME, pd.Series(Y), VARIANCES)
    with pytest.raises(ValueError, match="inputs have none"):
        run(W, RESPONSE, noise.Gaussian(std=SD_FRAME))


@everywhere
def test_polars_is_like_pandas(run):
    frame = pl.DataFrame({"a": W[:, 0].astype(int), "b": W[:, 1]})
    assert_agrees(run, run(frame, pl.Series(Y), BACKWARDS), "variances")
    errors = noise.Gaussian(std=pl.DataFrame({"b": SD[:, 1], "a": SD[:, 0]}))
    assert_agrees(run, run(frame, pl.Series(Y), errors), "by row")


@everywhere
def test_whole_numbers_are_corrected(run):
    assert_agrees(run, run(W.astype(np.int8), Y, VARIANCES), "variances")
    assert_agrees(run, run(FRAME.astype("Int64"), RESPONSE, VARIANCES), "variances")


@for_any_loss
def test_whole_numbers_beside_floats_are_corrected(run):
    loss = lambda theta, x, y: squares(theta, jnp.stack(x, axis=1), y)
    found = run((W[:, 0].astype(int), W[:, 1]), Y, 2.5, loss)
    chex.assert_trees_all_close(found, run(W, Y, 2.5), rtol=1e-4)


@for_any_loss
def test_an_index_that_omega_covers_is_refused(run):
    loss = lambda theta, x, y: (theta[x["group"]] * x["w"] - y) ** 2
    with pytest.raises(ValueError, match="None in omega"):
        run({"w": W[:, 0], "group": np.arange(ROWS) % 2}, Y, 0.5, loss)


@for_any_loss
@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (squares, Y[:, None]),
        (lambda theta, x, y: squares(theta[:, None], x, y).mean(), Y),
        (lambda theta, x, y: jax.jit(squares)(theta, x, y).sum(), Y[:, None]),
        (lambda theta, x, y: jnp.where(y > 0, (x @ theta) ** 2, 0).mean(), Y[:, None]),
        (lambda theta, x, y: -stats.norm.logpdf(y, x @ theta).mean(), Y[:, None]),
        (lambda theta, x, y: -stats.poisson.logpmf(y, jnp.exp(x @ theta[:, None])).mean(), Y),
    ],
    ids=["column", "mean", "jit", "where", "normal", "Poisson"],
)
def test_rows_by_rows_is_refused(run, loss, y):
    with pytest.raises(ValueError, match=r"(?s)rows × rows.*test_data_contract\.py"):
        run(W, y, VARIANCES, loss)


def test_pairs_that_are_meant_are_kept():
    def loss(theta, x, y):
        residuals = x @ theta - y
        return (
            jnp.mean((residuals[:, None] - residuals) ** 2 + 0 * (y[:, None] - x[None, :, 0])) / 2
        )

    risk = ccsgd.clean_risk(loss, THETA, W, (Y,), omega=VARIANCES, batch_size=ROWS, draws=200)
    variance = np.var(W @ THETA - Y) - THETA**2 @ VARIANCES * (1 - 1 / ROWS)
    assert risk.value == pytest.approx(variance, rel=0.02)


@for_any_loss
@pytest.mark.parametrize("offset", [1e9, 2**40])
def test_a_large_offset_is_not_rounded(run, offset):
    loss = lambda theta, x, y: squares(theta, x - offset, y)
    shifted = W.astype(type(offset)) + offset
    assert_agrees(run, run(shifted, Y, VARIANCES, loss), "variances", 1e-3)
    assert not jax.config.jax_enable_x64


def test_a_large_offset_in_the_response_or_a_stream():
    loss = lambda theta, x, y: (x @ theta + 1e9 - y) ** 2
    assert_agrees(train, train(W, Y + 1e9, VARIANCES, loss), "variances", 1e-3)
    batches = lambda: zip(np.split(W + 1e9, 10), np.split(Y, 10), strict=True)
    options = {"omega": VARIANCES, "optimizer": optax.sgd(0.01), "epochs": 10, "progress": False}
    result = ccsgd.train(lambda p, x, y: squares(p, x - 1e9, y), np.zeros(2), batches, **options)
    np.testing.assert_allclose(result.params, expected(fit, "variances"), atol=0.1)


@pytest.mark.parametrize(
    "estimate",
    [
        lambda w, y, sd: ccsgd.fit(squares, [0, 0], w, (y,), omega=noise.Gaussian(std=sd)),
        lambda w, y, sd: ccsgd.fit(
            lambda p, x: squares(p, x, 0) + (y @ y) * p[0], [0, 0], w, omega=1
        ),
        lambda w, y, sd: ccsgd.curve_fit(lambda x, p: p * x, w[:, 0], y, x_err=sd[:, 0]),
        lambda w, y, sd: ccsgd.glm(
            "y ~ a",
            pd.DataFrame({"a": w[:, 0], "y": y}, copy=False),
            omega={"a": sd[:, 0]},
            offset=w[:, 1],
            weights=sd[:, 1],
        ),
        lambda w, y, sd: ccsgd.glm("y ~ I(a**2)", {"a": w[:, 0], "y": y}, omega={"a": sd[:, 0]}),
    ],
    ids=["fit", "closure", "curve_fit", "glm", "glm of a power"],
)
def test_a_result_never_reads_the_callers_arrays(estimate):
    arrays = [W.copy(), Y.copy(), SD.copy()]
    result = estimate(*arrays)
    for array in arrays:
        array *= 2
    np.testing.assert_allclose(result.path.estimates[-1], result.params, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:No run improved")
def test_train_returns_copies_of_the_parameters():
    start = np.ones(2048, np.float32)
    options = {"omega": 0, "optimizer": optax.sgd(0.0), "epochs": 1, "progress": False}
    result = ccsgd.train(lambda p, x: (x - p[0]) ** 2, start, Y, **options)
    start *= 2
    assert (result.params == 1).all()


def test_predictions_and_parameters_follow_the_columns():
    result = ccsgd.fit(squares, [0, 0], FRAME, (Y,), omega={"a": 2.5, "b": 0.1})
    assert_agrees(fit, result.params, "variances")
    for table in FRAME[["b", "a"]], pl.DataFrame({"b": W[:, 1], "a": W[:, 0]}):
        np.testing.assert_allclose(
            result.predict(table, model=lambda p, x: x @ p), W @ result.params
        )
    theta, means = pd.Series(THETA, ["a", "b"])[::-1], FRAME.mean()[::-1]
    loss = lambda theta, x, y, means: squares(theta, x - means, y - means @ theta)
    risk = ccsgd.clean_risk(loss, theta, FRAME, (Y, means), omega=VARIANCES)
    assert_agrees(clean_risk, risk.value, "variances")


def test_a_sorted_table_with_errors_from_the_unsorted_one():
    data = pd.DataFrame({"w": W[:, 0], "y": Y, "sd": SD[:, 0]})
    by_y = data.sort_values("y")
    right = ccsgd.glm("y ~ w", data, omega={"w": data.sd**2}).params
    for omega in data.sd**2, noise.Gaussian(std=data.sd), data.sd * noise.Gaussian(1.0):
        np.testing.assert_allclose(ccsgd.glm("y ~ w", by_y, omega={"w": omega}).params, right)
    # Arrays have no index, so a Series beside them keeps its order.
    arrays = {"w": by_y.w.to_numpy(), "y": by_y.y.to_numpy()}
    np.testing.assert_allclose(ccsgd.glm("y ~ w", arrays, omega={"w": by_y.sd**2}).params, right)
    line = lambda x, a, b: a + b * x
    found = ccsgd.curve_fit(line, by_y.w, data.y, pd.Series({"b": 2, "a": 0}), x_err=data.sd)
    np.testing.assert_allclose(
        found.params, ccsgd.curve_fit(line, W[:, 0], Y, x_err=SD[:, 0]).params
    )


def test_estimates_of_omega_match_labels():
    truth = pd.DataFrame(Z, INDEX, ["a", "b"])
    found = noise.estimate_from_validation(FRAME, truth.iloc[SHUFFLE, ::-1])
    np.testing.assert_allclose(found, np.cov((W - Z).T))
    law = noise.from_reliability(pd.Series({"b": 1.0, "a": 0.9}), FRAME[["b", "a"]].iloc[:, ::-1])
    right = clean_risk(W, Y, [0.1 * W[:, 0].var(ddof=1), 0])
    assert clean_risk(FRAME, Y, law) == pytest.approx(right)
    swapped = lambda theta, x, y: squares(theta[::-1], x, y)
    assert clean_risk(FRAME[["b", "a"]], Y, law, swapped) == pytest.approx(right)


GROUPS = np.array(list("abcdefghij"), object)[np.arange(ROWS) % 10]
CLUSTERED = {
    "fit": lambda g: ccsgd.fit(squares, [0, 0], FRAME, (Y,), omega=VARIANCES, cluster=g),
    "curve_fit": lambda g: ccsgd.curve_fit(lambda x, p: p * x, FRAME.a, Y, x_err=1, cluster=g),
    "glm": lambda g: ccsgd.glm("y ~ a", FRAME.assign(y=Y), omega={"a": 2.5}, cluster=g),
}


@pytest.mark.parametrize("name", CLUSTERED)
def test_cluster_labels_are_trimmed_and_matched(name):
    right = CLUSTERED[name](np.arange(ROWS) % 10).std_errors
    padded = np.where(np.arange(ROWS) < 50, " " + GROUPS + "\t", GROUPS)
    for labels in list(padded), pd.Series(padded, INDEX).iloc[SHUFFLE], pl.Series(list(padded)):
        np.testing.assert_allclose(CLUSTERED[name](labels).std_errors, right)


@pytest.mark.parametrize("name", CLUSTERED)
@pytest.mark.parametrize("blank", ["", "  ", None, np.nan, pd.NA])
def test_blank_cluster_labels_are_missing(name, blank):
    labels = [blank] * 7 + list(GROUPS[7:])
    if name == "glm":
        assert CLUSTERED[name](labels).dropped == 7
        return
    with pytest.raises(ValueError, match="missing or blank"):
        CLUSTERED[name](labels)


def test_a_polars_table_with_categories_and_gaps():
    columns = {"y": list(Y), "w": [None, *W[1:, 0]], "g": [*GROUPS[:-1], None], "f": Y > 0}
    frame = pl.DataFrame(columns).with_columns(e=pl.col("g").cast(pl.Enum(list("jihgfedcba"))))
    table = pd.DataFrame(columns).assign(e=lambda d: pd.Categorical(d.g, list("jihgfedcba")))
    for formula in "y ~ w + g", "y ~ w * e", "f ~ w + C(e)":
        ours, theirs = (ccsgd.glm(formula, data, omega={"w": 1.0}) for data in (frame, table))
        pd.testing.assert_series_equal(ours.params, theirs.params)
        np.testing.assert_allclose(ours.predict(frame), theirs.predict(table))
    with pytest.raises(TypeError, match="lazy"):
        ccsgd.glm("y ~ w", frame.lazy(), omega={"w": 1.0})


def test_long_identifiers_with_gaps_stay_apart():
    labels = [None, *(10**17 + np.arange(1, ROWS) % 10).tolist()]
    for given in pd.Series(labels, INDEX, "Int64"), pl.Series(labels):
        assert "10 clusters" in CLUSTERED["glm"](given).summary()


def test_polars_columns_of_other_types_and_errors_by_name():
    frame = pl.DataFrame({"a": W[:, 0], "b": W[:, 1]})
    wider = frame.with_columns(y=Y, s=pl.struct("a"), big=pl.lit(1, pl.Int128))
    found = ccsgd.glm("y ~ 0 + a + b", wider, omega={"a": pl.Series(SD[:, 0] ** 2)}).params
    assert_agrees(glm, found.to_numpy(), "first by row")
    assert_agrees(fit, fit(frame, Y, {"a": pl.Series(SD[:, 0] ** 2)}), "first by row")


def test_the_levels_of_an_index_are_matched_by_name():
    rows = pd.MultiIndex.from_product([range(24)] * 2, names=["i", "j"])
    x, y = pd.DataFrame(W[:576], rows), pd.Series(Y[:576], rows)
    assert clean_risk(x, y.swaplevel(), VARIANCES) == clean_risk(W[:576], Y[:576], VARIANCES)


def test_labels_that_contradict_a_position_are_refused():
    theta = pd.Series({"level": 0.0, "b": -1.0, "a": 2.0})
    loss = lambda theta, x, y: squares(theta[1:], x, y - theta[0])
    with pytest.raises(ValueError, match="other places"):
        ccsgd.clean_risk(loss, theta, FRAME, (Y,), omega=VARIANCES)
    ccsgd.clean_risk(loss, theta[["level", "a", "b"]], FRAME, (Y,), omega=VARIANCES)


def test_curve_fit_matches_labels_in_scipys_layout():
    f, errors = lambda x, p, q: p * x[0] + q * x[1], SD_FRAME
    for x, x_err in (FRAME.T, errors.T), ((FRAME.a, FRAME.b), errors):
        found = ccsgd.curve_fit(f, x, RESPONSE.iloc[SHUFFLE], x_err=x_err)
        assert_agrees(curve_fit, found.params, "by row")


def test_glm_reads_no_labelled_column_by_position():
    mixed = {"a": FRAME.a, "y": RESPONSE.iloc[SHUFFLE], "b": W[:, 1]}
    found = ccsgd.glm("y ~ 0 + a + b", mixed, omega={"a": 2.5, "b": 0.1}).params
    assert_agrees(glm, found.to_numpy(), "variances")
    with pytest.raises(ValueError, match="not a column"):
        ccsgd.glm("y ~ a + I(SD_FRAME.b)", mixed, omega={"a": 2.5})


def test_held_out_rows_have_the_structure_of_the_others():
    loss = lambda theta, x, y: squares(theta, jnp.stack([x["a"], x["b"]], 1), y)
    options = {"omega": 1.0, "optimizer": optax.sgd(0.01), "epochs": 1, "progress": False}
    with pytest.raises(ValueError, match="like the training data"):
        own = {"z": W[:, 0], "b": W[:, 1]}, Y
        ccsgd.train(loss, THETA, dict(FRAME), (Y,), validation=own, **options)
    options["omega"] = {"a": 2.5, "b": 0.1}
    result = ccsgd.train(squares, THETA, FRAME, (Y,), validation=(W, Y), **options)
    risk = ccsgd.clean_risk(squares, result.params, W, (Y,), omega=VARIANCES)
    assert result.risk.value == pytest.approx(risk.value, abs=1e-4)


@for_any_loss
def test_dates_are_refused(run):
    days = pd.Series(pd.date_range("2024-01-01", periods=ROWS))
    with pytest.raises(ValueError, match="dates or times"):
        run(W, days - days[0], VARIANCES)


def test_precision_is_raised_only_where_it_matters():
    is_wide = lambda x, omega=1.0: Dataset.read(x, (), omega).float64
    assert not any(is_wide(np.c_[Z, np.full(ROWS, constant)]) for constant in (0.1, 0.3, 7.7))
    assert is_wide(1e4 * Z, 1e-6) and not is_wide(1e4 * Z)
    assert is_wide(1e-60 * Z, 0) and is_wide(1e60 * Z, 0)


def test_a_float32_model_beside_large_numbers():
    model, x = nn.RNN(nn.GRUCell(1)), Z[:40, :, None]
    params = model.init(jax.random.key(0), x)
    loss = lambda p, x, price: (model.apply(p, x)[:, -1, 0] - (price - 1e9)) ** 2
    risk = ccsgd.clean_risk(loss, params, x, (Y[:40] + 1e9,), omega=0)
    assert risk.value == pytest.approx(np.mean((model.apply(params, x)[:, -1, 0] - Y[:40]) ** 2))
    with pytest.raises(ValueError, match="does not take float64"):
        ccsgd.clean_risk(loss, params, x + 1e9, (Y[:40],), omega=0)
