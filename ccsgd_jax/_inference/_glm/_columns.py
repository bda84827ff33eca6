"""Reading the columns of a table, as people keep them."""

import collections
import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ccsgd_jax._data import cluster_labels
from ccsgd_jax._numerics import Labels, as_floats, axes_of

# Text with more distinct values than this, most of which look like numbers, was meant as numbers.
_MOST_NUMERIC_LEVELS = 20


class NamedColumns:
    """A data frame whose columns are looked up by name, with errors that name the cause."""

    def __init__(self, data: Any) -> None:
        parts = data.values() if isinstance(data, Mapping) else [data]
        index = next((p.index for p in parts if isinstance(p, pd.DataFrame | pd.Series)), None)
        if isinstance(data, Mapping):  # Arrays beside Series follow the first one's order.
            data = pd.DataFrame({name: _for_pandas(x) for name, x in data.items()}, index)
        elif isinstance(data, np.ndarray | list):
            data = pd.DataFrame(data)
        elif not isinstance(data, pd.DataFrame):
            data = _as_pandas(data)
        if not len(data):
            raise ValueError("The data have no rows.")
        self._frame, self.index = data, data.index
        self.names = [str(name) for name in data.columns]
        # An index that pandas made up says nothing of how a Series is to be matched.
        self.labels = Labels((len(data),), index)

    def __len__(self) -> int:
        return len(self._frame)

    def column(self, name: str, role: str) -> pd.Series:
        if name not in self.names:
            raise ValueError(f"{role} names {name!r}, {not_among(name, self.names)}")
        if self.names.count(name) > 1:
            raise ValueError(f"The data have more than one column named {name!r}. Rename them.")
        return self._frame[self._frame.columns[self.names.index(name)]]

    def per_row(self, values: Any, role: str) -> pd.Series:
        """A column given by its name, or as values for every row."""
        if isinstance(values, str):
            return self.column(values, role)
        if (axes := axes_of(values)) and self.labels.rows is None:
            self.labels = self.labels._replace(rows=axes[0], borrowed=True)
        values = self.labels.in_row_order(values, role)
        if np.shape(values) not in ((), (len(self),)):
            raise ValueError(
                f"{role} must name a column or hold one value for each of the {len(self)} rows, "
                f"but has shape {np.shape(values)}."
            )
        return pd.Series(
            values.array if isinstance(values, pd.Series) else _for_pandas(values), self.index
        )

    def clusters(self, values: Any, role: str) -> np.ndarray:
        """`per_row`, for the labels of clusters. Missing ones become None."""
        return cluster_labels(self.per_row(values, role), Labels((len(self),)))

    def numbers(self, values: Any, role: str) -> np.ndarray:
        """`per_row`, for a column that must be numeric. Missing values become NaN."""
        column = self.per_row(values, role)
        what = f"{role} uses the column {values!r}, which" if isinstance(values, str) else role
        if not _is_numeric(column):
            raise ValueError(f"{what} {_why_not_numeric(column)}")
        return _finite(column, what)

    def term(self, name: str, *, categorical: bool, computed: bool, kind: str = "") -> pd.Series:
        """A column of the formula. `kind` is that of the dtype which it had in the fit.

        Text becomes categories, unless code computes with it.
        """
        column = self.column(name, "The formula")
        what, numeric = f"The column {name!r}", _is_numeric(column)
        if numeric and kind != "O":
            values = _finite(column, what)
            if computed or categorical:
                kind = kind or {"boolean": "b", "integer": "i"}.get(infer_dtype(column), "f")
            return _typed(column, values, kind)
        if computed and column.dtype.kind in "mM" and kind in ("", "m", "M"):
            return column
        if kind in ("b", "i", "u", "f") or (column.dtype.kind in "mMc" and not categorical):
            raise ValueError(f"{what} {_why_not_numeric(column)}")
        levels = pd.Categorical(column)
        texts = [level for level in levels.categories if isinstance(level, str)]
        if blanks := [text for text in texts if not text.strip()]:
            levels = levels.remove_categories(blanks)
        counts = collections.Counter(text.strip() for text in texts if text.strip())
        if twins := [text for text in texts if counts[text.strip()] > 1]:
            raise ValueError(
                f"{what} has levels that differ only by spaces, such as {twins[-1]!r}. Use "
                "`.str.strip()` on it."
            )
        intended = kind or categorical or isinstance(column.dtype, pd.CategoricalDtype)
        if not intended and _meant_as_numbers(levels):
            raise ValueError(f"{what} {_why_not_numeric(column)} For categories, write C({name}).")
        if computed and not numeric:
            return column.mask(levels.isna())
        return pd.Series(levels, column.index, copy=False)


def _as_pandas(data: Any) -> pd.DataFrame:
    """A frame of another library, such as Polars. Its own conversion would need PyArrow."""
    if not isinstance(frame := nw.from_native(data, pass_through=True), nw.DataFrame):
        raise TypeError(
            f"The data must be a pandas or Polars DataFrame or a dict, not {type(data).__name__}. "
            "Collect a lazy frame first."
        )
    columns = {column.name: _for_pandas(column.to_native()) for column in frame.iter_columns()}
    return pd.DataFrame(columns, copy=False)


def _for_pandas(values: Any) -> Any:
    column = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(values, pd.Series) or not isinstance(column, nw.Series):
        return values
    if (dtype := column.dtype) in (nw.Categorical, nw.Enum):
        return pd.Categorical(column.to_numpy(), getattr(dtype, "categories", None))
    if dtype.is_nested() or dtype in (nw.Int128, nw.UInt128):
        return np.fromiter(column, object, len(column))
    has_gaps = dtype.is_integer() and column.null_count()  # Floats would merge long identifiers.
    return pd.array(column.to_list()) if has_gaps else column.to_numpy()


def not_among(name: str, names: Iterable[str]) -> str:
    """The end of a sentence about a column that does not exist."""
    names = list(names)
    folded = {other.strip().casefold(): other for other in names}
    close = difflib.get_close_matches(name.strip().casefold(), folded, n=1)
    hint = f"Did you mean {folded[close[0]]!r}?" if close else f"The columns are {names[:30]}."
    return f"which is not a column of the data. {hint}"


def _meant_as_numbers(values: pd.Categorical) -> bool:
    """Whether text is numbers in another notation, or numbers with a few stray cells."""
    numeric = np.asarray(values.categories.astype(str).str.fullmatch(r"\W*\d[\d\WeE]*"), bool)
    if numeric.sum() > max(_MOST_NUMERIC_LEVELS, len(numeric) / 2):
        return True
    return (
        1 < numeric.sum() < len(numeric) and numeric[values.codes[values.codes >= 0]].mean() > 0.95
    )


def _is_numeric(column: pd.Series) -> bool:
    kinds = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
    return column.dtype.kind in "biuf" or infer_dtype(column) in kinds


def _typed(column: pd.Series, values: np.ndarray, kind: str) -> pd.Series:
    """Booleans and integers keep their meaning in code, such as `~flag` or `k & 1`."""
    if kind in ("b", "i", "u"):
        plain, nullable = (bool, "boolean") if kind == "b" else (np.int64, "Int64")
        missing = np.isnan(values)
        with np.errstate(invalid="ignore"):
            if (missing | (values.astype(plain) == values)).all():
                return column.astype(nullable if missing.any() else plain)
        if kind != "b" and infer_dtype(column) == "integer":  # Floats would merge huge labels.
            return column
    return pd.Series(values, column.index, copy=False)


def _finite(column: pd.Series, what: str) -> np.ndarray:
    values = as_floats(column, what)
    if np.isinf(values).any():
        row = column.index[np.isinf(values).argmax()]
        raise ValueError(f"{what} is infinite in row {row}. Drop the row, or mark it as missing.")
    return values


def _why_not_numeric(column: pd.Series) -> str:
    if column.dtype.kind in "mMc" or isinstance(column.dtype, pd.CategoricalDtype):
        return f"has the type {column.dtype.name}. Convert it to real numbers."
    present = column.dropna()
    unreadable = present[pd.to_numeric(present, errors="coerce").isna()]
    example = unreadable if len(unreadable) else present
    return (
        f"is text, not numbers: row {example.index[0]} holds {example.iloc[0]!r}. Convert it with "
        "pd.to_numeric, or read the file with decimal=, thousands= or na_values=."
    )
