"""Published values, and those of R's eivtools and mismex."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_data import load

import ccsgd_jax as ccsgd

SCORES = "math ~ math_lag1 + lang_lag1 + sped + frl"
EIVREG = [9.48236, 0.765777, 0.192035, 2.62777, -9.97744]
HEART = "FIRSTCHD ~ w + CHOLEST3 + AGE + SMOKE"


@pytest.mark.parametrize(
    ("cluster", "errors"),
    [
        (None, [4.513, 0.03341, 0.03898, 1.854, 1.225]),
        ("schoolid", [9.454, 0.04101, 0.06096, 2.508, 2.413]),
    ],
)
def test_scores_match_eivreg(cluster, errors):
    omega = {"math_lag1": 445.2355, "lang_lag1": 555.1585}
    result = ccsgd.glm(SCORES, load("testscores.csv"), omega=omega, cluster=cluster)
    assert_allclose(result.params, EIVREG, rtol=1e-5)
    assert_allclose(result.std_errors, errors, rtol=2e-3)
    assert_allclose(result.naive, [34.8116, 0.598394, 0.266318, -2.27004, -16.1133], rtol=1e-5)


def test_scores_with_an_error_for_each_row():
    data = load("testscores.csv")
    noisy = ["math_lag1", "lang_lag1"]
    omega = {name: ccsgd.noise.Gaussian(std=data[f"{name}_csem"]) for name in noisy}
    table = ccsgd.glm(SCORES, data, omega=omega)
    assert_allclose(table.params, EIVREG, rtol=1e-5)

    def loss(p, w, clean, y):
        return (p[0] + w @ p[1:3] + clean @ p[3:] - y) ** 2

    law = ccsgd.noise.Gaussian(std=data[[f"{name}_csem" for name in noisy]])
    general = ccsgd.fit(
        loss, [0] * 5, data[noisy], (data[["sped", "frl"]], data["math"]), omega=law
    )
    assert_allclose(general.params, table.params, rtol=1e-8)
    assert_allclose(general.std_errors, table.std_errors, rtol=1e-6)


def test_framingham_matches_the_conditional_score():
    result = ccsgd.glm(HEART, load("framingham.csv"), family="binomial", omega={"w": 0.006295})
    assert_allclose(result.params, [-15.8904, 1.94121, 0.0078232, 0.053544, 0.60122], rtol=2e-5)
    assert result.std_errors["w"] == pytest.approx(0.4428, rel=0.02)
    assert result.naive["w"] == pytest.approx(1.70611, rel=1e-5)


def test_framingham_from_replicates():
    data = load("framingham.csv").drop(columns="w")
    result = ccsgd.glm(HEART, data, family="binomial", omega={"w": ["w_exam2", "w_exam3"]})
    assert result.params["w"] == pytest.approx(1.941, abs=0.01)
    assert result.estimator == "conditional score"


def test_pearson_york():
    data = load("pearson_york.csv")
    errors = {"x_err": data.w_x**-0.5, "y_err": data.w_y**-0.5}
    result = ccsgd.curve_fit(lambda x, a, b: a + b * x, data.x, data.y, [1, 1], **errors)
    assert np.all(np.abs(result.params - [5.47991, -0.480533]) < np.array([0.295, 0.058]) / 10)

    def loss(p, x, y):
        return (p[0] + p[1] * x - y) ** 2

    bces = ccsgd.fit(loss, [0, 0], data.x, (data.y,), omega=1 / data.w_x)
    assert_allclose(bces.params, [5.82311, -0.555789], rtol=1e-5)
