"""Matches whatever has labels to the rows and the columns of a data set.

Two things that both have labels are matched by them, or refused. Where only one has any, position
is all that there is.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import narwhals.stable.v2 as nw
import numpy as np

from ccsgd_jax._numerics._arrays import as_array, is_list_of_numbers

# The labels along each axis of a table, or None for an axis that has none. An array has no axes.
Axes = tuple[Any, ...]

_BY_POSITION = "To match by position, pass `.to_numpy()`."


def axes_of(value: Any) -> Axes:
    """The labels of a pandas or xarray object, or the columns of any data frame."""
    if isinstance(value, np.ndarray | jax.Array) or not hasattr(value, "__array__"):
        return ()
    if hasattr(value, "iloc"):
        return tuple(value.axes)
    if hasattr(value, "indexes"):
        return tuple(map(value.indexes.get, value.dims))
    frame = nw.from_native(value, eager_only=True, pass_through=True)
    return (None, frame.columns) if isinstance(frame, nw.DataFrame) else ()


def column_order(own: Iterable[Any] | None, wanted: Iterable[Any] | None, what: str) -> Any:
    """The index that puts an axis with the labels `own` in the order of the `wanted` ones."""
    if own is None or wanted is None:
        return slice(None)
    own, wanted = list(map(str, own)), list(map(str, wanted))
    # The numbers 0, 1, ... are what pandas gives to an axis that nobody has labelled.
    numbered = list(map(str, range(len(wanted)))) in (own, wanted) and set(own) != set(wanted)
    if own == wanted or numbered:
        return slice(None)
    counts, places = collections.Counter(own), {name: j for j, name in enumerate(own)}
    if any(counts[name] != 1 for name in wanted):
        raise ValueError(
            f"{what} is labelled {own[:30]}, but each of the columns {wanted[:30]} must be among "
            f"its labels once. Give both the same names. {_BY_POSITION}"
        )
    return [places[name] for name in wanted]


class Labels(NamedTuple):
    """The labels of one array of a data set.

    Attributes:
        shape: the array's shape.
        rows: the data's pandas index, if anything with an entry for each row has one.
        columns: the names along the array's last axis, if it is a table.
        borrowed: whether `rows` comes from beside the inputs, whose own order is then unknown.
    """

    shape: tuple[int, ...]
    rows: Any = None
    columns: Sequence[Any] | None = None
    borrowed: bool = False

    @classmethod
    def of(cls, value: Any, data: "Labels | None" = None) -> "Labels":
        """The labels of one array, with the rows of the `data` that it is part of."""
        axes = axes_of(value)
        columns = list(axes[-1]) if len(axes) > 1 and axes[-1] is not None else None
        return (data or labels_of([value]))._replace(shape=np.shape(value), columns=columns)

    def row_order(self, own: Any, what: str) -> Any:
        """The index that puts rows with the labels `own` in the data's order."""
        if own is None or self.rows is None:
            return slice(None)
        if own.names != self.rows.names and set(own.names) == set(self.rows.names):
            own = own.reorder_levels(self.rows.names)
        if own.equals(self.rows):
            return slice(None)
        if self.borrowed:
            raise ValueError(
                f"The index of {what} differs from that of another argument, and the inputs have "
                f"none to match them to. Pass the inputs with their index. {_BY_POSITION}"
            )
        if not self._covered_by(own):
            raise ValueError(f"Align {what}: its index does not match the data's. {_BY_POSITION}")
        return own.get_indexer(self.rows)

    def in_row_order(self, values: Any, what: str) -> Any:
        """A value for each row, in its own container, in the data's order if it has labels."""
        axes = axes_of(values)
        return getattr(values, "iloc", values)[self.row_order(axes[0], what)] if axes else values

    def match(self, array: Any, axes: Axes, what: str) -> Any:
        """`array`, which has these `axes` and is to broadcast against the data, in their order."""
        if not axes or all(axis is None for axis in axes):
            fills_a_column = isinstance(array, np.ndarray) and (*array.shape, 1) == self.shape
            return (
                array[:, None] if fills_a_column and array.size > 1 and array.ndim == 1 else array
            )
        if len(axes) == 1 and (len(self.shape) < 2 or self._lists_rows(axes[0])):
            return array[self.row_order(axes[0], what)].reshape(-1, *[1] * (len(self.shape) - 1))
        if len(axes) > 1 and len(axes) >= len(self.shape) and len(array) > 1:
            array = array[self.row_order(axes[0], what)]
        # A lone column with a name of its own, such as "sd", serves every column.
        lone = len(axes) > 1 and array.shape[-1] == 1 and axes[-1] is not None
        if lone and axes[-1][0] not in (self.columns or ()):
            return array
        return array[..., column_order(_without_affix(axes[-1], self.columns), self.columns, what)]

    def _lists_rows(self, own: Any) -> bool:
        if own is None or len(own) == self.shape[-1]:
            return False
        return len(own) == self.shape[0] or self._covered_by(own)

    def _covered_by(self, own: Any) -> bool:
        return self.rows is not None and own.is_unique and self.rows.isin(own).all()


def _without_affix(own: Any, columns: Sequence[Any] | None) -> Any:
    """Errors are often named after their columns: "a_sd" and "b_sd" stand for "a" and "b"."""
    if own is None or columns is None:
        return own
    labels, names = list(map(str, own)), list(map(str, columns))
    for before, found, after in (label.partition(names[0]) for label in labels):
        stems = {before + name + after: name for name in names}
        if found and not (before[-1:] + after[:1]).isdigit() and stems.keys() == set(labels):
            return [stems[label] for label in labels]
    return own


def labels_of(inputs: Sequence[Any], others: Sequence[Any] = (), count: Any = None) -> Labels:
    """The rows of a data set: the index of its first input that has one, or else of `others`."""
    count = count or (np.shape(inputs[0])[:1] if inputs else ())
    for position, leaf in enumerate([*inputs, *others]):
        if (axes := axes_of(leaf)) and axes[0] is not None and (len(leaf),) == count:
            return Labels(count, axes[0], borrowed=position >= len(inputs))
    return Labels(count)


def column_names(tree: chex.ArrayTree) -> dict[Any, list[Any]]:
    """The columns of each table in `tree`, by its path."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_list_of_numbers)
    found = {path: Labels.of(leaf).columns for path, leaf in leaves if axes_of(leaf)}
    return {path: list(names) for path, names in found.items() if names}


def in_columns(tree: chex.ArrayTree, names: dict[Any, list[Any]], what: str) -> Any:
    """`tree`, with the columns of its tables in the order that `column_names` found in another."""

    def match(path: Any, leaf: Any) -> Any:
        if len(axes := axes_of(leaf)) < 2:
            return leaf
        return getattr(leaf, "iloc", leaf)[:, column_order(axes[-1], names.get(path), what)]

    return jax.tree.map_with_path(match, tree, is_leaf=is_list_of_numbers) if names else tree


def _conflict(own: list[Any], columns: list[Any]) -> bool:
    """Whether the names that two different lists share contradict a reading by position."""
    shared = {name for name in set(own).intersection(columns) if isinstance(name, str)}
    if len(own) == len(columns):
        return any(a != b for a, b in zip(own, columns, strict=True) if a in shared)
    return [name for name in own if name in shared] != [name for name in columns if name in shared]


def aligned(tree: chex.ArrayTree, labels: Labels, names: Iterable[list[Any]], what: str) -> Any:
    """`tree` as arrays, in the order of the data's rows and of any tables with the same `names`."""
    tables = {frozenset(columns): columns for columns in reversed(list(names))}

    def match(leaf: Any) -> Any:
        if isinstance(array := as_array(leaf), np.ndarray) and array.dtype.kind in "mM":
            raise ValueError(
                f"{what} holds dates or times. Convert them to real numbers, such as days."
            )
        for axis, own in enumerate(axes_of(leaf)):
            if own is None:
                continue
            if axis == 0 and (len(own),) == labels.shape[:1]:
                array = array[labels.row_order(own, what)]
            elif len(columns := tables.get(frozenset(own), [])) == len(own):
                array = array[(slice(None),) * axis + (column_order(own, columns, what),)]
            elif array.ndim == 1 and any(_conflict(list(own), other) for other in tables.values()):
                raise ValueError(
                    f"{what} is labelled {list(own)[:30]}, which holds some of the inputs' columns "
                    f"in other places. Put them in the same order. {_BY_POSITION}"
                )
        return array

    return jax.tree.map(match, tree, is_leaf=is_list_of_numbers)
