"""A data set: the user's inputs, arguments and noise, split into what has rows and what has not."""

import contextlib
import dataclasses
import functools
import itertools
import math
import warnings
from typing import Any

import chex
import jax
import numpy as np

from ccsgd_jax._correction import Batch, read_batch, row_labels
from ccsgd_jax._data._devices import gather, on_host
from ccsgd_jax._numerics import (
    Labels,
    as_parameters,
    column_names,
    combine,
    in_float64,
    is_array,
    is_key,
    partition,
)
from ccsgd_jax.noise import Law, Replicates, varies_by_row

Arrays = list[Any]

# Rounding to 32 bits matters once it moves a column by this share of its spread or of its error's
# scale, or by this much.
_SHARE_OF_SPREAD, _SHARE_OF_ERROR, _LARGEST_ROUNDING = 1e-4, 0.05, 0.05
# That is judged on about this many numbers of each array.
_SAMPLE = 2**16


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the arrays of a data set belong in its `Batch`. `fixed` holds the other leaves."""

    by_row: Any
    shared: Any
    fixed: Batch = dataclasses.field(compare=False)

    def merge(self, by_row: Arrays, shared: Arrays) -> Batch:
        return combine(self.by_row.unflatten(by_row), self.shared.unflatten(shared), self.fixed)


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Arrays with an entry for each row, the scales of laws among them, and those without.

    Attributes:
        float64: whether it is to be used in double precision, whatever JAX's settings.
        fragile: for each leaf of the inputs and args, whether float32 would spoil it.
        columns: the names of the columns of each table among the inputs, by its path.
        labels: the labels of the rows.
        pooled: the positions of the laws whose covariance was estimated from these rows.
    """

    layout: Layout
    by_row: Arrays
    shared: Arrays
    float64: bool
    fragile: list[bool]
    columns: dict[Any, list[Any]]
    labels: Labels
    pooled: list[int]

    @classmethod
    def read(
        cls,
        inputs: chex.ArrayTree,
        args: Any,
        omega: Any,
        *,
        float64: bool = False,
        concrete: bool = False,
    ) -> "Dataset":
        """Reads what a user passed.

        Args:
            inputs: arrays or tables, with the rows on the first axis.
            args: the loss's further arguments.
            omega: the error on `inputs`.
            float64: whether to keep a copy in double precision, for a result that outlives the
                call. Otherwise only data that 32 bits would spoil are in double precision.
            concrete: whether NumPy arrays without rows stay constants of the loss.
        """
        labels = row_labels(inputs, args)
        with jax.enable_x64(float64 or jax.config.read("jax_enable_x64")):
            laws, *data = read_batch(omega, inputs, args)
            data = jax.tree.map(on_host, [data[0], as_parameters(data[1]) if float64 else data[1]])
        leaves = itertools.zip_longest(jax.tree.leaves(data), laws)
        fragile = [not float64 and _rounding_matters(leaf, law) for leaf, law in leaves]
        wide = float64 or any(fragile)
        if wide:
            data = jax.tree.map(functools.partial(in_float64, copy=float64), data)
        count, marks, pooled = count_rows(data[0]), [], []
        with in_precision(wide):
            for position, leaf in enumerate(jax.tree.leaves(data[0])):
                law = laws[position]
                if law is None or not (law.reads_replicates or law.components(leaf)):
                    laws[position] = None
                    continue
                seen = jax.eval_shape(law.observed, leaf) if law.reads_replicates else leaf
                if seen.shape[:1] != (count,):
                    raise ValueError(
                        "The first axis must count the rows. Stack the readings along axis 1."
                    )
                laws[position] = whole = law.for_data(leaf) if law.reads_replicates else law
                pooled += [position] * (isinstance(law, Replicates) and whole is not law)
                marks += varies_by_row(whole, seen.shape)
        marks += [is_array(x) and x.shape[:1] == (count,) for x in jax.tree.leaves(data)]
        by_row, rest = partition(Batch(laws, *data), marks)
        shared, fixed = partition(rest, lambda x: is_array(x) and (is_key(x) or not concrete))
        layout = Layout(jax.tree.structure(by_row), jax.tree.structure(shared), fixed)
        arrays = jax.tree.leaves(by_row), jax.tree.leaves(shared)
        return cls(layout, *arrays, wide, fragile, column_names(inputs), labels, pooled)

    @property
    def size(self) -> int:
        return len(self.by_row[0])

    @property
    def width(self) -> int:
        """How many numbers a row holds."""
        return sum(math.prod(leaf.shape[1:]) for leaf in self.by_row)

    @property
    def whole(self) -> Batch:
        return self.layout.merge(self.by_row, self.shared)

    @property
    def noise_by_row(self) -> bool:
        return bool(jax.tree.leaves(self.layout.by_row.unflatten(self.by_row).laws))

    def take(self, rows: np.ndarray) -> Arrays:
        return [x[rows] if isinstance(x, np.ndarray) else gather(x, rows) for x in self.by_row]

    def with_rows(self, by_row: Arrays) -> "Dataset":
        return dataclasses.replace(self, by_row=by_row)

    def blank(self, rows: int) -> Arrays:
        """A batch of the right types, for tracing."""
        narrowed = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
        return [jax.ShapeDtypeStruct((rows, *x.shape[1:]), narrowed(x.dtype)) for x in self.by_row]

    def incomplete_rows(self) -> np.ndarray:
        """The numbers of the rows in memory that hold NaN or infinity."""
        missing = np.zeros(self.size, bool)
        for leaf in self.by_row:
            in_memory = isinstance(leaf, np.ndarray) and not _is_mapped(leaf)
            if in_memory and leaf.dtype.kind == "f" and not np.isfinite(leaf.sum()):
                missing |= ~np.isfinite(leaf.reshape(len(leaf), -1)).all(axis=1)
        return np.flatnonzero(missing)


def in_precision(float64: bool) -> Any:
    """The context in which a data set is used."""
    return jax.enable_x64(True) if float64 else contextlib.nullcontext()


def count_rows(inputs: chex.ArrayTree) -> int:
    leaves = jax.tree.leaves(inputs)
    if not leaves or not all(is_array(x) and x.ndim and len(x) == len(leaves[0]) for x in leaves):
        raise ValueError(
            "The inputs must be numeric arrays whose first axis counts the rows, but have the "
            f"shapes {[np.shape(x) for x in leaves]}. Pass anything else in `args`."
        )
    return len(leaves[0])


def _is_mapped(array: Any) -> bool:
    return isinstance(array, np.memmap) or (
        isinstance(array, np.ndarray) and _is_mapped(array.base)
    )


def _rounding_matters(leaf: Any, law: Law | None) -> bool:
    """Whether JAX's default types would lose the differences between a column's values."""
    table = np.atleast_1d(leaf) if isinstance(leaf, np.ndarray) else np.zeros(0)
    if table.dtype.kind not in "fiu" or not table.size:
        return False
    sample = table[:: max(min(table.size // _SAMPLE, len(table) // 32), 1)]
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        narrow = sample.astype(jax.dtypes.canonicalize_dtype(table.dtype))
        if table.dtype.kind != "f":  # A whole number is rounded as soon as it meets a float.
            narrow = narrow.astype(jax.dtypes.canonicalize_dtype(float))
        lost, spread = abs(sample - narrow), np.nanstd(sample, axis=0, dtype=float)
    varies = spread > 1e-13 * abs(sample[0].astype(float))
    error = max((np.max(np.abs(scale)) for scale in jax.tree.leaves(law)), default=0) or np.inf
    limit = min(_LARGEST_ROUNDING, _SHARE_OF_ERROR * error)
    return bool(((lost > limit) | (varies & (lost > _SHARE_OF_SPREAD * spread))).any())
