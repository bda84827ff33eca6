"""Moves rows between the host and the devices of a mesh, in one process or several."""

import contextlib
from typing import Any

import chex
import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ccsgd_jax._numerics import is_key


def mesh_of_rows(mesh: Mesh | None) -> Mesh | None:
    """The same devices on one axis, "rows". The compiler places everything but the rows."""
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    return mesh and Mesh(mesh.devices.ravel(), ("rows",), axis_types=(AxisType.Auto,))


def on_mesh(mesh: Mesh | None) -> Any:
    return jax.set_mesh(mesh) if mesh else contextlib.nullcontext()


def place(tree: chex.ArrayTree, mesh: Mesh | None, axis: int | None = None) -> Any:
    """Puts arrays on the devices: whole on each, or split along `axis`."""
    if mesh is None:
        return jax.device_put(tree)
    spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "rows")
    sharding = NamedSharding(mesh, spec)

    def put(x: Any) -> jax.Array:
        if isinstance(x, jax.Array):
            return jax.device_put(x, sharding)
        # device_put would compare the whole array between processes.
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(put, tree)


def replicate(tree: chex.ArrayTree, mesh: Mesh | None) -> Any:
    """Inside a compiled program, make results readable from every process."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def on_host(leaf: Any) -> Any:
    """A JAX array as a NumPy one, unless it holds keys or spans several processes."""
    readable = isinstance(leaf, jax.Array) and (
        leaf.is_fully_addressable or leaf.is_fully_replicated
    )
    return np.asarray(leaf) if readable and not is_key(leaf) else leaf


def gather(leaf: jax.Array, rows: np.ndarray) -> Any:
    """Rows of an array that `on_host` leaves as it is."""
    if not isinstance(leaf.sharding, NamedSharding):
        return leaf[rows]
    whole = NamedSharding(leaf.sharding.mesh, PartitionSpec())
    with jax.set_mesh(whole.mesh):  # type: ignore[arg-type]
        taken = leaf.at[rows].get(out_sharding=whole if whole.mesh.explicit_axes else None)
        return on_host(jax.device_put(taken, whole))
