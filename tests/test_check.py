import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ccsgd_jax as ccsgd
from ccsgd_jax import noise, rules

RNG = np.random.default_rng(0)
W = RNG.normal(size=(512, 1))


def test_the_split_of_the_variance(capsys):
    # The gradient is w² - V², and V² has variance 2 Ω².
    report = ccsgd.check(lambda t, x: t * x**2, 1.0, W, omega=0.5, rule=rules.MonteCarlo(1))
    assert report.simulation_variance == pytest.approx(0.5, rel=4 * math.sqrt(14 / 512 / 64))
    assert report.observation_variance == pytest.approx(np.var(W**2, ddof=1), rel=0.03)
    assert (report.loss_class, report.exact) == ("polynomial of degree 2", True)
    assert report.recommended_rule == rules.Exact()
    assert capsys.readouterr().out == f"{report}\n"


def test_error_bars_and_arguments_follow_their_rows():
    sd, y = RNG.uniform(size=W.shape), RNG.normal(size=W.shape)
    report = ccsgd.check(lambda t, x, y: t * y * x**2, 1.0, W, (y,), omega=noise.Gaussian(std=sd))
    assert report.observation_variance == pytest.approx(np.var(y * (W**2 - sd**2), ddof=1), 1e-4)
    assert report.simulation_variance < 1e-9


def test_a_pole_shows_in_the_tail_index():
    options = {"omega": 1.0, "rule": rules.MonteCarlo(1)}
    pole = ccsgd.check(lambda t, x: jnp.tanh(2 * t * x), 1.0, W, **options)
    entire = ccsgd.check(lambda t, x: jnp.exp(0.3 * t * x), 1.0, W, **options)
    assert pole.tail_index < 2 < entire.tail_index
    assert (pole.loss_class, pole.exact) == ("singular", False)
    assert "`tanh`" in str(pole)


def test_a_refusal_is_reported():
    report = ccsgd.check(lambda t, x: jax.nn.relu(t * x), 1.0, W, omega=0.1)
    assert report.loss_class == "not analytic"
    assert "silu" in str(report)


def test_rows_that_interact_are_measured_in_groups():
    report = ccsgd.check(lambda t, x: t * jnp.var(x), 1.0, W, omega=0.5)
    assert report.simulation_variance == pytest.approx(0.5, rel=4 * math.sqrt(2.2 / 8 / 64))


def test_a_response_in_a_closure_is_not_misread():
    y = 3 * W
    report = ccsgd.check(lambda t, x: (t * x - y) ** 2, 1.0, W, omega=0.5)
    assert math.isnan(report.observation_variance)
    assert "unknown" in str(report)
