"""With no noise, glm fits the model that Formulaic builds, or refuses."""

import pickle
import tracemalloc

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ccsgd_jax as ccsgd

ROWS = 300
FACTORS = (
    "x; a; b; k; f; g; C(k); C(f); C(g, contr.sum); C(k, contr.poly); C(k // 2); C(a > 3); "
    "C(g, Treatment('q')); C(k, levels=[3, 1, 2, 4]); I(k * a); I(k // 2); I(k & 1); I(k ** 2); "
    "I(f & h); I(f + h); I(~f); I(g == 'p'); I(g + g); {g.map({'p': 1, 'q': 5, 'r': 2})}; log(a); "
    "center(a); scale(b); standardize(k); poly(a, 2); poly(k, 2, raw=True); bs(b, df=4); "
    "bs(a, df=4, include_intercept=True); cr(b, df=3, constraints='center'); lag(a); lag(k, -2); "
    "lag(g); I(b - b.mean()); np.where(f, a, b); Q('b'); `c d`; center(`c d`); I(2 * x + a)"
).split("; ")


@pytest.fixture
def data(rng):
    x, b, other, y = rng.normal(size=(4, ROWS))
    f, h = rng.random((2, ROWS)) < 0.5
    columns = {"x": x, "a": rng.uniform(1, 5, ROWS), "b": b, "c d": other, "f": f, "h": h}
    columns |= {"k": rng.integers(1, 5, ROWS), "g": rng.choice(["p", "q", "r"], ROWS)}
    return pd.DataFrame(columns | {"y": x + b + y}, rng.permutation(ROWS))


def assert_same_model(result, formula, data, **context):
    y, design = formulaic.model_matrix(formula, data, context=context)
    expected = np.linalg.lstsq(np.asarray(design, float), np.asarray(y, float)[:, 0])[0]
    assert result.names == list(design.columns), formula
    assert (result.rows, result.dropped) == (len(y), len(data) - len(y)), formula
    assert_allclose(result.params, expected, rtol=1e-6, atol=1e-7, err_msg=formula)
    fitted = result.predict(data)[design.index]
    assert_allclose(fitted, np.asarray(design, float) @ expected, atol=1e-6, err_msg=formula)


def test_random_formulas(rng, data):
    holed, fitted = data.assign(y=data.y.mask(rng.random(ROWS) < 0.1)), 0
    for table in [data, holed] * 40:
        terms = [
            rng.choice([":", "*", "/"]).join(rng.choice(FACTORS, rng.integers(1, 3), replace=False))
            for _ in range(rng.integers(1, 4))
        ]
        formula = f"y ~ {rng.choice(['0', '1'])} + {' + '.join(terms)}"
        design = np.asarray(formulaic.model_matrix(formula, table).rhs, float)
        if np.linalg.matrix_rank(design) < design.shape[1]:
            with pytest.raises(ValueError, match="collinear"):
                ccsgd.glm(formula, table, omega={})
        else:
            assert_same_model(ccsgd.glm(formula, table, omega={}), formula, table)
            fitted += 1
    assert fitted > 40


@pytest.mark.parametrize(
    "terms",
    [
        "x + C(k) + k:x",
        "x + C(k) + I(k * a)",
        "2:x + lag(y) + x:lag(a)",
        "x + a.b + I(a.map(lambda v: v * v)) - b",
        ". - a.b",
    ],
)
def test_formulas_with_a_vanishing_error(data, terms):
    data["a.b"] = data.a * data.b
    assert_same_model(ccsgd.glm(f"y ~ {terms}", data, omega={"x": 1e-12}), f"y ~ {terms}", data)


def test_missing_values(data):
    data.loc[[5, 9], "a"], data.loc[7, "g"], data.loc[7, "y"] = np.nan, "rare", np.nan
    known = data.assign(g=data.g.replace("rare", "p"))  # predict refuses a level that was dropped.
    for formula in ["y ~ lag(a) + center(b) + g", "y ~ poly(a, 2) + I(a * center(b))"]:
        assert_same_model(ccsgd.glm(formula, data, omega={}), formula, known)
    # Formulaic centres a column with holes to nothing, and takes a hole for False in `a > 3`.
    formula, holed = "y ~ center(a) + I(a > 3) + I(f + h) + I(k & 1)", data.astype(object)
    holed.loc[5, ["f", "k"]] = None
    expected = ccsgd.glm(formula, data.dropna(), omega={})
    assert_allclose(ccsgd.glm(formula, holed, omega={}).params, expected.params)
    with pytest.raises(ValueError, match="not finite in row"):
        ccsgd.glm("y ~ pd.cut(b, [-1, 0, 1])", data, omega={})


def test_integers_do_not_overflow(data):
    data["big"], data["small"] = 2**60 + np.arange(ROWS), (30 * data.k).astype("int8")
    result = ccsgd.glm("y ~ I(small**2) + I(big % 7 * 2)", data, omega={})
    assert_same_model(result, "y ~ I(small**2) + I(big % 7 * 2)", data.astype({"small": int}))
    data["label"] = data.k.astype("uint64") + np.uint64(2**63)
    assert_same_model(ccsgd.glm("y ~ C(label)", data, omega={}), "y ~ C(label)", data)
    data["big"] = 2**40 * data.k + np.arange(ROWS)
    exact = ccsgd.glm("y ~ 0 + big:I(big * k)", data.astype({"big": float}), omega={})
    assert_allclose(ccsgd.glm("y ~ 0 + big:I(big * k)", data, omega={}).params, exact.params)
    for term in [
        "I(big**2)",
        "I(big**2 > 1e25)",
        "poly(big, 2, raw=True)",
        "I((k & 1) * big * big)",
        "I(2**big)",
    ]:
        with pytest.raises(ValueError, match="exceeds 64-bit integers"):
            ccsgd.glm(f"y ~ {term}", data, omega={})


def test_the_callers_names_come_before_formulaics(data):
    scale, poly, offset = (lambda v: v / 100), (lambda v: v * v), (lambda v: 2 * v)
    C, center = 3.0, formulaic.transforms.center  # noqa: F841
    formula = "y ~ scale(x) + poly(x) + center(x):b + offset(a) + C(g)"
    result = ccsgd.glm(formula, data, omega={"x": 1e-12})
    assert_same_model(result, formula, data, scale=scale, poly=poly, offset=offset)


@pytest.mark.parametrize("name", [1, "Intercept", "offset(a)", "log(a)", "x_y", "x y z", "in"])
def test_the_name_of_a_column_does_not_matter(data, name):
    data = data[["y", "x", "b", "a"]]
    odd = data.rename(columns={"x": "x y", "b": name})
    for terms in [". + log(a)", "{b} + {x}:log(a) + I(center({b}) + {x} + center({x}))"]:
        plain = ccsgd.glm(f"y ~ {terms.format(x='x', b='b')}", data, omega={"b": 0.1})
        formula = f"y ~ {terms.format(x='`x y`', b=f'`{name}`')}"
        result = ccsgd.glm(formula, odd, omega={name: 0.1})
        assert_allclose(result.params, plain.params)
        assert_allclose(result.predict(odd[:3]), plain.predict(data[:3]))
        assert result.params.index.is_unique


def test_noise_follows_the_right_columns(data):
    data = data.assign(notf=1.0 * ~data.f, even=1.0 * (data.k % 2 == 0))
    options = {"omega": {"x": 0.05, "b": 0.05}}
    spelled = ccsgd.glm(
        "y ~ I(x * ~f) + I(b * (1 - (k & 1))) + g:poly(x, 2, raw=True)", data, **options
    )
    plain = ccsgd.glm("y ~ x:notf + b:even + g:x + g:I(x**2)", data, **options)
    assert_allclose(spelled.predict(data, level=0.9), plain.predict(data, level=0.9), atol=1e-6)
    doubled, single = (ccsgd.glm(f"y ~ {x} + b", data, **options) for x in ("2:x", "x"))
    assert_allclose(2 * doubled.params["x"], single.params["x"])


def test_new_rows_are_read_as_the_fitted_ones_were(data):
    data["level"] = pd.Categorical(data.k)
    result = ccsgd.glm("y ~ I(~f) + C(h) + level + I(center(a) * center(a))", data, omega={})
    new = data[:4].astype({"f": int, "h": int, "level": int})
    assert_allclose(pickle.loads(pickle.dumps(result)).predict(new), result.predict(data)[:4])
    assert result.predict(new.assign(a=None)).isna().all()
    with pytest.raises(ValueError, match="'a' is text"):
        result.predict(new.assign(a="high"))


@pytest.mark.parametrize(
    ("message", "terms"),
    [
        ("a term of its own", "x + offset(a):b"),
        ("a term of its own", "x + g * offset(a)"),
        ("a term of its own", "x + I(2 * offset(a))"),
        ("one numeric column", "x + offset(g)"),
        ("nothing to estimate", "0 + offset(a)"),
        ("same name.*a:b", "x + a:b + `a:b`"),
        ("mixes the rows", "lag(x)"),
        ("mixes the rows", "np.roll(x, 1)"),
        ("cannot be evaluated", "x + {a[:5]}"),
    ],
)
def test_refusals(data, message, terms):
    with pytest.raises(ValueError, match=message):
        ccsgd.glm(
            f"y ~ {terms}",
            data.assign(**{"a:b": data.k}),
            omega={"x": 0.1},
        )


@pytest.mark.parametrize(
    "terms",
    [
        "C(i % 150):C(i // 7 % 150)",
        "C(i % 1500) + C(i // 7 % 1500)",
        "C(i, contr.sum)",
        "C(i % 2, levels=range(5000))",
        "hashed(i % 2, levels=5000)",
        "poly(a, 3000)",
        "poly(lag(a), degree=3000)",
        "bs(a, df=1500) + cr(a, df=1500)",
        "bs(a, knots=np.linspace(0, 1, 3000))",
        "poly(a, 900):C(i % 3)",
    ],
)
def test_too_many_parameters_are_refused_in_little_memory(rng, terms):
    data = {"y": rng.random(10_000), "a": rng.random(10_000), "i": np.arange(10_000)}
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="at most 2,000"):
            ccsgd.glm(f"y ~ {terms}", data, omega={})
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_the_limit_is_exact(rng, monkeypatch):
    monkeypatch.setattr("ccsgd_jax._inference._solver._parameters.MOST_PARAMETERS", 12)
    i = np.arange(ROWS)
    data = {"y": rng.random(ROWS), "a": rng.random(ROWS), "i": i, "id": [f"P{j}" for j in i]}
    coding = rng.normal(size=(1, ROWS, 11))  # noqa: F841
    for terms in [
        "C(i % 3) * C(i % 4)",
        "C(i % 2):poly(a, 5) + C(i % 2)",
        "bs(a, df=12, include_intercept=True)",
        "C(id.str[-1]) + C(id.str.len())",
        "C(id, coding[0])",
    ]:
        assert len(ccsgd.glm(f"y ~ {terms}", data, omega={}).names) == 12
        with pytest.raises(ValueError, match="has 13 parameters"):
            ccsgd.glm(f"y ~ {terms} + i", data, omega={})
    with pytest.raises(ValueError, match="more than 12 rows"):
        ccsgd.glm("y ~ poly(a, 11)", pd.DataFrame(data)[:12], omega={})


@pytest.mark.parametrize("term", ["x", "I(a * x**2)"])
def test_a_result_keeps_its_own_copies(rng, term):
    arrays = {name: rng.uniform(1, 2, ROWS) for name in ("y", "x", "a", "t", "v")}
    arrays["v"] /= 1000
    data, shift = pd.DataFrame(arrays, copy=False), np.array([1.0])
    formula, new = f"y ~ {term} + log(a + shift[0])", data[:3].copy()
    first = ccsgd.glm(formula, data, omega={"x": "v"}, offset="t")
    second = ccsgd.glm(formula, data, omega={"x": "v"}, offset="t")
    path, predicted = first.path.estimates, first.predict(new)
    for array in [shift, *arrays.values()]:
        array[:] = array[::-1] * 2
    ccsgd.glm(formula, data, omega={"x": "v"})
    assert_array_equal(second.path.estimates, path)
    assert_array_equal(second.predict(new), predicted)
