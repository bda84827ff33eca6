"""From batches to standardised rows of numbers, and from errors on those back to the inputs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._correction import Batch
from ccsgd_jax._deconvolution._errors import RowErrors, error_on
from ccsgd_jax.noise import Law, reading_error

_STATIC = {"static": True}
_SCALING_ROWS = 4096
# A column's scale is its SD, but at most this many times the deviation that a tenth of rows exceed.
_WIDEST = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Encoding:
    """How a batch becomes standardised rows of numbers, and a class for each.

    Attributes:
        centre: the mean of each column: the inputs' entries, and then the numeric responses'.
        scale: its SD.
        levels: the values of the class label, in ascending order.
        readings: for each input that holds replicates, the pooled law of one reading's error.
        label: the position of that label among the leaves of `args`, if there is one.
        responses: the positions of the numeric responses.
        has_gaps: whether some rows lack responses.
    """

    centre: Any
    scale: Any
    levels: Any
    readings: list[Law | None]
    label: int | None = dataclasses.field(metadata=_STATIC)
    responses: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    has_gaps: bool = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(
        cls, sample: Batch, levels: Any, label: int | None, responses: Sequence[int], has_gaps: bool
    ) -> Self:
        """Standardises by the rows of `sample`."""
        leaves, args = jax.tree.leaves(sample.inputs), jax.tree.leaves(sample.args)
        readings = list(map(reading_error, sample.laws, leaves))
        seen = leaves if not any(readings) else jax.tree.leaves(sample.observed())
        table = _side_by_side(seen + [args[position] for position in responses], np)
        # Unlike a mean, a median ignores rows whose huge errors stand for missing values.
        some = table[:: max(len(table) // _SCALING_ROWS, 1)].astype(float)
        centre = np.median(some, 0)
        spread = np.minimum(some.std(0), _WIDEST * np.quantile(abs(some - centre), 0.9, 0))
        scale = np.where(spread > 0, spread, np.where(some.std(0) > 0, some.std(0), 1))
        dtype = jax.dtypes.canonicalize_dtype(float)
        return cls(
            centre.astype(dtype),
            scale.astype(dtype),
            levels,
            readings,
            label,
            tuple(responses),
            has_gaps,
        )

    @property
    def used(self) -> tuple[int, ...]:
        """The positions of the label and the responses."""
        return self.responses if self.label is None else (self.label, *self.responses)

    def _observed(self, batch: Batch) -> tuple[list[Law | None], list[jax.Array]]:
        parts = zip(batch.laws, jax.tree.leaves(batch.inputs), self.readings, strict=True)
        laws = [law and law.of_means(leaf, reading) for law, leaf, reading in parts]
        return laws, jax.tree.leaves(batch.observed())

    def rows(self, batch: Batch) -> tuple[RowErrors, jax.Array, jax.Array]:
        """The error, the rows and their classes. Without `args`, the rows hold only the inputs."""
        laws, seen = self._observed(batch)
        args = jax.tree.leaves(batch.args)
        table = _side_by_side(seen + [args[position] for position in self.responses if args])
        width = table.shape[1]
        rows = ((table - self.centre[:width]) / self.scale[:width]).astype(jnp.float32)
        classes = jnp.full(len(rows), -1)
        if args and self.label is not None:
            labels = labels_in(args[self.label])
            place = jnp.searchsorted(self.levels, labels, method="compare_all")
            classes = jnp.where(jnp.take(self.levels, place, mode="clip") == labels, place, -1)
        return error_on(laws, seen, self.scale[:width]), rows, classes

    def shifts(self, batch: Batch, errors: jax.Array) -> list[jax.Array]:
        """What takes standardised `errors` off each noisy input. Their first axes are kept."""
        shifts, start = [], 0
        for law, leaf in zip(batch.laws, jax.tree.leaves(batch.observed()), strict=True):
            columns = slice(start, start := start + math.prod(leaf.shape[1:]))
            if law:
                shift = -errors[..., columns] * self.scale[columns]
                shifts.append(shift.reshape(shift.shape[:-1] + leaf.shape[1:]).astype(leaf.dtype))
        return shifts


def _side_by_side(leaves: Sequence[Any], xp: Any = jnp) -> Any:
    return xp.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves])


def labels_in(leaf: Any) -> Any:
    """One label for each row, from a column of them or from one-hot rows."""
    table = leaf.reshape(len(leaf), -1)
    return table.argmax(1) if table.shape[1] > 1 else table[:, 0]
