"""From a formula and a table to the rows of a model, and from new rows to predictions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ccsgd_jax._data import cluster_codes
from ccsgd_jax._inference._glm._blocks import Block
from ccsgd_jax._inference._glm._columns import NamedColumns
from ccsgd_jax._inference._glm._factors import FactorTable, column_parts, model_matrix, stacked
from ccsgd_jax._inference._glm._families import FAMILIES
from ccsgd_jax._inference._glm._formula import Factor, Formula, label
from ccsgd_jax._inference._glm._linear import Sample
from ccsgd_jax._inference._prediction import with_limits


@dataclasses.dataclass(frozen=True)
class TermModel:
    """Coefficients by term. `offset` is a column's name, True if it was values, or None."""

    names: list[str]
    formula: Formula
    spec: Any
    state: dict[str, Any]
    kinds: dict[str, str]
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
        factors = self.formula.factors_of(self.formula.terms + self.formula.offsets)
        columns, missing = _read(factors, table, {}, self.kinds)
        source = FactorTable(self.formula, columns, ~missing, dict(self.state))
        for factor in (factor for factor in factors if factor.code):
            source.drop_undefined(factor)
        values, complete = {f.name: source.values(f) for f in factors}, source.keep
        design = model_matrix(self.spec, values, complete.sum())[0]
        eta, margin = np.full((2, len(table)), np.nan)
        eta[complete] = design @ theta + sum(_offsets(self.formula, values))
        eta += 0 if offset is None else table.numbers(offset, "offset")
        mean = FAMILIES[self.family].mean
        if margins is None:
            return pd.Series(mean(eta), table.index)
        margin[complete] = np.linalg.norm(design @ margins, axis=1)
        return pd.DataFrame(mean(with_limits(eta, margin)), table.index, ["mean", "lower", "upper"])


@dataclasses.dataclass(frozen=True)
class Design:
    """A model on the complete rows of a table. `parts` are the factors in each of its columns."""

    model: TermModel
    source: FactorTable
    values: dict[str, Any]
    parts: list[dict[str, int]]
    sample: Sample
    blocks: list[Block]
    clusters: np.ndarray | None
    dropped: int
    response: str

    def with_values(self, changed: dict[str, Any]) -> np.ndarray:
        """The columns that hold the `changed` factors, built again."""
        spec = self.model.spec
        spec = spec.subset([term for term in spec.formula if changed.keys() & term.factors])
        return model_matrix(spec, self.values | changed, len(self.sample.design))[0]


def build_design(
    formula: Formula, table: NamedColumns, family: str, blocks: list[Block], **extras: Any
) -> Design:
    """`extras` are offset, weights and cluster, as the user gave them."""
    _check_roles(formula, blocks, extras)
    noisy = {name: block.column(j) for block in blocks for j, name in enumerate(block.columns)}
    factors = list(formula.factors.values())
    columns, missing = _read(factors, table, noisy, {})
    per_row = {
        role: (table.clusters if role == "cluster" else table.numbers)(values, role)
        for role, values in extras.items()
        if values is not None
    }
    for absent in [*map(pd.isna, per_row.values()), *(block.missing for block in blocks)]:
        missing |= np.asarray(absent)
    source = FactorTable(formula, columns, np.logical_not(missing, out=missing))
    outlines = source.outlines()
    for name in outlines:  # Before lag's rows are found, which may compute a basis.
        column_parts(((name,),), {name: outlines[name]}, np.inf)
    lagged = [factor for factor in factors if "lag" in factor.functions]
    for factor in lagged:
        source.drop_undefined(factor)
    keep, dropped = source.keep, len(table) - int(np.count_nonzero(source.keep))
    if not keep.any():
        empty = [name for name, column in columns.items() if column.isna().all()]
        empty = empty or [factor.name for factor in lagged]
        raise ValueError(f"No row of the data is complete. The empty columns are {empty}.")
    if "weights" in per_row:
        if (per_row["weights"] < 0).any() or not (per_row["weights"][keep] > 0).any():
            raise ValueError("weights must be 0 or more, and not all 0.")
        keep &= per_row["weights"] > 0

    count = int(np.count_nonzero(keep))
    values = {f.name: source.values(f) for f in factors if f.name not in outlines}
    parts = column_parts(formula.terms, values | outlines, count)
    if outlines:
        values |= {name: source.values(formula.factors[name]) for name in outlines}
        parts = column_parts(formula.terms, values, count)
    for name in (factor.name for factor in factors if factor.code):
        for row in np.flatnonzero(~np.isfinite(stacked(values[name])).all(axis=0))[:1]:
            raise ValueError(
                f"The term {name} is not finite in row {table.index[keep][row]}. Drop that row, or "
                "use a transform that is defined there."
            )
    design, spec = model_matrix(formula.terms, values, count)
    names, offsets = list(spec.column_names), _offsets(formula, values)
    if len(set(names)) < len(parts):
        raise ValueError(
            f"Two terms have the same name, among {sorted(names, key=names.count)[-5:]}. Rename "
            "the columns or levels that look alike."
        )
    response, described = _response(formula, values, count, family)
    rows = slice(None) if count == len(table) else keep
    per_row = {role: np.asarray(column)[rows] for role, column in per_row.items()}
    offsets += [per_row["offset"]] if "offset" in per_row else []
    weights = per_row["weights"] / per_row["weights"].mean() if "weights" in per_row else None
    given = extras["offset"] if isinstance(extras["offset"], str | None) else True
    kinds = {name: column.dtype.kind for name, column in columns.items()}
    return Design(
        TermModel(names, formula, spec, source.state, kinds, family, given),
        source,
        values,
        parts,
        Sample(design, response, np.sum(offsets, axis=0) if offsets else None, weights),
        [block.kept(rows) for block in blocks],
        cluster_codes(per_row["cluster"]) if "cluster" in per_row else None,
        dropped,
        described,
    )


def _check_roles(formula: Formula, blocks: list[Block], extras: dict[str, Any]) -> None:
    response, terms, offsets = (
        {name for factor in formula.factors_of(side) for name in factor.values}
        for side in (formula.response, formula.terms, formula.offsets)
    )
    clean = dict.fromkeys(response, "the response")
    clean |= {name: f"{role}=" for role, name in extras.items() if isinstance(name, str)}
    clean |= dict.fromkeys(offsets, "an offset, and an offset must be free of error")
    clean |= {name: "a category" for f in formula.factors.values() for name in f.categorical}
    for block in blocks:
        for name in set(block.columns).intersection(clean):
            raise ValueError(
                f"omega gives {name!r} an error, but it is used as {clean[name]}. Only numeric "
                "terms are corrected; additive error in a response needs no correction."
            )
        if not set(block.columns).intersection(terms):
            raise ValueError(
                f"omega names {block.columns[0]!r}, which the formula does not use. Remove it, or "
                "write its powers and transforms in the formula, where they can be corrected."
            )


def _read(
    factors: list[Factor], table: NamedColumns, noisy: dict[str, Any], kinds: dict[str, str]
) -> tuple[dict[str, pd.Series], np.ndarray]:
    """The columns that the factors read, and the rows that lack a value of their own."""
    used, unlagged, computed, categorical = (
        {name for factor in factors for name in getattr(factor, use)}
        for use in ("values", "unlagged", "computed", "categorical")
    )
    columns = {name: pd.Series(noisy[name], table.index, copy=False) for name in noisy}
    missing = np.zeros(len(table), bool)
    for name in sorted(used.intersection(kinds or table.names).difference(noisy)):
        uses = {"categorical": name in categorical, "computed": name in computed}
        columns[name] = table.term(name, **uses, kind=kinds.get(name, ""))
        if name in unlagged:
            missing |= pd.isna(columns[name].array)
    return columns, missing


def _offsets(formula: Formula, values: dict[str, Any]) -> list[np.ndarray]:
    offsets = [values[factor.name].__wrapped__ for factor in formula.factors_of(formula.offsets)]
    if not all(isinstance(offset, np.ndarray) for offset in offsets):
        raise ValueError("offset() must be given one numeric column.")
    return offsets


def _response(
    formula: Formula, values: dict[str, Any], rows: int, family: str
) -> tuple[np.ndarray, str]:
    name = " + ".join(map(label, formula.response))
    if name in values and isinstance(values[name], np.ndarray):
        matrix, labels = values[name].__wrapped__[:, None], [name]
    else:
        width = len(column_parts(formula.response, values, np.inf))
        matrix, labels = np.zeros((0, width)), [name] * width
        if width <= 2:
            matrix, spec = model_matrix(formula.response, values, rows)
            labels = spec.column_names
    two_levels = len(formula.response) == 1 and len(labels) == 2 and (matrix.sum(axis=1) == 1).all()
    if len(labels) != 1 and not (family == "binomial" and two_levels):
        raise ValueError(
            f"The response must be one numeric column (or, for family='binomial', two levels), but "
            f"{name} gives {len(labels)} columns."
        )
    y, admitted = matrix[:, -1].copy(), FAMILIES[family]
    wrong = ~np.isfinite(y) | (y < admitted.limits[0]) | (y > admitted.limits[1])
    if wrong.any():
        raise ValueError(
            f"For family={family!r} the response must be {admitted.responses}, but {name} has the "
            f"value {y[wrong][0]:g}."
        )
    if np.ptp(y) == 0:
        raise ValueError(f"The response {name} has the same value in every row.")
    return y, labels[-1]
