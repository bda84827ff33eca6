"""A data set in chunks of one size, so that memory is bounded and one program serves any length."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ccsgd_jax._data._dataset import Arrays, Dataset
from ccsgd_jax._data._devices import on_mesh, place, replicate
from ccsgd_jax._numerics import in_float64

_LARGEST_CHUNK = 2048
# How many intermediate numbers one chunk should make, roughly.
_WORKSPACE = 2**24


def chunk_size(numbers_per_row: float) -> int:
    return int(np.clip(2 ** np.floor(np.log2(_WORKSPACE / numbers_per_row)), 4, _LARGEST_CHUNK))


def chunks(
    data: Dataset, size: int, mesh: Mesh | None = None
) -> Iterator[tuple[np.ndarray, Arrays]]:
    """`size` rows for each device, and their numbers. Repeats fill the last, with the number −1.

    Each device keeps to its own block of consecutive rows, so none cross between hosts.
    """
    count, devices = data.size, mesh.size if mesh else 1
    block = math.ceil(count / devices)
    leaves = [_own_blocks(leaf, mesh) for leaf in data.by_row] if mesh else data.by_row
    for start in range(0, block, size):
        within = np.arange(start, start + size)
        if mesh is None and start + size <= count:
            yield within, [leaf[start : start + size] for leaf in leaves]
            continue
        rows = (block * np.arange(devices)[:, None] + within % block).ravel()
        numbers = np.where(np.tile(within < block, devices) & (rows < count), rows, -1)
        rows %= count
        yield numbers, [_sharded(x, rows, mesh) if mesh else x[rows] for x in leaves]


def real_rows(numbers: np.ndarray, values: jax.Array, mesh: Mesh | None) -> tuple[Any, np.ndarray]:
    """The numbers of a chunk's real rows, and their values, which come with the rows last."""
    if not values.is_fully_addressable:
        with jax.enable_x64(True), on_mesh(mesh):
            values = jax.jit(replicate, static_argnums=1)(values, mesh)
    real = slice(None) if numbers.min() >= 0 else numbers >= 0
    return numbers[real], np.asarray(values).T[real]


def _own_blocks(leaf: Any, mesh: Mesh) -> Any:
    """The shape of a row, and a function from row numbers on a local device to their values."""
    if not isinstance(leaf, jax.Array):
        return leaf.shape[1:], leaf.__getitem__
    leaf = place(leaf, mesh, 0)
    blocks = {shard.index[0].start: np.asarray(shard.data) for shard in leaf.addressable_shards}
    length = len(leaf) // mesh.size
    return leaf.shape[1:], lambda rows: in_float64(
        blocks[rows[0] // length * length][rows % length]
    )


def _sharded(leaf: Any, rows: np.ndarray, mesh: Mesh) -> jax.Array:
    (shape, take), sharding = leaf, NamedSharding(mesh, PartitionSpec("rows"))

    def block(index: Any) -> np.ndarray:
        return take(rows[index[0]])

    return jax.make_array_from_callback((len(rows), *shape), sharding, block)
