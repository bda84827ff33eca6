import contextlib
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st

import ccsgd_jax as ccsgd
from ccsgd_jax import streaming
from ccsgd_jax.streaming._limit_laws import linear_response, random_scaling_quantile
from ccsgd_jax.streaming._optimizers import Settings

CURVATURES = np.array([0.4, 1.0, 2.5])
TRUTH, OMEGA = {"bias": 0.5, "slope": 1.0}, 0.3
START = {"bias": np.float32(0), "slope": np.float32(0)}


def loss_fn(params, w, y):
    return (params["bias"] + params["slope"] * w - y) ** 2 / 2


def run(make, key, steps=3000, omega=OMEGA, loss_fn=loss_fn):
    rows_key, key = jax.random.split(key)
    z, u, e = jax.random.normal(rows_key, (3, steps, 1))
    optimizer = make(omega, loss_fn=loss_fn, key=key, rule=ccsgd.rules.MonteCarlo(1))

    def step(carry, batch):
        params, state = carry
        updates, state = optimizer.update(None, state, params, inputs=batch[0], args=batch[1:])
        params = optax.apply_updates(params, updates)
        return (params, state), params

    batches = z + 0.5 + OMEGA**0.5 * u, TRUTH["bias"] + TRUTH["slope"] * (z + 0.5) + 0.5 * e
    (_, state), path = jax.lax.scan(step, (START, optimizer.init(START)), batches)
    return state, path


def many_runs(make, runs, **options):
    keys = jax.random.split(jax.random.key(0), runs)
    states = jax.device_get(jax.jit(jax.vmap(lambda key: run(make, key, **options)[0]))(keys))
    return [jax.tree.map(lambda x, i=i: x[i], states) for i in range(runs)]


def coverage(states, level, of):
    results = [streaming.intervals(state, level, of=of) for state in states]
    return np.mean([[r.lower[k] < TRUTH[k] < r.upper[k] for k in TRUTH] for r in results], axis=0)


@functools.cache
def plug_in_run():
    return run(functools.partial(streaming.plug_in, c=2.0, gamma=50), jax.random.key(0))


@pytest.mark.parametrize(
    ("make", "estimates"),
    [
        (functools.partial(streaming.plug_in, c=2.0, gamma=50), ["last", "average"]),
        (
            functools.partial(streaming.plug_in, c=0.3, gamma=20, alpha=0.7, power=0),
            ["last", "average"],
        ),
        (
            functools.partial(streaming.random_scaling, c=3.0, gamma=1000, alpha=0.55, burn_in=100),
            ["average"],
        ),
    ],
)
def test_coverage(make, estimates):
    # At the level 0.7, 400 runs detect an error of about 15% in the width.
    states = many_runs(make, 400)
    for of in estimates:
        np.testing.assert_allclose(coverage(states, 0.7, of), 0.7, atol=3 * np.sqrt(0.21 / 400))


def test_the_bias_of_long_steps_on_a_lopsided_loss_is_counted():
    # E(y − w) = 1/2, so θ* = 0. The average lies about 2.5 standard deviations below it.
    lopsided = lambda p, w, y: (
        jnp.exp(p["bias"]) - p["bias"] * 2 * (y - w) + (p["slope"] - w) ** 2 / 2
    )
    make = functools.partial(streaming.plug_in, c=10.0, gamma=2000, alpha=0.55)
    results = [streaming.intervals(state) for state in many_runs(make, 100, loss_fn=lopsided)]
    errors = np.array([result.estimate["bias"] for result in results], float)
    assert errors.mean() < -1.5 * errors.std()
    predicted = np.mean([result.covariance[0, 0] for result in results])
    assert predicted == pytest.approx(np.mean(errors**2), abs=3 * np.std(errors**2) / 10)


@pytest.mark.parametrize(("c", "alpha"), [(10.0, 0.55), (25.0, 2 / 3)])
def test_random_scaling_covers_despite_the_bias_of_long_steps(c, alpha):
    lopsided = lambda p, w, y: (
        jnp.exp(p["bias"]) - p["bias"] * 2 * (y - w) + (p["slope"] - w**2) ** 2 / 2
    )
    make = functools.partial(streaming.random_scaling, c=c, gamma=2000, alpha=alpha, burn_in=100)
    results = [streaming.intervals(state) for state in many_runs(make, 100, loss_fn=lopsided)]
    errors, lower, upper = np.array([[end["bias"] for end in r[:3]] for r in results], float).T
    assert errors.mean() < -1.5 * errors.std()
    assert np.mean((lower < 0) & (upper > 0)) >= 0.95 - 2 * np.sqrt(0.95 * 0.05 / 100)
    assert np.median(upper - lower) / 2 < 4 * np.sqrt(np.mean(errors**2))
    slopes = np.array([r.estimate["slope"] for r in results], float)
    assert slopes.mean() == pytest.approx(1.25, abs=4 * slopes.std() / 10)


def test_random_scaling_refuses_steps_that_leave_a_large_bias():
    steep = lambda p, w, y: jnp.exp(p["bias"]) - p["bias"] * 2 * (y - w) + (p["slope"] - w) ** 2
    make = functools.partial(streaming.random_scaling, c=80.0, gamma=2000, burn_in=100)
    with pytest.raises(ValueError, match="steps are too long"):
        streaming.intervals(run(make, jax.random.key(0), loss_fn=steep)[0])


def test_intervals_miss_without_the_correction():
    states = many_runs(functools.partial(streaming.plug_in, c=2.0, gamma=50), 10, omega=0.0)
    assert coverage(states, 0.95, "average").max() == 0


@given(st.floats(0.51, 1), st.integers(0, 3), st.integers(0, 2000), st.booleans())
def test_response_matches_the_step_by_step_recursion(alpha, power, burn_in, averaged):
    t, settings = 5000, Settings(2.0, 30.0, alpha, power, burn_in)
    # The covariances of the error and of its average, carried forwards.
    error = np.zeros((3, 3))
    cross, square, memory, mean_memory = np.zeros((3, 3)), np.zeros((3, 3)), np.ones(3), np.ones(3)
    for s in range(1, t + 1):
        eta = 2 / (s + 30) ** alpha
        kept = 1 - eta * CURVATURES
        share = (power + 1) / (max(s - burn_in, 1) + power) if averaged else 1.0
        error, cross = np.outer(kept, kept) * error + eta**2, kept[:, None] * cross
        square = (
            (1 - share) ** 2 * square + share * (1 - share) * (cross + cross.T) + share**2 * error
        )
        cross = (1 - share) * cross + share * error
        memory = kept * memory
        mean_memory = mean_memory + share * (memory - mean_memory)
    response, remembered = linear_response(CURVATURES, settings, t, averaged)
    np.testing.assert_allclose(response, square, rtol=0.01)
    np.testing.assert_allclose(remembered, mean_memory, rtol=0.01, atol=1e-12)


def test_response_tends_to_the_central_limit_laws():
    t, c = 1e11, 3.0
    sums, products = np.add.outer(CURVATURES, CURVATURES), np.outer(CURVATURES, CURVATURES)
    for alpha, power, averaged, limit in [
        (0.6, 0, False, c / sums / t**0.6),
        (0.6, 0, True, 1 / products / t),
        (0.6, 1, True, 4 / 3 / products / t),
        (1.0, 0, False, c**2 / (c * sums - 1) / t),
        (1.0, 0, True, c * sums / (c * sums - 1) / products / t),
    ]:
        response, _ = linear_response(CURVATURES, Settings(c, 20.0, alpha, power, 0.0), t, averaged)
        np.testing.assert_allclose(response, limit, rtol=0.01)


def test_random_scaling_quantiles_against_simulated_brownian_motion():
    # The integral of a squared Brownian bridge is Σ Z_k² / (kπ)², with mean 1/6.
    rng, weights = np.random.default_rng(0), 1 / (np.pi * np.arange(1, 31)) ** 2
    integral = rng.normal(size=(200_000, 30)) ** 2 @ weights + (1 / 6 - weights.sum())
    ratios = np.abs(rng.normal(size=200_000)) / np.sqrt(integral)
    # The value that the R package SGDinference uses.
    assert random_scaling_quantile(0.95) == pytest.approx(6.747, abs=5e-4)
    for level in (0.5, 0.95, 0.99):
        error = np.sqrt(level * (1 - level) / 200_000)
        assert np.mean(ratios < random_scaling_quantile(level)) == pytest.approx(
            level, abs=3 * error
        )


def test_random_scaling_matches_its_definition():
    make = functools.partial(streaming.random_scaling, c=3.0, gamma=1000, alpha=0.55, burn_in=50)
    state, path = run(make, jax.random.key(0))
    result, iterates = streaming.intervals(state), np.asarray(path["slope"][50:], float)
    scale = np.sum(np.cumsum(iterates - iterates.mean()) ** 2) / len(iterates) ** 3
    assert float(result.estimate["slope"]) == pytest.approx(iterates.mean(), rel=1e-6)
    half_width = float(result.upper["slope"] - result.estimate["slope"])
    spread, jitter = state.spread["slope"], state.jitter["slope"]
    scale += 5 / 3 * spread / (len(iterates) * jitter / (2 * spread)) ** 2
    assert half_width == pytest.approx(random_scaling_quantile(0.95) * np.sqrt(scale), rel=1e-4)
    with pytest.raises(ValueError, match="no interval for the last"):
        streaming.intervals(state, of="last")


def test_random_scaling_covers_in_runs_that_only_just_mix():
    # The clean input's square has the mean 1.25, and the noisy one's 1.55.
    separate = lambda p, w, y: (p["bias"] - y) ** 2 / 2 + (p["slope"] - w**2) ** 2 / 2
    make = functools.partial(streaming.random_scaling, c=0.75, gamma=10, alpha=0.55)
    covered = []
    for state in many_runs(make, 600, loss_fn=separate):
        with contextlib.suppress(ValueError):
            result = streaming.intervals(state)
            covered.append(result.lower["bias"] < 1 < result.upper["bias"])
            covered.append(result.lower["slope"] < 1.25 < result.upper["slope"])
    assert len(covered) > 600
    assert np.mean(covered) == pytest.approx(0.95, abs=3 * np.sqrt(0.95 * 0.05 / len(covered)))


@pytest.mark.parametrize("make", [streaming.plug_in, streaming.random_scaling])
def test_a_link_that_leaves_the_gradient_alone_may_come_first(make):
    alone = make(0.25, 2.0, 10, loss_fn=slope_loss)
    first, second = (
        ccsgd.averaged_params(least_squares_pass(optimizer, jnp.float32(0), jax.grad(slope_loss)))
        for optimizer in (alone, optax.chain(optax.zero_nans(), alone))
    )
    assert first == pytest.approx(second)


def test_random_scaling_refuses_a_run_that_has_not_mixed():
    state, _ = run(functools.partial(streaming.random_scaling, c=0.1, gamma=200), jax.random.key(0))
    with pytest.raises(ValueError, match="move too slowly"):
        streaming.intervals(state)


def test_estimates_are_the_iterate_and_the_average_and_survive_a_checkpoint():
    state, path = plug_in_run()
    state = serialization.from_bytes(optax.tree.zeros_like(state), serialization.to_bytes(state))
    assert streaming.intervals(state, of="last").estimate["slope"] == path["slope"][-1]
    expected = np.average(path["slope"], weights=np.arange(1.0, 3001))
    assert float(streaming.intervals(state).estimate["slope"]) == pytest.approx(expected, rel=1e-6)
    assert float(ccsgd.averaged_params(state)["slope"]) == pytest.approx(expected, rel=1e-6)


def least_squares_pass(optimizer, params, gradient=lambda *arguments: None):
    """The state after fitting y = 2z. Leaves that are not arrays stay out of the scan."""
    z, u, e = jax.random.normal(jax.random.key(0), (3, 4000, 4))
    arrays, static = eqx.partition(params, eqx.is_array)

    def step(carry, batch):
        (w, y), params = batch, eqx.combine(carry[0], static)
        updates, state = optimizer.update(
            gradient(params, w, y), carry[1], params, inputs=w, args=(y,)
        )
        return (eqx.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (arrays, optimizer.init(params)), (z + 0.5 * u, 2 * z + e))[0][1]


def slope_loss(slope, w, y):
    return jnp.mean((slope * w - y) ** 2 / 2)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(streaming.plug_in, 0.25, 2.0, 10),
        functools.partial(streaming.random_scaling, 0.25, 4.0, 100, burn_in=300),
    ],
)
def test_intervals_do_not_depend_on_how_the_model_is_written(make):
    def ends(state):
        return np.array(jax.tree.leaves(streaming.intervals(state)[:3]), float)

    zero = jnp.float32(0)
    expected = ends(least_squares_pass(make(loss_fn=slope_loss), zero))
    assert expected[1] < 2 < expected[2]

    given = least_squares_pass(make(loss_fn=slope_loss), zero, jax.grad(slope_loss))
    np.testing.assert_allclose(ends(given), expected, rtol=1e-5)

    model = {"slope": zero, "n": jnp.array(1), "link": jnp.positive}
    with_static = make(loss_fn=lambda m, w, y: slope_loss(m["link"](m["slope"] * m["n"]), w, y))
    np.testing.assert_allclose(ends(least_squares_pass(with_static, model)), expected, rtol=1e-5)

    # Near 10⁵ the last place of a float32 is 1/128, which is far above the late steps.
    shifted = make(loss_fn=lambda slope, w, y: slope_loss(slope - 1e5, w, y))
    far = ends(least_squares_pass(shifted, zero + 1e5)) - 1e5
    np.testing.assert_allclose(far, expected, atol=3 / 128)
    assert far[1] < 2 < far[2]


@pytest.mark.filterwarnings("ignore:The loss applies")
def test_an_infinite_variance_is_refused():
    # For Uniform(1), frequencies between π/2 and π leave a finite mean and an infinite variance.
    state, _ = run(
        functools.partial(streaming.plug_in, c=2.0, gamma=50),
        jax.random.key(0),
        steps=200,
        omega=ccsgd.noise.Uniform(1.0),
        loss_fn=lambda p, w, y: loss_fn(p, w, y) + 1e-3 * jnp.cos((2 + 0 * p["bias"]) * w),
    )
    with pytest.raises(ValueError, match="infinite variance"):
        streaming.intervals(state)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"c": 0.5, "gamma": 50}, {}, "needs 2μc > 1"),
        ({"c": 0.01, "alpha": 0.8}, {}, "of its initial error"),
        ({"c": 2.0, "burn_in": 2950}, {}, "need 100 updates"),
        ({"c": 1000.0}, {}, "raise gamma"),
        (
            {"c": 2.0},
            {"loss_fn": lambda p, w, y: (p["slope"] * w - y) ** 2 / 9},
            "not positive def",
        ),
    ],
)
def test_runs_outside_the_limit_law_are_refused(settings, options, message):
    state, _ = run(functools.partial(streaming.plug_in, **settings), jax.random.key(0), **options)
    with pytest.raises(ValueError, match=message):
        streaming.intervals(state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda state: streaming.plug_in(1.0, 1.0, alpha=0.5), "above 1/2"),
        (lambda state: streaming.random_scaling(1.0, 1.0, alpha=1), "use streaming.plug_in"),
        (lambda state: streaming.plug_in(1.0, 1.0, burn_in=0.1), "burn_in must be"),
        (lambda state: streaming.plug_in(1.0, 1.0).init(jnp.zeros(2001)), "random_scaling"),
        (lambda state: streaming.plug_in(1.0, 1.0).init(jnp.bfloat16(0)), "holds bfloat16"),
        (lambda state: streaming.random_scaling(1.0, 1.0).init(0), "no floats"),
        (lambda state: streaming.plug_in(1.0, 1.0, growth=ccsgd.GrowthControl()), "biases"),
        (lambda state: streaming.intervals(state, 95), "level must be"),
        (lambda state: streaming.intervals(state, of="best"), "of must be"),
        (lambda state: streaming.intervals(optax.EmptyState()), "need the state of"),
        (lambda state: streaming.intervals((state, optax.EmptyState())), "Use it alone"),
        (jax.jit(streaming.intervals), "outside jit"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(plug_in_run()[0])
