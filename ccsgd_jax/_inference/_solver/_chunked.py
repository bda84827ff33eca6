"""The data of a fit, served in chunks of one size.

Memory is then bounded, and one compiled program serves any number of rows.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ccsgd_jax._data import Skeleton, mesh_of_rows, replicate
from ccsgd_jax._inference._solver._layout import in_float64

_LARGEST_CHUNK = 2048
# How many intermediate numbers one chunk should make, roughly.
_WORKSPACE = 2**24


def chunk_size(numbers_per_row: float) -> int:
    return int(np.clip(2 ** np.floor(np.log2(_WORKSPACE / numbers_per_row)), 4, _LARGEST_CHUNK))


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
        self.count, self.mesh, self.pooled = count, mesh_of_rows(mesh), pooled
        self.skeleton, self.by_row, self.shared = Skeleton.split(tree, by_row)

    @property
    def tree(self) -> Any:
        return self.skeleton.merge(self.by_row, self.shared)

    @property
    def width(self) -> int:
        """How many numbers a row holds."""
        return sum(math.prod(leaf.shape[1:]) for leaf in self.by_row)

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


class _LocalBlocks:
    """This process's part of an array that spans several, indexed by global row numbers."""

    def __init__(self, array: jax.Array) -> None:
        self.shape = array.shape
        self.blocks = {s.index[0].start: np.asarray(s.data) for s in array.addressable_shards}
        self.block = array.sharding.shard_shape(array.shape)[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        first = rows[0] - rows[0] % self.block
        return in_float64(self.blocks[first][rows - first])
