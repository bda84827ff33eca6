"""Sharding changes where `train` runs, not what it finds. As a script, this file is one worker."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import processes
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import ccsgd_jax as ccsgd

Z, U = np.random.default_rng(0).normal(size=(2, 4000, 2))
SD = np.linspace(0.3, 0.6, 4000)[:, None]
TRUTH, SGD = np.array([1.0, -2.0]), optax.sgd(0.05)


def loss_fn(theta, x, y):
    return (x @ theta - y) ** 2


def solve(mesh=None, sharded=False, **options):
    w, y = Z + SD * U, Z @ TRUTH
    if sharded:
        by_row = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        w, y = (jax.make_array_from_callback(x.shape, by_row, x.__getitem__) for x in (w, y))
    options |= {"optimizer": SGD, "epochs": 2, "progress": False, "mesh": mesh}
    result = ccsgd.train(
        loss_fn, jnp.zeros(2), w, (y,), omega=ccsgd.noise.Gaussian(std=SD), **options
    )
    return [*np.asarray(result.params).tolist(), result.risk.value]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_four_devices(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    with jax.set_mesh(mesh):
        found = solve(mesh, sharded=True)
    np.testing.assert_allclose(found, solve(), atol=1e-5)
    np.testing.assert_allclose(found[:2], TRUTH, atol=0.08)


@pytest.mark.whole_program
def test_random_draws_and_control_do_not_depend_on_the_mesh():
    def bent(a, x, y):
        return (jnp.tanh(x @ a) - y) ** 2

    def run(mesh):
        options = {"optimizer": SGD, "epochs": 2, "progress": False, "mesh": mesh}
        options["rule"] = ccsgd.rules.MonteCarlo(1)
        return ccsgd.train(
            bent, jnp.zeros(2), Z + U / 2, (np.tanh(Z[:, 0]),), omega=0.25, **options
        )

    split, whole = run(jax.make_mesh((4,), ("rows",))), run(None)
    assert {"imputation", "growth control"} <= {record.candidate for record in split.history}
    assert len(split.params.sharding.device_set) == 4
    np.testing.assert_allclose(split.params, whole.params, atol=1e-3)


def test_a_batch_must_divide_among_the_devices():
    with pytest.raises(ValueError, match="multiple of the mesh"):
        solve(jax.make_mesh((4,), ("rows",)), batch_size=30)


@pytest.mark.whole_program
def test_two_processes():
    for output in processes.run_two(__file__):
        np.testing.assert_allclose(output, [solve()] * 2, atol=1e-5)


if __name__ == "__main__":
    processes.join()
    mesh = jax.make_mesh((4,), ("rows",))
    print(json.dumps([solve(mesh), solve(mesh, sharded=True)]))
