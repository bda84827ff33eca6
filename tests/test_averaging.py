import io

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
from ccsgd_jax._running import start_at

SCHEDULE = ccsgd.schedules.convex(1.0, 2.0)
AVERAGES = {"polyak": ccsgd.polyak_average(), "step": ccsgd.step_weighted_average(SCHEDULE)}
each_average = pytest.mark.parametrize("average", AVERAGES.values(), ids=AVERAGES)


def run(optimizer, params, gradients, state=None):
    """The last state, and the iterates θ_1, ..., θ_t."""

    def step(carry, gradient):
        params, state = carry
        updates, state = optimizer.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    state = optimizer.init(params) if state is None else state
    (_, state), path = jax.lax.scan(step, (params, state), gradients)
    return state, path


GRADIENTS = np.random.default_rng(0).normal(size=(30, 2))
T = np.arange(1.0, 31)


@pytest.mark.parametrize(("power", "weights"), [(0, T**0), (1, T), (2, T * (T + 1))])
def test_polyak_weights(x64, power, weights):
    optimizer = optax.chain(optax.adam(0.1), ccsgd.polyak_average(power))
    state, path = run(optimizer, jnp.ones(2), GRADIENTS)
    expected = np.average(path, axis=0, weights=weights)
    np.testing.assert_allclose(ccsgd.averaged_params(state), expected, rtol=1e-13)
    np.testing.assert_array_equal(path, run(optax.adam(0.1), jnp.ones(2), GRADIENTS)[1])


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [(SCHEDULE, 0.5 / np.sqrt(T)), (0.1, 0.1 * T**0), (lambda n: n / 64.0, (T - 1) / 64)],
)
def test_step_weights_fall_on_the_previous_iterate(x64, schedule, steps):
    optimizer = optax.chain(optax.sgd(schedule), ccsgd.step_weighted_average(schedule))
    state, path = run(optimizer, jnp.ones(2), GRADIENTS)
    expected = np.average(np.vstack([np.ones(2), path[:-1]]), axis=0, weights=steps)
    np.testing.assert_allclose(ccsgd.averaged_params(state), expected, rtol=1e-13)


@pytest.mark.parametrize("done", [10**8, 2**33])
@pytest.mark.parametrize("name", ["plain", "polyak", "step"])
def test_float32_keeps_moving_late_in_a_run(name, done):
    """Each step moves the average by less than half a unit in its last place."""
    more, count = 200_000, min(done, 2**31 - 1)
    if name == "step":
        average, total = AVERAGES[name], float(np.float32(np.sqrt(done)))
        added = np.sum(0.5 / np.sqrt(np.minimum(count + np.arange(more), 2**31 - 1) + 1.0))
        kept = total / (total + added)
    else:
        power = int(name == "polyak")
        average, total, added = ccsgd.polyak_average(power), float(done), more
        kept = (done / (done + more)) ** (power + 1)
    state = average.init(jnp.float32(1))._replace(steps=jnp.int32(count), total=start_at(total))
    state, _ = run(average, jnp.float32(2), jnp.zeros(more), state)
    assert float(ccsgd.averaged_params(state)) == pytest.approx(2 - kept, abs=1.2e-7)
    assert float(state.total.value) == pytest.approx(total + added, rel=1.2e-7)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_averaged_to_its_last_place(dtype):
    moves = jnp.zeros(20_000, dtype).at[10_000].set(1)
    state, _ = run(ccsgd.polyak_average(0), jnp.ones((), dtype), moves)
    assert ccsgd.averaged_params(state).dtype == dtype
    assert ccsgd.averaged_params(state) == 1.5


@given(st.lists(st.floats(-100, 100), min_size=5, max_size=5), st.floats(0, 10))
def test_average_lies_among_the_iterates(moves, power):
    average, params, path = ccsgd.polyak_average(power), jnp.float32(0), []
    state = average.init(params)
    for move in moves:
        _, state = average.update(move, state, params)
        path.append(params := params + move)
    assert min(path) - 1e-4 <= ccsgd.averaged_params(state) <= max(path) + 1e-4


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: optax.chain(optax.clip(10.0), make(1.0)),
        lambda make: optax.named_chain(("clip", optax.clip(10.0)), ("rest", make(1.0))),
        lambda make: optax.inject_hyperparams(make)(power=1.0),
        lambda make: optax.MultiSteps(make(1.0), 1),
        lambda make: optax.apply_if_finite(make(1.0), 3),
    ],
)
def test_average_is_found_inside_wrappers(wrap):
    optimizer = wrap(lambda power: optax.chain(optax.sgd(1.0), ccsgd.polyak_average(power)))
    state, _ = run(optimizer, jnp.float32(0), -jnp.ones(4))
    assert jax.jit(ccsgd.averaged_params)(state) == pytest.approx(3)


@each_average
def test_state_survives_flax_and_equinox(average):
    params = {"w": jnp.ones(2), "frozen": None}
    optimizer = optax.chain(optax.sgd(0.1), average)
    state, _ = run(optimizer, params, {"w": GRADIENTS, "frozen": None})
    blank, file = optimizer.init(params), io.BytesIO()
    eqx.tree_serialise_leaves(file, state)
    file.seek(0)
    for restored in (
        eqx.tree_deserialise_leaves(file, blank),
        serialization.from_bytes(blank, serialization.to_bytes(state)),
    ):
        jax.tree.map(np.testing.assert_array_equal, restored, state)
        assert ccsgd.averaged_params(restored)["w"].shape == (2,)


@each_average
def test_state_keeps_its_types_and_can_be_donated(x64, average):
    params = {"w": jnp.ones(2, jnp.float32), "z": jnp.ones(2, complex), "n": jnp.array(3)}
    state = average.init(params)
    types = jax.tree.map(jax.typeof, state)
    step = jax.jit(
        lambda p, s: average.update(optax.tree.zeros_like(p), s, p), donate_argnums=(0, 1)
    )
    _, state = step(params, state)
    assert jax.tree.map(jax.typeof, state) == types
    assert ccsgd.averaged_params(state)["n"] == 3


@pytest.mark.parametrize("kept", [eqx.is_inexact_array, eqx.is_array, lambda leaf: True])
@pytest.mark.parametrize(
    ("average", "shift"), [(ccsgd.polyak_average(), 5 / 3), (ccsgd.step_weighted_average(1.0), 0.5)]
)
def test_params_may_be_a_whole_equinox_model(average, shift, kept):
    start = model = eqx.nn.MLP(1, 1, 2, 1, jnp.sin, key=jax.random.key(0))
    state = average.init(eqx.filter(model, kept))
    for _ in range(2):
        updates, state = average.update(
            optax.tree.ones_like(eqx.filter(model, eqx.is_array)), state, model
        )
        model = eqx.apply_updates(model, updates)
    result = eqx.combine(ccsgd.averaged_params(state), model)
    np.testing.assert_allclose(result.layers[0].bias, start.layers[0].bias + shift, rtol=1e-6)
    assert result.activation is jnp.sin


@each_average
def test_counters_and_keys_are_kept_whole_under_strict_promotion(average):
    params = {"w": jnp.ones(2, jnp.bfloat16), "n": jnp.uint32(2**31 + 77), "key": jax.random.key(3)}
    updates = {"w": jnp.zeros(2), "n": jnp.uint32(0), "key": None}
    with jax.numpy_dtype_promotion("strict"):
        _, state = jax.jit(average.update)(updates, average.init(params), params)
    assert eqx.tree_equal(ccsgd.averaged_params(state), params)


def test_an_injected_schedule_may_start_at_zero():
    schedule = lambda n: n / 2
    average = optax.inject_hyperparams(ccsgd.step_weighted_average)(schedule)
    state, _ = run(average, jnp.float32(0), jnp.ones(3))
    assert ccsgd.averaged_params(state) == pytest.approx((0.5 * 1 + 1 * 2) / 1.5)


def test_misuse_is_refused():
    polyak, step = AVERAGES.values()
    with pytest.raises(ValueError, match="keeps no average"):
        ccsgd.averaged_params(optax.adam(1.0).init(0.0))
    with pytest.raises(ValueError, match="Put it last"):
        ccsgd.averaged_params(optax.chain(optax.chain(polyak), optax.sgd(1.0)).init(0.0))
    with pytest.raises(ValueError, match="Put it last"):
        ccsgd.averaged_params(optax.named_chain(("b", polyak), ("a", optax.sgd(1.0))).init(0.0))
    with pytest.raises(ValueError, match="holds 2 parts"):
        ccsgd.averaged_params(optax.chain(polyak, step).init(0.0))
    with pytest.raises(ValueError, match="needs the parameters"):
        polyak.update(0.0, polyak.init(0.0))
    with pytest.raises(ValueError, match="power must be"):
        ccsgd.polyak_average(-1)
    with pytest.raises(TypeError, match="power must be"):
        ccsgd.polyak_average(SCHEDULE)
