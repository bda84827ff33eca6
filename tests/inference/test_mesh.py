import json

import jax
import numpy as np
import processes
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import ccsgd_jax as ccsgd


def loss(p, w, y):
    return ccsgd.losses.poisson(p[0] + p[1] * w, y).sum() + p @ p


def solve(n, mesh=None, place=lambda array: array):
    rng = np.random.default_rng(0)
    z, sd = rng.normal(size=n), rng.uniform(0.2, 0.6, n)
    w, y = np.float32(z + sd * rng.normal(size=n)), np.float32(rng.poisson(np.exp(0.5 * z)))
    options = {"omega": ccsgd.noise.Gaussian(std=sd), "cluster": np.arange(n) % 50, "mesh": mesh}
    result = ccsgd.fit(loss, [0, 0], place(w), (place(y),), **options)
    return [*result.params, *result.std_errors]


def by_row(mesh):
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


@pytest.mark.parametrize("n", [53, 9001])
def test_four_devices(n):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    assert_allclose(solve(n, mesh), solve(n), rtol=1e-9)


def test_sharded_inputs_inside_the_users_mesh_context():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        sharded = solve(9000, mesh, by_row(mesh))
    assert_allclose(sharded, solve(9000), rtol=1e-9)


@pytest.mark.whole_program
def test_two_processes():
    for output in processes.run_two(__file__):
        assert_allclose(output, [solve(9000)] * 2, rtol=1e-9)


if __name__ == "__main__":
    processes.join()
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,))
    print(json.dumps([solve(9000, mesh), solve(9000, mesh, by_row(mesh))]))
