"""From a formula and a table to the rows of a model, and from new rows to predictions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ccsgd_jax._data import cluster_codes, cluster_labels
from ccsgd_jax._inference._glm._blocks import Block
from ccsgd_jax._inference._glm._columns import NamedColumns
from ccsgd_jax._inference._glm._families import FAMILIES
from ccsgd_jax._inference._glm._formula import Formula, is_offset
from ccsgd_jax._inference._glm._linear import Sample
from ccsgd_jax._inference._prediction import with_limits
from ccsgd_jax._inference._solver import check_size
from ccsgd_jax._numerics import Labels


@dataclasses.dataclass(frozen=True)
class TermModel:
    """Coefficients by term. `offset` is a column's name, True if it was values, or None."""

    names: list[str]
    formula: Formula
    spec: Any
    family: str
    offset: str | bool | None

    def structured(self, values: np.ndarray, columns: Sequence[str] = ()) -> Any:
        if values.ndim == 1:
            return pd.Series(values, self.names)
        return pd.DataFrame(values, self.names, list(columns))

    def labelled(self, covariance: np.ndarray) -> Any:
        return self.structured(covariance, self.names)

    def predict(
        self, theta: np.ndarray, inputs: Any, margins: np.ndarray | None, offset: Any = None
    ) -> Any:
        table = NamedColumns(inputs)
        if offset is None and self.offset is True:
            raise ValueError("The model was fitted with an offset. Pass offset= for the new rows.")
        offset = self.offset if offset is None else offset
        columns = _read(self.formula, self.formula.term_columns, table)
        complete = ~_missing(columns.values(), len(table))
        design, _, shift = _split(self.formula.matrix(self.spec, _frame(columns, complete)))
        eta, margin = np.full((2, len(table)), np.nan)
        eta[complete] = design @ theta + (0 if shift is None else shift)
        eta += 0 if offset is None else table.numbers(offset, "offset")
        mean = FAMILIES[self.family].mean
        if margins is None:
            return pd.Series(mean(eta), table.index)
        margin[complete] = np.linalg.norm(design @ margins, axis=1)
        return pd.DataFrame(mean(with_limits(eta, margin)), table.index, ["mean", "lower", "upper"])


@dataclasses.dataclass(frozen=True)
class Design:
    """A model on the complete rows of a table."""

    model: TermModel
    frame: pd.DataFrame
    sample: Sample
    blocks: list[Block]
    clusters: np.ndarray | None
    dropped: int
    response: str


def build_design(
    formula: Formula, table: NamedColumns, family: str, blocks: list[Block], **extras: Any
) -> Design:
    """`extras` are offset, weights and cluster, as the user gave them."""
    _check_roles(formula, blocks, extras)
    noisy = {name: block.column(j) for block in blocks for j, name in enumerate(block.columns)}
    used = formula.response_columns + formula.term_columns
    columns = _read(formula, [name for name in used if name not in noisy], table)
    per_row = {
        role: (table.per_row if role == "cluster" else table.numbers)(values, role)
        for role, values in extras.items()
        if values is not None
    }
    missing = _missing([*columns.values(), *per_row.values()], len(table))
    for block in blocks:
        missing |= block.missing
    if missing.all():
        empty = [name for name, values in (columns | noisy).items() if pd.isna(values).all()]
        raise ValueError(f"No row of the data is complete. The empty columns are {empty}.")
    keep = ~missing
    if "weights" in per_row:
        if (per_row["weights"] < 0).any() or not (per_row["weights"][keep] > 0).any():
            raise ValueError("weights must be 0 or more, and not all 0.")
        keep &= per_row["weights"] > 0
    rows = slice(None) if keep.all() else keep
    blocks = [block.kept(rows) for block in blocks]
    noisy = {name: block.column(j) for block in blocks for j, name in enumerate(block.columns)}
    frame = _frame(columns, keep, noisy)
    per_row = {role: np.asarray(values)[rows] for role, values in per_row.items()}

    response, described = _response(formula, frame, family)
    matrix = formula.matrix(formula.terms, frame)
    design, names, offset = _split(matrix)
    check_size(len(names), len(design))
    _refuse_infinite(np.asarray(matrix), matrix.model_spec.column_names, table.index[rows])
    if "offset" in per_row:
        offset = per_row["offset"] + (0 if offset is None else offset)
    weights = per_row["weights"] / per_row["weights"].mean() if "weights" in per_row else None
    given = extras["offset"] if isinstance(extras["offset"], str | None) else True
    return Design(
        TermModel(names, formula, matrix.model_spec, family, given),
        frame,
        Sample(design, response, offset, weights),
        blocks,
        cluster_codes(cluster_labels(per_row["cluster"], Labels((len(design),))))
        if "cluster" in per_row
        else None,
        int(missing.sum()),
        described,
    )


def _check_roles(formula: Formula, blocks: list[Block], extras: dict[str, Any]) -> None:
    clean = dict.fromkeys(formula.response_columns, "the response")
    clean |= {name: f"{role}=" for role, name in extras.items() if isinstance(name, str)}
    clean |= dict.fromkeys(formula.categorical, "a category")
    for block in blocks:
        for name in set(block.columns).intersection(clean):
            raise ValueError(
                f"omega gives {name!r} an error, but it is used as {clean[name]}. Only numeric "
                "terms are corrected; additive error in a response needs no correction."
            )
        if not set(block.columns).intersection(formula.term_columns):
            raise ValueError(
                f"omega names {block.columns[0]!r}, which the formula does not use. Remove it, or "
                "write its powers and transforms in the formula, where they can be corrected."
            )


def _read(formula: Formula, names: list[str], table: NamedColumns) -> dict[str, Any]:
    return {name: table.term(name, categorical=name in formula.categorical) for name in names}


def _missing(columns: Any, rows: int) -> np.ndarray:
    missing = np.zeros(rows, bool)
    for values in columns:
        missing |= np.asarray(pd.isna(values))
    return missing


def _frame(columns: dict[str, Any], keep: np.ndarray, more: Any = ()) -> pd.DataFrame:
    kept = dict(more)
    for name, values in columns.items():
        values = values if keep.all() else values[keep]
        kept[name] = values if isinstance(values, np.ndarray) else values.remove_unused_categories()
    return pd.DataFrame(kept, index=pd.RangeIndex(keep.sum()), copy=False)


def _split(matrix: Any) -> tuple[np.ndarray, list[str], np.ndarray | None]:
    """The design and its names, and the sum of the offset() terms."""
    values, names = np.asarray(matrix, dtype=float), list(matrix.model_spec.column_names)
    offsets = np.array([is_offset(name) for name in names], bool)
    if not offsets.any():
        return values, names, None
    return (
        values[:, ~offsets],
        [n for n in names if not is_offset(n)],
        values[:, offsets].sum(axis=1),
    )


def _response(formula: Formula, frame: pd.DataFrame, family: str) -> tuple[np.ndarray, str]:
    name = str(formula.response)
    if formula.response_columns == [name] and frame[name].dtype == float:
        matrix, labels = frame[name].to_numpy()[:, None], [name]
    else:
        evaluated = formula.matrix(formula.response, frame)
        matrix, labels = np.asarray(evaluated, dtype=float), evaluated.model_spec.column_names
    two_levels = len(formula.response) == 1 and len(labels) == 2 and (matrix.sum(axis=1) == 1).all()
    if len(labels) != 1 and not (family == "binomial" and two_levels):
        raise ValueError(
            f"The response must be one numeric column (or, for family='binomial', two levels), but "
            f"{name} gives {list(labels[:5])}."
        )
    y, admitted = np.ascontiguousarray(matrix[:, -1]), FAMILIES[family]
    wrong = ~np.isfinite(y) | (y < admitted.limits[0]) | (y > admitted.limits[1])
    if wrong.any():
        raise ValueError(
            f"For family={family!r} the response must be {admitted.responses}, but {name} has the "
            f"value {y[wrong][0]:g}."
        )
    if np.ptp(y) == 0:
        raise ValueError(f"The response {name} has the same value in every row.")
    return y, labels[-1]


def _refuse_infinite(matrix: np.ndarray, names: Sequence[str], index: pd.Index) -> None:
    if not np.isfinite(matrix.sum()):
        row, column = np.argwhere(~np.isfinite(matrix))[0].tolist()
        raise ValueError(
            f"The term {names[column]} is not finite in row {index[row]}. Drop that row, or use a "
            "transform that is defined there."
        )
