"""What `_compat` takes for granted of other libraries. A new version may change any of it."""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import ccsgd_jax as ccsgd
from ccsgd_jax import _compat


def equations(function, *arguments):
    return _compat.open_jaxpr(jax.make_jaxpr(function)(*arguments))[0].eqns


def test_equations_can_be_read_and_applied_again():
    (scan,) = equations(
        lambda a, xs: lax.scan(lambda c, x: (c + a * x, None), a, xs), 2.0, jnp.ones(3)
    )
    assert _compat.scan_counts(scan) == (1, 1)
    assert _compat.bind(scan, [2.0, 1.0, jnp.ones(3)]) == [7]
    assert "test_equations" in str([frame.function_name for frame in _compat.frames_of(scan)])


def test_constants_are_found_at_any_depth():
    table = np.arange(2000, dtype=np.float32)
    traced = jax.make_jaxpr(
        lambda x: lax.cond(x > 0, jax.jit(lambda: x * table), lambda: table * 0)
    )(1.0)
    assert any(np.array_equal(constant, table) for constant in _compat.all_constants(traced))


def test_an_implicit_broadcast_is_told_from_a_written_one():
    column, row = jnp.ones((3, 1)), jnp.ones(3)
    assert _compat.promotes_rank(*equations(lambda a, b: a - b, column, row))
    assert not _compat.promotes_rank(*equations(lambda a, b: a - b[None], column, row))


def test_rules_of_jax_are_told_from_the_users_and_those_can_be_removed():
    doubled = jax.custom_jvp(lambda x: x)
    doubled.defjvps(lambda tangent, *_: 2 * tangent)
    assert _compat.own_derivative(*equations(doubled, 1.0)) is None
    inner = _compat.all_jaxprs(jax.make_jaxpr(jax.nn.softplus)(1.0))
    rules = [_compat.own_derivative(eqn) for jaxpr in inner for eqn in jaxpr.eqns]
    assert ("jax/_src/lax/other.py", "_logaddexp_jvp") in rules
    traced = jax.make_jaxpr(jax.jit(lambda x: doubled(x) + lax.stop_gradient(4 * x)))(1.0)
    assert (
        jax.grad(lambda x: jax.extend.core.jaxpr_as_fun(_compat.by_value(traced))(x)[0])(1.0) == 5
    )


def test_compiled_code_copies_its_constants():
    table = np.ones(1000, np.float32)
    total = jax.jit(lambda x: (x * table).sum())
    with _compat.embedding_constants():
        assert total(1.0) == 1000
        table *= 2
        assert total(1.0) == 1000


def test_the_options_for_small_programs_are_accepted():
    assert _compat.small_program_options()


def test_a_program_knows_whether_it_has_one_device():
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    ask = jax.jit(lambda x: (x + 1, _compat.on_one_device()))
    assert ask(jnp.ones(4))[1]
    assert not ask(jax.device_put(jnp.ones(4), NamedSharding(mesh, PartitionSpec("rows"))))[1]


def test_a_place_in_a_chain_is_seen():
    probe = optax.GradientTransformation(lambda _: (), lambda *_: (_compat.is_later_in_chain(), ()))
    assert optax.chain(optax.identity(), probe).update(None, ((), ()))[0] is True
    assert optax.chain(probe, optax.identity()).update(None, ((), ()))[0] is False


ELSEWHERE = """
import equinox as eqx, flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax
import ccsgd_jax as ccsgd

assert all("vendor" in library.__file__ for library in (eqx, nn, jax, optax))
z, u = np.random.default_rng(0).normal(size=(2, 20_000, 2))
model = nn.Sequential([nn.BatchNorm(False, momentum=0.0), nn.LayerNorm(), nn.gelu, nn.softmax])
variables = model.init(jax.random.key(0), z)

def loss_fn(params, x):
    out, state = model.apply({**variables, "params": params}, x, mutable="batch_stats")
    return jax.vmap(eqx.nn.LayerNorm(2))(out) ** 2, state["batch_stats"]["layers_0"]["var"]

loss = ccsgd.corrected_loss(loss_fn, 1.0, growth=ccsgd.GrowthControl(), has_aux=True)
np.testing.assert_allclose(jax.jit(loss)(variables["params"], z + u, key=0)[1], 1, atol=0.1)
try:
    ccsgd.corrected_loss(lambda p, x: optax.huber_loss(p * x), 1.0)(1.0, z, key=0)
except ccsgd.NotAnalyticError as error:
    print(error)
"""


@pytest.mark.whole_program
def test_libraries_are_recognised_outside_site_packages(tmp_path):
    (vendor := tmp_path / "vendor").mkdir()
    for name in ("jax", "flax", "equinox", "optax"):
        (folder,) = importlib.util.find_spec(name).submodule_search_locations
        (vendor / name).symlink_to(folder, target_is_directory=True)
    (script := tmp_path / "model.py").write_text(ELSEWHERE)
    path = os.pathsep.join([str(vendor), str(Path(__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": path, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    assert "(in `huber_loss`)" in output
    assert "model.py" in output


def test_a_folder_of_the_users_may_be_named_like_a_library(tmp_path):
    (folder := tmp_path / "jax").mkdir()
    (folder / "__init__.py").touch()
    (model := folder / "model.py").write_text("loss_fn = lambda theta, x: abs(theta * x)\n")
    loss_fn = runpy.run_path(str(model))["loss_fn"]
    with pytest.raises(ccsgd.NotAnalyticError, match=r"model\.py:1"):
        ccsgd.corrected_loss(loss_fn, 0.1)(1.0, jnp.ones(3), key=0)
