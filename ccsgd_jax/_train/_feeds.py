"""Serves batches in blocks, so that the host works once for many steps."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ccsgd_jax._correction import read_arrays, read_batch
from ccsgd_jax._data import Arrays, Dataset, count_rows
from ccsgd_jax._numerics import column_names, in_columns, is_float

# A block holds at most this many numbers, and this many steps.
_BLOCK_NUMBERS, _BLOCK_STEPS = 2**20, 64
# More held-out rows than this would cost more in time and data than they add to the choice.
_MOST_HELD_OUT = 10_000
# How much of a stream is read to pick its held-out rows from.
_READ_AHEAD_NUMBERS, _READ_AHEAD_ROWS = 2**24, 1000
_CHECKS, _GROWTH_BETWEEN_CHECKS = 10, 1.5


class Steps(NamedTuple):
    """Arrays of shape (length, batch size, ...), whose first `steps` batches are to be used."""

    batches: Arrays
    steps: int
    ends_with_check: bool


class Feed(abc.ABC):
    """What training needs to know about its data.

    Attributes:
        sample: some rows, which show the layout of all.
        rows: the numbers of those that are trained on.
        held_out: the rows on which candidates are compared. It is `sample` if none can be spared.
        batch_size: the rows in one step.
        steps: the steps in one run; None if that is unknown.
        repeatable: whether the run can be made more than once.
    """

    sample: Dataset
    rows: np.ndarray
    held_out: Dataset
    batch_size: int
    steps: int | None = None
    repeatable: bool = True

    @property
    def batch(self) -> Arrays:
        return self.sample.take(np.arange(self.batch_size) % self.sample.size)

    @property
    def block_length(self) -> int:
        numbers = self.batch_size * self.sample.width
        return int(np.clip(_BLOCK_NUMBERS // numbers, 1, _BLOCK_STEPS))

    @abc.abstractmethod
    def blocks(self, random: np.random.Generator, length: int) -> Iterator[Steps]:
        """One run's batches."""

    def _block(self, data: Dataset, rows: np.ndarray, length: int, check: bool) -> Steps:
        padded = np.resize(rows, (length, self.batch_size))
        return Steps(data.take(padded), math.ceil(len(rows) / self.batch_size), check)


def _checks(steps: int | None) -> Iterator[int]:
    """The steps at which a run is scored: often at first, where overfitting may begin."""
    widest = math.ceil(steps / _CHECKS) if steps else math.inf
    step = math.ceil(widest / 4) if steps else 16
    while steps is None or step + widest / 4 < steps:
        yield step
        step += int(min(widest, math.ceil(step * (_GROWTH_BETWEEN_CHECKS - 1))))
    yield steps


class Finite(Feed):
    """Rows that are all at hand, shuffled in each epoch or drawn with replacement."""

    def __init__(
        self,
        data: Dataset,
        validation: Any,
        epochs: int,
        batch_size: int,
        replace: bool,
        random: np.random.Generator,
        devices: int,
    ) -> None:
        self.sample, self.replace = data, replace
        if isinstance(validation, tuple | list):
            self.held_out, self.rows = (
                _own_held_out(data, validation),
                np.arange(data.size),
            )
        elif validation is None:
            self.held_out, self.rows = data, np.arange(data.size)
        else:
            self.held_out, self.rows = _split(data, validation, random)
        self.batch_size = min(batch_size, math.ceil(len(self.rows) / devices) * devices)
        self.steps = math.ceil(epochs * len(self.rows) / self.batch_size)

    def blocks(self, random: np.random.Generator, length: int) -> Iterator[Steps]:
        queue, done = self.rows[:0], 0
        for check in _checks(self.steps):
            while done < check:
                steps = min(length, check - done)
                wanted, done = steps * self.batch_size, done + steps
                if (missing := wanted - len(queue)) > 0:
                    queue = np.concatenate([queue, self._draw(random, missing)])
                rows, queue = np.split(queue, [wanted])
                yield self._block(self.sample, rows, length, done == check)

    def _draw(self, random: np.random.Generator, least: int) -> np.ndarray:
        if self.replace:
            return random.choice(self.rows, least)
        # Epochs run into each other, so every batch is full and every row is used equally.
        epochs = np.tile(self.rows, (math.ceil(least / len(self.rows)), 1))
        return random.permuted(epochs, axis=1).ravel()


class Stream(Feed):
    """Batches `(inputs, *args)` from an iterator, or from a function that returns one.

    Without a validation set, a share of the earliest rows is held out. They are known again by
    their contents, since a loader may shuffle.
    """

    def __init__(
        self,
        source: Iterator[Any] | Callable[[], Iterable[Any]],
        args: tuple[Any, ...],
        omega: Any,
        validation: Any,
        epochs: int,
        batch_size: int | None,
        random: np.random.Generator,
    ) -> None:
        self.source, self.epochs, self.repeatable = source, epochs, callable(source)
        if epochs > 1 and not self.repeatable:
            raise ValueError(
                f"An iterator can be read once, not for {epochs} epochs. Pass a function that "
                "returns a new one, or the loader itself."
            )
        self.structure: Any = None
        self.columns: dict[Any, list[Any]] = {}
        batches = self._read()
        if not (ahead := _read_ahead(batches, 1)):
            raise ValueError("The iterator has no rows. It may have been read already.")
        affordable = max(_READ_AHEAD_NUMBERS // sum(x[0].size for x in ahead[0]), _READ_AHEAD_ROWS)
        ahead += _read_ahead(batches, min(affordable, 10 * _MOST_HELD_OUT))
        self.opened: Iterator[Arrays] | None = itertools.chain(ahead, batches)
        self.batch_size, rows = batch_size or len(ahead[0][0]), _joined(ahead)
        inputs, *own_args = jax.tree.unflatten(self.structure, rows)
        # The joined rows have lost their labels, so omega and args are matched to the first batch.
        laws, _, args = read_batch(omega, self.first_inputs, args)
        omega = jax.tree.unflatten(jax.tree.structure(inputs), laws)
        self.sample = Dataset.read(inputs, (*own_args, *args), omega)
        names = column_names(self.first_inputs)
        self.sample = dataclasses.replace(self.sample, columns=names)
        if len(self.sample.by_row) != len(rows):
            raise ValueError(
                "With an iterator, omega and args cannot have an entry for each row. Yield such "
                "arguments in the batches; for noise that differs by row, pass whole arrays "
                "(a numpy.memmap will do)."
            )
        self.marks, self.rows = np.zeros(0, np.uint64), np.arange(self.sample.size)
        if isinstance(validation, tuple | list):
            validation = in_columns(tuple(validation), self.columns, "validation")
            self.held_out = _own_held_out(self.sample, validation)
            return
        self.held_out, self.rows = _split(self.sample, validation, random)
        # Rows that recur, as in discrete data, must stay available for training.
        marks, counts = np.unique(_marks(rows), return_counts=True)
        self.marks = np.intersect1d(_marks(self.held_out.by_row), marks[counts == 1])

    def _read(self) -> Iterator[Arrays]:
        for batch in self.source() if callable(self.source) else self.source:
            batch = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
            if self.structure is None:
                self.first_inputs, self.columns = batch[0], column_names(batch)
            inputs, *args = in_columns(batch, self.columns, "A batch")
            inputs, args, _ = read_arrays(inputs, args)
            leaves, structure = jax.tree.flatten((inputs, *args))
            self.structure = self.structure or structure
            if structure != self.structure:
                raise ValueError(f"A batch is a {structure}, but the first was a {self.structure}.")
            if count_rows(leaves):
                # A copy, since a loader may refill its buffer while batches are read ahead.
                yield [np.asarray(leaf).copy() for leaf in leaves]

    def _rows(self) -> Iterator[Arrays]:
        for _ in range(self.epochs):
            batches, self.opened = self.opened or self._read(), None
            if not (first := _read_ahead(batches, 1)):
                raise ValueError(
                    "The loader had no rows when it was called again. It must make a new iterator "
                    "in each call, as `lambda: iter(loader)` does, and not return a used one."
                )
            batches = itertools.chain(first, batches)
            while part := _read_ahead(batches, self.block_length * self.batch_size):
                pairs = zip(_joined(part), self.sample.by_row, strict=True)
                rows = [_like(leaf, like) for leaf, like in pairs]
                kept = ~np.isin(_marks(rows), self.marks) if self.marks.size else slice(None)
                yield [leaf[kept] for leaf in rows]

    def blocks(self, random: np.random.Generator, length: int) -> Iterator[Steps]:
        source, queue, done = self._rows(), [leaf[:0] for leaf in self.sample.by_row], 0
        for check in _checks(None):
            while done < check:
                wanted = min(length, check - done) * self.batch_size
                if (missing := wanted - len(queue[0])) > 0:
                    queue = _joined([queue, *_read_ahead(source, missing)])
                if not (count := min(wanted, len(queue[0]))):
                    return
                done += math.ceil(count / self.batch_size)
                data = self.sample.with_rows(queue)
                yield self._block(data, np.arange(count), length, done == check)
                queue = [leaf[count:] for leaf in queue]


def _read_ahead(batches: Iterator[Arrays], rows: int) -> list[Arrays]:
    """The next batches, until they hold so many rows."""
    taken = []
    for batch in batches:
        taken.append(batch)
        if (rows := rows - len(batch[0])) <= 0:
            break
    return taken


def _like(leaf: np.ndarray, first: np.ndarray) -> np.ndarray:
    if not is_float(first) and not np.array_equal(leaf.astype(first.dtype), leaf):
        raise ValueError(
            f"The first batches held {first.dtype} values, which those of a later one do not fit. "
            "Give every batch the same types."
        )
    return leaf.astype(first.dtype, copy=False)


def _joined(batches: list[Arrays]) -> Arrays:
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def _marks(rows: Arrays) -> np.ndarray:
    """A hash of each row."""
    words = np.hstack([x.reshape(len(x), -1) for x in rows], dtype=float).view(np.uint32)
    return words @ np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)


def _split(data: Dataset, share: float, random: np.random.Generator) -> tuple[Dataset, np.ndarray]:
    """The held-out rows, and the numbers of the others."""
    if data.size < 3:
        raise ValueError(f"{data.size} rows are too few to train on some and hold out others.")
    count = int(np.clip(round(share * data.size), 2, min(_MOST_HELD_OUT, data.size - 1)))
    held, others = np.split(random.permutation(data.size), [count])
    return data.with_rows(data.take(held)), others


def _own_held_out(data: Dataset, rows: Sequence[Any]) -> Dataset:
    """`rows` is `(inputs, *args)`. The arguments that have no rows may be left out."""
    if data.noise_by_row:
        raise ValueError("With noise that differs by row, validation must be a share of the rows.")
    (inputs, args, _), whole = read_arrays(rows[0], rows[1:]), data.whole
    found: list[Any]
    wanted: list[Any]
    found, wanted = (
        [
            (jax.tree_util.keystr(path), np.shape(x)[1:])
            for path, x in jax.tree.leaves_with_path(tree)
        ]
        for tree in (inputs, whole.inputs)
    )
    if found == wanted:
        own = Dataset.read(inputs, args, whole.omega)
        found, wanted = ([x.shape[1:] for x in part.by_row] for part in (own, data))
    if found != wanted or own.size < 2:
        raise ValueError(
            "validation must be (inputs, *args) for two or more rows, like the training data. "
            f"Its rows hold the shapes {found}, and theirs {wanted}."
        )
    return dataclasses.replace(data, by_row=own.by_row, float64=data.float64 or own.float64)
