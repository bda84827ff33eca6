"""Tables as people keep them, and the errors for those that cannot be fitted."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ccsgd_jax as ccsgd


@pytest.fixture
def data(rng):
    x = rng.integers(100, size=200)
    columns = {"x": x, "g": rng.choice(["a", "b", "c"], 200), "v": rng.uniform(20, 90, 200)}
    return pd.DataFrame(columns | {"y": rng.normal(x, 9), "flag": rng.random(200) < x / 100})


@pytest.mark.parametrize(
    "change",
    [
        pd.DataFrame.convert_dtypes,
        lambda data: data.astype(object),
        lambda data: data.astype({"x": "int8", "g": pd.CategoricalDtype(["a", "b", "z", "c"])}),
        lambda data: data.to_dict("list"),
        lambda data: data.sample(frac=1, random_state=0),
        lambda data: data.set_index("g", drop=False),
        lambda data: data.assign(unused=None, C=1, np="text").rename(columns={"unused": 7}),
    ],
)
def test_the_form_of_the_table_does_not_matter(data, change):
    options = {"omega": {"x": "v"}, "cluster": "g"}
    base = ccsgd.glm("y ~ x + C(g) + flag + np.square(v)", data, **options)
    result = ccsgd.glm("y ~ x + C(g) + flag + np.square(v)", change(data), **options)
    pd.testing.assert_frame_equal(result.conf_int(), base.conf_int())


def test_odd_names_stay_text(data):
    name = "dose (mg/kg) $x_1$ é"
    result = ccsgd.glm(f"y ~ `{name}`", data.rename(columns={"x": name}), omega={name: 50})
    assert result.params[name] == ccsgd.glm("y ~ x", data, omega={"x": 50}).params["x"]
    assert name in result.summary()
    assert result.plot_path().axes[1].get_title() == name


def test_missing_rows_are_dropped_and_counted(data):
    holed = data.astype({"x": "Int64"}).assign(k=1.0, school=np.arange(200) // 10 * 1.0)
    for row, column in enumerate(["x", "y", "g", "v", "k", "school"]):
        holed.loc[row, column] = None
    holed.loc[6, "g"] = " "
    options = {"weights": "k", "cluster": "school"}
    result = ccsgd.glm("y ~ x + g", holed, omega={"x": holed.v[::-1]}, **options)
    complete = ccsgd.glm("y ~ x + g", holed[7:], omega={"x": "v"}, **options)
    assert_allclose(result.conf_int(), complete.conf_int())
    assert (result.rows, result.dropped) == (193, 7)
    assert "7 dropped" in result.summary()
    law = ccsgd.noise.Gaussian(std=data[["v"]] ** 0.5)
    by_law = ccsgd.glm("y ~ x + g", holed.assign(y=holed.y[7:]), omega={"x": law})
    assert_allclose(by_law.params, complete.params)


def test_a_dot_and_a_labelled_covariance(data):
    omega = pd.DataFrame([[5, 50], [30, 5]], index=["x", "v"], columns=["v", "x"])
    expected = ccsgd.glm("y ~ x + v", data, omega={("x", "v"): [[50, 5], [5, 30]]}).params
    for labelled in [omega, {("x", "v"): omega}, {("v", "x"): omega}]:
        assert_allclose(ccsgd.glm("y ~ .", data[["y", "x", "v"]], omega=labelled).params, expected)
    loss = lambda p, w, y: (p[0] + w["table"] @ p[1:] - y) ** 2
    inputs = {"table": data[["x", "v"]]}
    general = ccsgd.fit(loss, [0, 0, 0], inputs, data.y, omega={"table": omega})
    assert_allclose(general.params, expected)
    variances = pd.Series({"v": 30, "x": 50})
    joint = ccsgd.glm("y ~ x + v", data, omega={("x", "v"): variances})
    assert_allclose(joint.params, ccsgd.glm("y ~ x + v", data, omega=variances).params)
    with pytest.raises(ValueError, match="among its labels"):
        ccsgd.glm("y ~ x + v", data, omega={("x", "v"): variances.rename({"v": "w"})})


@pytest.mark.parametrize(
    ("message", "formula", "options"),
    [
        ("'flga', which is not a column.*Did you mean 'flag'", "y ~ x + flga", {}),
        ("'X', which is not a column.*Did you mean 'x'", "y ~ x", {"omega": {"X": 1}}),
        ("'stray', which is not a column", "y ~ x + I(2 * stray)", {}),
        ("calls lgo", "y ~ x + lgo(v)", {}),
        ("'g', which is text.*holds '.'", "y ~ g", {"omega": {"g": 1}}),
        ("'comma' is text.*decimal=", "y ~ x + comma", {}),
        ("'dirty' is text.*row 3 holds '[?]'", "y ~ x + dirty", {}),
        ("'padded' has levels that differ only by spaces", "y ~ x + padded", {}),
        ("'date' has the type datetime", "y ~ x + date", {}),
        ("'endless' is infinite in row 0", "y ~ x + endless", {}),
        (r"log\(y - 50\) is not finite in row", "v ~ x + log(y - 50)", {}),
        (r"I\(2 \* v \+ 1\) is collinear with Intercept, v\.", "y ~ x + v + I(2 * v + 1)", {}),
        ("separation: Intercept, x can", "I(x > 50) ~ x", {"omega": {}, "family": "binomial"}),
        (r"separation: g\[T.c\] can", "rare ~ x + g", {"family": "binomial"}),
        (r"separation: g\[T.c\] can", "rare ~ x + g", {"family": "poisson"}),
        ("'x', 2000, exceeds the variance", "y ~ x", {"omega": {"x": 2000}}),
        ("no root", "v ~ x + y", {"omega": {"x": 300}}),
        ("'x'.*must not be negative", "y ~ x", {"omega": {"x": -1}}),
        ("used as the response", "y ~ x", {"omega": {"y": 1}}),
        ("formula does not use", "y ~ v", {}),
        ("offset must be free of error", "y ~ v + offset(x)", {}),
        ("must be 0, 1 or a proportion", "y ~ x", {"family": "binomial"}),
        ("one numeric column", "g ~ x", {"family": "binomial"}),
        ("family must be one of", "y ~ x", {"family": "logistic"}),
        ("'response ~ terms'", "x + v", {}),
        ("backticks", "y ~ x + (", {}),
        (r"np.abs\(x\) cannot be corrected", "y ~ np.abs(x)", {}),
        (r"bs\(x, df=4\) cannot be corrected", "y ~ bs(x, df=4)", {}),
        ("mixes the rows", "y ~ I(x - x.mean())", {}),
        ("two or more different columns", "y ~ x", {"omega": {"x": ["v"]}}),
        ("weights must be 0 or more", "y ~ x", {"weights": -1}),
        ("index does not match", "y ~ x", {"weights": pd.Series(1.0, range(1, 201))}),
        ("conditional score needs", "y ~ x", {"estimator": "conditional"}),
    ],
)
def test_errors_name_the_cause(data, message, formula, options):
    stray = data.v  # noqa: F841
    data = data.assign(
        comma=data.v.astype(str).str.replace(".", ","),
        padded=data.g.where(data.flag, data.g + " "),
        date=pd.to_datetime(data.x, unit="D"),
        dirty=(data.x % 4).astype(str).mask(data.index == 3, "?"),
        endless=np.inf,
        rare=data.flag & (data.g != "c"),
    )
    with pytest.raises(ValueError, match=message):
        ccsgd.glm(formula, data, **{"omega": {"x": 50}} | options)


def test_empty_tables_and_identifiers_are_refused_at_once(data, rng):
    with pytest.raises(ValueError, match="no rows"):
        ccsgd.glm("y ~ x", data[:0], omega={"x": 1})
    people = {
        "y": rng.random(50_000),
        "x": rng.random(50_000),
        "id": [f"P{i}" for i in range(50_000)],
    }
    with pytest.raises(ValueError, match="'id' alone has 50,000 parameters"):
        ccsgd.glm("y ~ x + id", people, omega={"x": 0.01})
