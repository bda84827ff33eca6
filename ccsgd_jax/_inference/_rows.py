"""The data of a fit, served in chunks of one size.

Memory is then bounded, and one compiled program serves any number of rows.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ccsgd_jax._inference._arrays import as_arrays
from ccsgd_jax._problem import is_array

_BY_ROW, _SHARED = "by row", "shared"
_LARGEST_CHUNK = 2048
# How many intermediate numbers one chunk should make, roughly.
_WORKSPACE = 2**24


def chunk_size(numbers_per_row: float) -> int:
    return int(np.clip(2 ** np.floor(np.log2(_WORKSPACE / numbers_per_row)), 4, _LARGEST_CHUNK))


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """The hashable remainder of a pytree. Each slot is _BY_ROW, _SHARED or (a static leaf,)."""

    structure: Any
    slots: tuple[Any, ...]

    @property
    def by_row(self) -> list[bool]:
        return [slot == _BY_ROW for slot in self.slots]

    def merge(self, by_row: list[Any], shared: list[Any]) -> Any:
        sources = {_BY_ROW: iter(by_row), _SHARED: iter(shared)}
        leaves = [next(sources[slot]) if isinstance(slot, str) else slot[0] for slot in self.slots]
        return jax.tree.unflatten(self.structure, leaves)


class Chunk(NamedTuple):
    """Rows of the data. The last chunk is filled up with repeats, which have the number −1."""

    numbers: Any
    by_row: list[Any]
    shared: list[Any]


class Rows:
    """The data (a law or None for each array of inputs, inputs, args).

    `by_row` says for each leaf whether its first axis counts the rows. `pooled` lists the laws
    whose covariance was estimated from these rows.
    """

    def __init__(
        self, tree: Any, by_row: list[bool], count: int, mesh: Mesh | None, pooled: list[int]
    ) -> None:
        self.pooled = pooled
        leaves, structure = jax.tree.flatten(tree)
        slots = tuple(
            _BY_ROW if varies else _SHARED if is_array(leaf) else (leaf,)
            for leaf, varies in zip(leaves, by_row, strict=True)
        )
        self.count, self.skeleton = count, Skeleton(structure, slots)
        self.by_row = [leaf for leaf, slot in zip(leaves, slots, strict=True) if slot is _BY_ROW]
        self.shared = [leaf for leaf, slot in zip(leaves, slots, strict=True) if slot is _SHARED]
        # The compiler places everything but the rows, whatever the user's axis types.
        self.mesh = mesh and Mesh(mesh.devices.ravel(), ("rows",), axis_types=(AxisType.Auto,))

    @property
    def tree(self) -> Any:
        return self.skeleton.merge(self.by_row, self.shared)

    def blank(self, rows: int) -> Chunk:
        """A chunk of ones, for tracing."""
        ones = [np.ones((rows, *leaf.shape[1:]), leaf.dtype) for leaf in self.by_row]
        return Chunk(np.arange(rows), ones, self.shared)

    def chunks(self, size: int) -> Iterator[tuple[np.ndarray, Chunk]]:
        """Chunks of `size` rows on each device, beside a host copy of their row numbers."""
        if self.mesh is not None:
            yield from self._sharded_chunks(size)
            return
        for start in range(0, self.count, size):
            numbers = np.arange(start, start + size)
            rows = slice(start, start + size) if numbers[-1] < self.count else numbers % self.count
            by_row = [leaf[rows] for leaf in self.by_row]
            numbers[numbers >= self.count] = -1
            yield numbers, Chunk(numbers, by_row, self.shared)

    def collect(self, numbers: np.ndarray, values: jax.Array) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of a chunk's real rows, and their values, which come with the rows last."""
        if not values.is_fully_addressable:
            with running_on(self.mesh):
                values = jax.jit(replicate, static_argnums=1)(values, self.mesh)
        real = slice(None) if numbers.min() >= 0 else numbers >= 0
        return numbers[real], np.asarray(values).T[real]

    def _sharded_chunks(self, size: int) -> Iterator[tuple[np.ndarray, Chunk]]:
        """Each device keeps to its own block of consecutive rows, so none cross between hosts."""
        devices = self._sharding.mesh.size
        block = math.ceil(self.count / devices)
        for start in range(0, block, size):
            within = np.arange(start, start + size)
            rows = (block * np.arange(devices)[:, None] + within % block).ravel()
            numbers = np.where(np.tile(within < block, devices) & (rows < self.count), rows, -1)
            by_row = [self._gather(leaf, rows % self.count) for leaf in self._local]
            sharded = self._gather(numbers, np.arange(len(numbers)))
            yield numbers, Chunk(sharded, by_row, self.shared)

    def _gather(self, leaf: Any, rows: np.ndarray) -> jax.Array:
        shape = (len(rows), *leaf.shape[1:])

        def block(index: Any) -> np.ndarray:
            return leaf[rows[index[0]]]

        return jax.make_array_from_callback(shape, self._sharding, block)

    @functools.cached_property
    def _sharding(self) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, PartitionSpec("rows"))

    @functools.cached_property
    def _local(self) -> list[Any]:
        return [
            _LocalBlocks(jax.device_put(leaf, self._sharding))
            if isinstance(leaf, jax.Array)
            else leaf
            for leaf in self.by_row
        ]


@contextlib.contextmanager
def running_on(mesh: Mesh | None) -> Iterator[None]:
    """Float64 and this mesh, whatever the caller has set."""
    with jax.enable_x64(True), jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        yield


def replicate(tree: Any, mesh: Mesh | None) -> Any:
    """Inside a compiled program, make results readable from every process."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


class _LocalBlocks:
    """This process's part of an array that spans several, indexed by global row numbers."""

    def __init__(self, array: jax.Array) -> None:
        self.shape = array.shape
        self.blocks = {s.index[0].start: np.asarray(s.data) for s in array.addressable_shards}
        self.block = array.sharding.shard_shape(array.shape)[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        first = rows[0] - rows[0] % self.block
        return as_arrays(self.blocks[first][rows - first])
