"""Chooses the responses and the rows that a mixture is fitted to, and sorts the rows by class."""

import math
from typing import Any

import jax
import numpy as np

from ccsgd_jax._correction import Batch
from ccsgd_jax._data import Arrays, Compiled, Dataset
from ccsgd_jax._deconvolution._encoding import Encoding, labels_in
from ccsgd_jax._deconvolution._fitting import Classes
from ccsgd_jax._numerics import is_key

# More rows than these would slow the fit far more than they would improve it.
_MOST_ROWS, _MOST_NUMBERS = 2**16, 2**24
_MOST_CLASSES, _ROWS_FOR_EACH_CLASS = 256, 10
_HELD_OUT_ONE_IN = 6
# With fewer rows than this that have all their responses, the law is of the inputs alone.
_FEWEST_COMPLETE = 30
# A row counts for less once its error's variance is this many times the median row's.
_IMPRECISE = 4
_WIDEST_CORRELATED = 1024


class NotDeconvolvable(ValueError):
    """No law of the true inputs can be fitted to these data."""


def sorted_sample(
    data: Dataset, candidates: np.ndarray, random: np.random.Generator
) -> tuple[Encoding, Classes]:
    """A sample of the rows with the numbers `candidates`."""
    if len(candidates) < 2:
        raise NotDeconvolvable("Deconvolution needs at least two rows.")
    candidates = random.permutation(candidates)
    most = min(_MOST_ROWS, max(_MOST_NUMBERS // data.width, 1024))
    label, responses, labels = _responses(data, candidates, most)
    complete = _complete(data, candidates, [p for p in (label, *responses) if p is not None], most)
    if complete.sum() >= min(_FEWEST_COMPLETE, len(complete)):
        candidates, labels = candidates[complete], labels[complete]
    else:
        label, responses, labels = None, [], np.zeros(len(candidates), np.int32)
    levels, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    size = _rounded_up(min(counts.max(), max(most // len(counts), 2)))
    places = np.arange(size)
    starts = np.cumsum(counts) - counts
    chosen = candidates[np.argsort(classes, kind="stable")][
        starts[:, None] + places % counts[:, None]
    ]
    by_row = data.take(chosen.ravel())
    batch = data.layout.merge(by_row, data.shared)
    _check(batch)
    encoding = Encoding.of(batch, levels, label, responses, not complete.all())
    program = Compiled(_encoded, data.layout, (chosen.shape, data.width))
    error, rows = jax.device_get(program(encoding, by_row, data.shared))
    for row in chosen.ravel()[~np.isfinite(rows).all(1)][:1]:
        raise NotDeconvolvable(f"Row {row} holds NaN or infinity. Leave such rows out.")
    error = error.map(lambda x: x[:1] if (x == x[:1]).all() else x)
    sizes = np.broadcast_to(np.asarray(error.diagonal).mean(1), len(rows)).reshape(chosen.shape)
    limit = max(_IMPRECISE * np.median(sizes), 1)
    weights = (places < counts[:, None]) * (limit / np.maximum(sizes, limit)) ** 2
    held = places % _HELD_OUT_ONE_IN == _HELD_OUT_ONE_IN - 1

    def by_class(x: Any) -> Any:
        return x.reshape(*chosen.shape, *x.shape[1:]) if len(x) > 1 else x[None]

    parts: Any = (np.float32(x) for x in (weights * ~held, weights * held, counts / counts.sum()))
    return encoding, jax.device_put(Classes(by_class(rows), error.map(by_class), *parts))


def _encoded(layout: Any, _: Any, encoding: Encoding, by_row: Arrays, shared: Arrays) -> Any:
    """The sizes are a static argument, so that each counts against the limit on kept programs."""
    return encoding.rows(layout.merge(by_row, shared))[:2]


def _responses(data: Dataset, rows: np.ndarray, most: int) -> tuple[int | None, list[int], Any]:
    """Among the arguments: the first class label, the other numbers, and the class of each row."""
    label, responses, labels = None, [], np.zeros(len(rows), np.int32)
    for position, leaf in enumerate(jax.tree.leaves(data.whole.args)):
        if is_key(leaf) or not any(leaf is other for other in data.by_row):
            continue
        column = data.with_rows([leaf])
        (some,) = column.take(rows[:most])
        some = some[np.isfinite(some.reshape(len(some), -1)).all(1)]
        if some.dtype.kind == "c" or (some == some[:1]).all():
            continue
        if label is None and _is_label(some):
            parts = np.array_split(rows, math.ceil(len(rows) / most))
            label, labels = position, np.concatenate([labels_in(*column.take(p)) for p in parts])
        else:
            responses.append(position)
    return label, responses, labels


def _complete(data: Dataset, rows: np.ndarray, positions: list[int], most: int) -> np.ndarray:
    """Whether each row has all these arguments. NaN marks a response that the loss masks."""
    args, complete = jax.tree.leaves(data.whole.args), np.ones(len(rows), bool)
    columns = data.with_rows([args[position] for position in positions])
    for part in np.array_split(np.arange(len(rows)), math.ceil(len(rows) / most)):
        for values in columns.take(rows[part]):
            complete[part] &= np.isfinite(values.reshape(len(part), -1)).all(1)
    return complete


def _is_label(values: np.ndarray) -> bool:
    table = values.reshape(len(values), -1).astype(float)
    if (table % 1).any() or (
        table.shape[1] > 1 and ((table < 0).any() or (table.sum(1) != 1).any())
    ):
        return False
    most = np.clip(len(table) // _ROWS_FOR_EACH_CLASS, 2, _MOST_CLASSES)
    return len(np.unique(labels_in(table))) <= most


def _rounded_up(count: int) -> int:
    """To three significant bits, so that data sets of similar sizes share their programs."""
    unit = 2 ** max(int(count).bit_length() - 3, 0)
    return -(-count // unit) * unit


def _check(batch: Batch) -> None:
    leaves = jax.tree.leaves(batch.inputs)
    if any(is_key(leaf) or np.iscomplexobj(leaf) for leaf in leaves):
        raise NotDeconvolvable("Deconvolution needs real inputs. Pass keys and the like in args.")
    width = sum(math.prod(leaf.shape[1:]) for leaf in leaves)
    for law, leaf in zip(batch.laws, leaves, strict=True):
        for part in law.components(leaf) if law else ():
            try:
                part.standard.moments(2)
            except ValueError as error:
                raise NotDeconvolvable(
                    f"Deconvolution needs an error with a variance. {error}"
                ) from None
            if width > _WIDEST_CORRELATED and not (
                part.entrywise or (law and law.reads_replicates)
            ):
                raise NotDeconvolvable(
                    f"Deconvolution takes correlated errors on at most {_WIDEST_CORRELATED:,} "
                    f"inputs, but a row has {width:,}. Give omega only their variances."
                )
