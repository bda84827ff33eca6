import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import baselines, paper, paper_figures, problems, streaming

LEVELS = baselines.SIMEX_LEVELS


@pytest.mark.whole_program
def test_quick_run_of_both_experiments(tmp_path):
    paper.main(["--quick", "--output", str(tmp_path)])
    a, b, rules = (
        json.loads((tmp_path / f"paper_{stage}.json").read_text()) for stage in ("a", "b", "rules")
    )
    assert set(a["last"]) == set(b["methods"]) == set(paper_figures.COLOURS)
    assert a["last"]["CCSGD"]["mse"][-1] < a["last"]["naive"]["mse"][-1] / 2
    biases = a["asymptotic_squared_bias"]
    assert biases["naive"] > 2 * biases["linear SIMEX"] > 4 * biases["quadratic SIMEX"]
    assert all(np.isfinite(method["final_mse"]).all() for method in b["methods"].values())
    shares = rules["simulation_share"]
    assert shares["default"]["share"] < 0.1 < shares["MonteCarlo(1)"]["share"]
    assert all((tmp_path / f"paper_{name}.png").stat().st_size > 10_000 for name in "ab")


@pytest.mark.whole_program
def test_quick_streaming_run(tmp_path):
    streaming.main(["--quick", "--only", "poisson", "--output", str(tmp_path)])
    result = json.loads((tmp_path / "streaming_poisson.json").read_text())["plug_in, α = 1"]
    assert result["average"]["refused"] == 0
    assert np.mean(result["average"]["coverage"]) > 0.8
    assert result["average"]["mean_width"] < result["last"]["mean_width"]


def test_each_extrapolant_is_exact_on_its_own_curve():
    # The third column is the attenuation of a slope of 2 at reliability 2/3.
    curves = lambda x: np.stack([1 + 2 * x, 1 - x + x**2 / 4, 2 / (1.5 + x / 2)], axis=-1)
    estimates, failed = baselines.simex_estimates(curves(LEVELS))
    exact = [estimates[f"{name} SIMEX"] for name in ("linear", "quadratic", "rational")]
    np.testing.assert_allclose(np.diag(exact), curves(np.array(-1.0)), rtol=2e-3)
    assert not failed[[0, 2]].any()


def test_rational_fit_with_a_pole_falls_back_on_the_quadratic():
    estimates, failed = baselines.simex_estimates(1 / (LEVELS + 0.5))
    assert failed
    assert estimates["rational SIMEX"] == estimates["quadratic SIMEX"]


def test_second_order_correction_removes_the_bias_of_a_quadratic():
    slopes = jnp.array([1.0, -2.0, 0.5])
    corrected = baselines.second_order_loss(lambda p, x: (x @ p) ** 2, problems.A_FACTOR)
    expected = 0.25 - slopes @ problems.A_OMEGA @ slopes
    assert corrected(slopes, jnp.ones((2, 3))) == pytest.approx(float(expected), rel=1e-5)


def test_problem_a_and_its_calibration():
    rows, tolerance = problems.a_rows(jax.random.key(0), 100_000), 4 * np.sqrt(2 / 100_000)
    np.testing.assert_allclose(np.cov(rows.clean.T), np.eye(3), atol=tolerance)
    noise = np.cov((rows.noisy - rows.clean).T)
    np.testing.assert_allclose(noise, problems.A_OMEGA, atol=tolerance / 4)
    missed = rows.clean - baselines.calibration(rows.noisy, problems.A_FACTOR)(rows.noisy)
    np.testing.assert_allclose(missed.T @ rows.noisy / 100_000, 0, atol=tolerance / 2)
