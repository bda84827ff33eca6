import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import optimize

import ccsgd_jax as ccsgd
from ccsgd_jax import noise


def line(x, intercept, slope):
    return intercept + slope * x


def sine(x, level, amplitude, frequency):
    return level + amplitude * jnp.sin(frequency * x)


def plane(x, a, b, c):
    first, second = x
    return a + b * first + c * first * second


def test_a_sine_with_scatter_and_errors_by_row(rng, recovers):
    z = rng.normal(size=10_000)
    x_err, y_err = rng.choice([0, 0.3, 0.7], z.size), rng.uniform(0.05, 0.5, z.size)
    x, y = rng.normal(z, x_err), rng.normal(0.5 + 2 * np.sin(1.2 * z), np.hypot(y_err, 0.4))
    result = ccsgd.curve_fit(sine, x, y, [0, 1, 1], x_err=x_err, y_err=y_err)
    recovers(result, [0.5, 2, 1.2])
    assert result.scatter == pytest.approx(0.4, abs=0.03)
    assert result.names == ["level", "amplitude", "frequency"]
    loss = lambda p, x, y: (sine(x, *p) - y) ** 2
    unweighted = ccsgd.fit(loss, [0, 1, 1], x, y, omega=x_err**2)
    assert np.all(result.std_errors < 0.85 * unweighted.std_errors)


def test_without_x_error_it_is_scipy(rng):
    x, y_err = np.linspace(0, 4, 60), rng.uniform(0.02, 0.2, 60)
    y = rng.normal(2.5 * np.exp(-1.3 * x) + 0.5, y_err)
    expected, _ = optimize.curve_fit(lambda x, a, b, c: a * np.exp(-b * x) + c, x, y, sigma=y_err)
    f = lambda x, a, b, c: a * jnp.exp(-b * x) + c
    params, covariance = ccsgd.curve_fit(f, x, y, x_err=0, y_err=y_err, scatter=0)
    assert_allclose(params, expected, rtol=1e-5)
    assert covariance.shape == (3, 3)


@pytest.mark.parametrize("scatter", [0.0, 0.5])
def test_intervals_cover_with_few_uneven_points(rng, scatter):
    z, x_err, y_err = np.linspace(0, 8, 15), np.geomspace(0.03, 0.8, 15), np.geomspace(1, 0.05, 15)
    covered = 0
    for _ in range(120):
        x, y = rng.normal(z, x_err), rng.normal(5 - 0.5 * z, np.hypot(y_err, scatter))
        lower, upper = ccsgd.curve_fit(line, x, y, x_err=x_err, y_err=y_err).conf_int()[1]
        covered += lower < -0.5 < upper
    assert covered / 120 > 0.95 - 3 * np.sqrt(0.95 * 0.05 / 120)


def test_every_form_of_x_err_for_several_inputs(rng, recovers):
    z = rng.normal(size=(2, 3000))
    x, y = z + rng.normal(size=z.shape) * [[0.5], [0.3]], rng.normal(plane(z, 1, 2, 1), 0.2)
    base = ccsgd.curve_fit(plane, x, y, x_err=(0.5, 0.3))
    recovers(base, [1, 2, 1])
    for x_err in [
        np.array([0.5, 0.3]),
        np.ones_like(x) * [[0.5], [0.3]],
        (np.full(3000, 0.5), 0.3),
        noise.Gaussian(cov=np.diag([0.25, 0.09])),
        (noise.Gaussian(std=0.5), np.full(3000, 0.3)),
    ]:
        assert_allclose(ccsgd.curve_fit(plane, tuple(x), y, x_err=x_err).params, base.params)
    assert base.predict(([1], [2])) == pytest.approx(base.params @ [1, 1, 2])
    with pytest.raises(ValueError, match="one input"):
        base.plot()


def test_other_laws(rng, recovers):
    z = rng.normal(size=5000)
    y = rng.normal(sine(z, 0.5, 2, 1.0), 0.2)
    x = z + rng.uniform(-0.7, 0.7, z.size)
    recovers(ccsgd.curve_fit(sine, x, y, x_err=noise.Uniform(0.7)), [0.5, 2, 1])
    readings = rng.normal(z[:, None], 0.6, (z.size, 2))
    recovers(ccsgd.curve_fit(sine, readings, y, x_err=noise.Replicates(axis=1)), [0.5, 2, 1])


def test_bounds(rng):
    z = rng.normal(size=500)
    x, y = rng.normal(z + 1, 0.5), rng.normal(2 * z, 0.2)
    free = ccsgd.curve_fit(line, x, y, [0, 1], x_err=0.5)
    assert free.naive[1] < 1.8 < free.params[1]
    # The path meets the upper bound on its way, and leaves the lower one.
    capped = ccsgd.curve_fit(line, x, y, [0, 1], x_err=0.5, bounds=(-np.inf, [9, 1.8]))
    assert_allclose(capped.params, [np.mean(y - 1.8 * x), 1.8])
    assert np.isnan(capped.std_errors[1]) and "at bound" in capped.summary()
    assert np.isnan(capped.covariance).tolist() == [[False, True], [True, True]]
    assert np.isfinite(capped.predict([1.0], level=0.9)).all()
    assert capped.std_errors[0] == pytest.approx(np.std(y - 1.8 * x) / np.sqrt(500), rel=0.01)
    released = ccsgd.curve_fit(line, x, y, [0, 3], x_err=0.5, bounds=([-9, 1.8], 9))
    assert_allclose([*released.params, released.naive[1]], [*free.params, 1.8])
    corner = ccsgd.curve_fit(line, x, y, [0, 0.1], x_err=0.5, bounds=(0, [1, 0.2]))
    assert_allclose(corner.params, [0, 0.2])


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units(rng, unit):
    z = rng.normal(size=2000)
    x, y = rng.normal(z, 0.4), rng.normal(sine(z, 0.5, 2, 1.2), 0.3)
    base = ccsgd.curve_fit(sine, x, y, [0, 1, 1], x_err=0.4)
    units = np.array([1 / unit] * 3)
    result = ccsgd.curve_fit(sine, x * unit, y / unit, units * [0, 1, 1], x_err=0.4 * unit)
    assert_allclose(result.params / units, base.params, rtol=1e-6)
    assert_allclose(result.std_errors / units, base.std_errors, rtol=1e-4)


def test_a_cubic_in_the_year(rng):
    z = rng.uniform(-15, 15, 500)
    x, y = rng.normal(z, 1), rng.normal(z**3 / 1000, 0.1)
    cubic = lambda x, *p: jnp.polyval(jnp.array(p), x)
    base = ccsgd.curve_fit(cubic, x, y, [0] * 4, x_err=1)
    years = ccsgd.curve_fit(cubic, x + 2000, y, [0] * 4, x_err=1)
    assert_allclose(years.predict([2010], level=0.95), base.predict([10], level=0.95), rtol=1e-5)


def test_points_exactly_on_the_curve():
    result = ccsgd.curve_fit(line, [1, 2, 3, 4], [3, 5, 7, 9], [0, 0], x_err=0)
    assert_allclose([*result.params, *result.std_errors], [1, 2, 0, 0], atol=1e-9)


def test_a_pole_is_harmless_only_far_from_the_data(rng, recovers):
    f = lambda x, top, half: top * x / (half + x)
    z = rng.uniform(2.5, 8, 40_000)
    result = ccsgd.curve_fit(f, rng.normal(z, 0.4), rng.normal(f(z, 2, 1), 0.01), x_err=0.4)
    recovers(result, [2, 1])
    z = rng.uniform(0.2, 8, 300)
    with pytest.raises(ccsgd.FitError, match="does not converge"):
        ccsgd.curve_fit(f, np.abs(rng.normal(z, 0.6)), rng.normal(f(z, 2, 0.3), 0.05), x_err=0.6)


def test_a_logistic_curve_whose_poles_are_four_sds_away(rng, recovers):
    f = lambda x, top, rate: top / (1 + jnp.exp(-rate * x))
    z = rng.uniform(-3, 3, 20_000)
    x, y = rng.normal(z, 0.5), rng.normal(3 / (1 + np.exp(-1.5 * z)), 0.1)
    recovers(ccsgd.curve_fit(f, x, y, x_err=0.5), [3, 1.5])


def test_a_power_law_through_an_exact_zero(rng):
    z = np.linspace(0, 10, 30)
    x, y, x_err = rng.normal(z, 0.05 * z), rng.normal(2 * z**0.6, 0.1), 0.05 * z
    options = {"f": lambda x, a, b: a * x**b, "y_err": 0.1, "scatter": 0}
    result = ccsgd.curve_fit(x=x, y=y, x_err=x_err, **options)
    # The curve passes through the origin whatever its parameters, so that point says nothing.
    without = ccsgd.curve_fit(x=x[1:], y=y[1:], x_err=x_err[1:], **options)
    assert_allclose([result.params, result.std_errors], [without.params, without.std_errors], 1e-4)


def test_an_input_without_error_may_choose_a_group(rng):
    z, group = rng.normal(size=300), rng.integers(2, size=300)
    x, y = rng.normal(z, 0.4), rng.normal(z + group, 0.2)
    f = lambda x, a, b, slope: jnp.where(x[1] == 0, a, b) + slope * x[0]
    table = ccsgd.glm("y ~ 0 + C(g) + x", {"y": y, "g": group, "x": x}, omega={"x": 0.16})
    assert_allclose(ccsgd.curve_fit(f, (x, group), y, x_err=(0.4, 0)).params, table.params)


def test_plots(rng):
    z = rng.normal(size=50)
    result = ccsgd.curve_fit(line, rng.normal(z, 0.3), rng.normal(z, 0.1), x_err=0.3, y_err=0.1)
    ax = result.plot()
    grid, curve = next(l for l in ax.lines if l.get_label() == "corrected").get_data()  # noqa: E741
    assert_allclose(curve, line(grid, *result.params))
    figure = result.plot_path(["slope"])
    shares, slopes = figure.axes[0].lines[0].get_data()
    assert_allclose([shares[-1], *slopes[[0, -1]]], [1, result.naive[1], result.params[1]])
    pyplot.close("all")


def test_bad_input():
    x = np.arange(10.0)
    with pytest.raises(TypeError, match=r"jax\.numpy"):
        ccsgd.curve_fit(lambda x, a: np.exp(a * x), x, x, [0], x_err=0.1)
    for message, changes in {
        "x_err must be a number that is 0 or more": {"x_err": -1},
        "y_err must be one SD": {"y_err": [1, 2]},
        "y has 9 points": {"y": x[1:]},
        "drop the points": {"y": np.where(x > 3, x, np.nan)},
        "with 3 values": {"p0": [1, 2, 3]},
        "outside the bounds": {"bounds": (2, 3)},
        "below its upper": {"bounds": (1, 1)},
        "take all its data from x": {"f": lambda w, a, b: a * x + b * w},
        "depends on the other points": {"f": lambda x, a, b: a + b * x / (1 + x.mean())},
        "no unique minimum.* a, b": {"f": lambda x, a, b: a * b * x},
    }.items():
        with pytest.raises(ValueError, match=message):
            ccsgd.curve_fit(**{"f": line, "x": x, "y": x**2, "p0": [1, 1], "x_err": 0.1} | changes)


def test_a_custom_backward_pass_gives_the_same_band(rng):
    exp = jax.custom_vjp(lambda x: jnp.exp(x))
    exp.defvjp(lambda x: (jnp.exp(x), jnp.exp(x)), lambda value, g: (value * g,))
    x = np.linspace(0, 2, 30)
    y = np.exp(0.5 * x) + rng.normal(0, 0.05, 30)
    plain, custom = (
        ccsgd.curve_fit(lambda x, a, k, *, f=f: a * f(k * x), x, y, [1, 1], x_err=0.05)
        for f in (jnp.exp, exp)
    )
    assert_allclose(custom.predict(x, level=0.95), plain.predict(x, level=0.95), rtol=1e-5)


@pytest.mark.parametrize("start", [[1, 10], [1, 15], [0.02, 20]])
def test_a_start_many_orders_of_magnitude_away(rng, start):
    z = np.linspace(5, 200, 60)
    x, y = rng.normal(z, 0.2), rng.normal(0.02 * z**2, 2)
    power = lambda x, a, k: a * x**k
    far, near = (
        ccsgd.curve_fit(power, x, y, p0, x_err=0.2, bounds=(0, np.inf)) for p0 in (start, [0.02, 2])
    )
    assert_allclose(far.params, near.params, rtol=1e-4)
