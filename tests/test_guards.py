"""A run-time guard names its cause and lets no wrong gradient through, on one device or many."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ccsgd_jax as ccsgd
from ccsgd_jax import noise

pytestmark = pytest.mark.optimised

W = np.float32(np.random.default_rng(0).normal(size=(16, 3)))
GAPS = np.stack([W, W + 1], axis=1)
GAPS[5, :, 1] = np.nan


def gradient(omega, loss_fn, theta, given=None):
    def step(w, **options):
        opt = ccsgd.complex_correction(omega, loss_fn=loss_fn, **options)
        return opt.update(given, opt.init(theta), theta, inputs=w)[0]

    return step


def squares(theta, x):
    return (x @ theta) ** 2


def waves(theta, x):
    return jnp.sin(x @ theta) ** 2


FAULTS = {
    "no finite mean": (gradient(noise.Uniform(0.5), waves, jnp.full(3, 5.0)), W),
    "would be dropped": (gradient(0.1, squares, jnp.ones(3), given=jnp.full(3, 9.0)), W),
    "no reading at all": (gradient(noise.Replicates(), squares, jnp.ones(3)), GAPS),
}


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices("cpu"))


def sharded(step, w):
    return jax.jit(step)(jax.device_put(w, NamedSharding(mesh(), P("rows"))))


def by_shardings(step, w):
    return jax.jit(step, in_shardings=NamedSharding(mesh(), P("rows")))(w)


def shard_map(step, w):
    specs = {"mesh": mesh(), "in_specs": P("rows"), "out_specs": P()}
    return jax.jit(jax.shard_map(lambda w: step(w, axis_name="rows"), **specs))(w)


def pmap(step, w):
    mapped = jax.pmap(lambda w: step(w, axis_name="rows"), "rows", devices=jax.devices("cpu"))
    return mapped(w.reshape(4, 4, *w.shape[1:]))


@pytest.mark.parametrize("cause", FAULTS)
def test_one_device_raises(cause):
    step, w = FAULTS[cause]
    with pytest.raises(ValueError, match=cause):
        step(w)
    with pytest.raises(Exception, match=cause):
        jax.jit(step)(w).block_until_ready()


@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.parametrize("split", [sharded, by_shardings, shard_map, pmap])
def test_several_devices_warn_and_give_nan(cause, split):
    with pytest.warns(RuntimeWarning, match=cause):
        assert np.isnan(split(*FAULTS[cause])).all()


def test_the_cause_is_logged_where_warnings_are_errors(caplog):
    with warnings.catch_warnings(action="error"):
        assert np.isnan(sharded(*FAULTS["no finite mean"])).all()
    assert "no finite mean" in caplog.text


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_faulty_step_can_be_skipped_and_other_runs_go_on():
    correction = ccsgd.complex_correction(noise.Uniform(0.5), loss_fn=waves)
    opt = optax.chain(correction, optax.apply_if_finite(optax.sgd(0.1), 3))

    def runs(w):
        step = lambda theta: opt.update(None, opt.init(theta), theta, inputs=w)
        return jax.vmap(step)(jnp.array([[0.3] * 3, [5.0] * 3]))

    updates, state = sharded(runs, W)
    assert (np.asarray(updates[0]) != 0).all() and (np.asarray(updates[1]) == 0).all()
    assert ccsgd.diagnostics(state).nonfinite.tolist() == [0, 1]


def test_a_mesh_that_is_partly_manual_gives_nan_only_at_a_fault():
    grid = jax.make_mesh(
        (2, 2), ("rows", "units"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")
    )
    step, faulty = FAULTS["no reading at all"]
    specs = {"mesh": grid, "in_specs": P("rows"), "out_specs": P(), "axis_names": {"rows"}}
    mapped = jax.jit(jax.shard_map(lambda w: step(w, axis_name="rows"), **specs))
    assert np.isnan(mapped(faulty)).all() and np.isfinite(mapped(np.nan_to_num(faulty))).all()
