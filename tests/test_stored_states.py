"""Optimiser states that were saved by version 0.1.0 still open and resume.

`write_fixtures` made the files in fixtures/format_1. It ran with Python 3.11, JAX 0.10.2 and the
package as it was at commit 43e6c8e:

    PYTHONPATH=<a checkout of 43e6c8e> python tests/test_stored_states.py

Each case has the parameters and the state after the first batches, as a pickle of NumPy leaves and
as Flax's msgpack. An .npz file has what that version gave after the remaining batches. The files
stand for users' checkpoints, so never write them again: a new format gets a new folder.
"""

import functools
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import ccsgd_jax as ccsgd

FOLDER = Path(__file__).parent / "fixtures" / "format_1"
START = {"bias": np.zeros((), np.float32), "slopes": np.zeros(2, np.float32)}
SAVED_AT, STEPS, OMEGA = 600, 800, 0.1


def squares(params, w, y):
    return (params["bias"] + w @ params["slopes"] - y) ** 2 / 2


def poisson(params, w, y):
    return ccsgd.losses.poisson(params["bias"] + w @ params["slopes"], y)


def optimizer_of(case, key):
    loss_fn = squares if case == "random_scaling" else poisson
    options = {"loss_fn": loss_fn, "key": key, "rule": ccsgd.rules.MonteCarlo(1)}
    correction = ccsgd.complex_correction(OMEGA, **options)
    schedule = ccsgd.schedules.inverse_time(2.0, 50, 0.75)
    if case == "polyak_average":
        return optax.chain(correction, optax.adam(0.02), ccsgd.polyak_average())
    if case == "step_weighted_average":
        return optax.chain(correction, optax.sgd(schedule), ccsgd.step_weighted_average(schedule))
    if case == "plug_in":
        return ccsgd.streaming.plug_in(OMEGA, 4.0, 50, burn_in=50, **options)
    return ccsgd.streaming.random_scaling(OMEGA, 10.0, 500, burn_in=50, **options)


CASES = ["polyak_average", "step_weighted_average", "plug_in", "random_scaling"]
CASES += ["random_scaling_poisson"]


def advance(optimizer, carry, steps):
    def step(carry, batch):
        params, state = carry
        updates, state = optimizer.update(None, state, params, inputs=batch[0], args=batch[1:])
        return (optax.apply_updates(params, updates), state), None

    rng = np.random.RandomState(0)  # NumPy never changes this generator's streams.
    z = rng.uniform(-1.5, 1.5, (STEPS, 8, 2))
    batches = rng.normal(z, OMEGA**0.5), rng.poisson(np.exp(0.3 + z @ [0.4, -0.3]))
    return jax.lax.scan(step, carry, tuple(np.float32(x[steps]) for x in batches))[0]


def readings(case, params, state):
    """What a user can read from a run, by name."""
    found = {"params": params, "average": ccsgd.averaged_params(state)}
    found["diagnostics"] = ccsgd.diagnostics(state)[:6]  # the fields of that version
    if case.startswith(("plug_in", "random_scaling")):
        for of in ("average", "last") if case == "plug_in" else ("average",):
            result = ccsgd.streaming.intervals(state, of=of)
            found[f"widths, {of}"] = jax.tree.map(np.subtract, result.upper, result.lower)
    return {name: np.hstack(jax.tree.leaves(tree), dtype=float) for name, tree in found.items()}


def write_fixtures():
    FOLDER.mkdir(parents=True, exist_ok=True)
    for case in CASES:
        optimizer = optimizer_of(case, key=7)
        saved = jax.device_get(advance(optimizer, (START, optimizer.init(START)), slice(SAVED_AT)))
        (FOLDER / f"{case}.pickle").write_bytes(pickle.dumps(saved))
        (FOLDER / f"{case}.msgpack").write_bytes(serialization.to_bytes(saved))
        later = advance(optimizer, saved, slice(SAVED_AT, None))
        np.savez(FOLDER / f"{case}.npz", **readings(case, *later))


@pytest.mark.parametrize("case", CASES)
def test_a_stored_state_is_whole_and_resumes(case):
    # Another seed, so that the draws can match only if the stored key is used.
    optimizer = optimizer_of(case, key=0)
    fresh = START, optimizer.init(START)
    pickled = pickle.loads((FOLDER / f"{case}.pickle").read_bytes())
    packed = serialization.from_bytes(fresh, (FOLDER / f"{case}.msgpack").read_bytes())

    layout = functools.partial(jax.tree.map, lambda x: (jnp.shape(x), x.dtype))
    assert jax.tree.structure(pickled) == jax.tree.structure(packed) == jax.tree.structure(fresh)
    assert layout(pickled) == layout(packed) == layout(fresh)
    # The two are equal, so one run stands for both.
    jax.tree.map(np.testing.assert_array_equal, pickled, packed)
    assert ccsgd.diagnostics(pickled[1]).steps == SAVED_AT
    assert ccsgd.diagnostics(pickled[1]).applied == 1

    found = readings(case, *advance(optimizer, pickled, slice(SAVED_AT, None)))
    with np.load(FOLDER / f"{case}.npz") as expected:
        assert set(found) == set(expected)
        for name in expected:
            if case.startswith("random_scaling") and name.startswith("widths"):
                # That version left out the bias of long steps and the shortfall of a short run.
                assert (found[name] > expected[name]).all()
                assert (found[name] < 1.5 * expected[name]).all()
            else:
                np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, err_msg=name)


def test_a_stored_state_resumes_under_growth_control():
    correction = ccsgd.complex_correction(9 * OMEGA, loss_fn=squares, growth=ccsgd.GrowthControl())
    optimizer = optax.chain(correction, optax.adam(0.02), ccsgd.polyak_average())
    stored = (FOLDER / "polyak_average.msgpack").read_bytes()
    opened = serialization.from_bytes((START, optimizer.init(START)), stored)
    found = ccsgd.diagnostics(advance(optimizer, opened, slice(SAVED_AT, None))[1])
    assert (found.steps, found.exact, found.heavy_tailed) == (STEPS, False, 0)
    assert 0 < found.applied < 0.99


if __name__ == "__main__":
    write_fixtures()
