"""`glm`'s omega: which columns have error, and of what law."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from ccsgd_jax._inference._glm._columns import NamedColumns
from ccsgd_jax._numerics import as_floats, require_non_negative
from ccsgd_jax.noise import Gaussian, Law, Pooled, row_covariances, select_rows


@dataclasses.dataclass(frozen=True)
class Block:
    """Columns whose errors may be correlated, and are independent of the other blocks'.

    Attributes:
        values: the measured values, (n, k), or (n,) if the law has one axis.
        law: their error. It is None while missing rows are still there and it must be computed.
        variances: of a single column, by row.
        readings: the replicates whose means are the values, (n, readings, k).
    """

    columns: tuple[str, ...]
    values: np.ndarray
    law: Law | None = None
    variances: np.ndarray | None = None
    readings: np.ndarray | None = None

    def column(self, position: int) -> np.ndarray:
        return self.values if self.values.ndim == 1 else self.values[:, position]

    @property
    def missing(self) -> np.ndarray:
        missing = np.isnan(self.values).reshape(len(self.values), -1).any(axis=1)
        return missing if self.variances is None else missing | np.isnan(self.variances)

    def kept(self, rows: Any) -> "Block":
        """The block on complete rows, with its law."""
        values = self.values[rows]
        if self.readings is not None:
            readings = self.readings[rows]
            if (~np.isnan(readings[..., 0])).sum(axis=1).max() < 2:
                raise ValueError(
                    f"No row has two readings of {self.columns[0]!r}, so its error is unknown."
                )
            block = Block(self.columns, values, readings=readings)
            return block.read_with(Pooled.of(readings).covariance)
        if self.variances is not None:
            require_non_negative(
                **{f"The error variance of {self.columns[0]!r}": self.variances[rows]}
            )
            return Block(self.columns, values, Gaussian(self.variances[rows]))
        assert self.law is not None
        return Block(self.columns, values, select_rows(self.law, self.values.shape, rows))

    def read_with(self, covariance: np.ndarray) -> "Block":
        """The block of replicates, given the covariance of one reading's error."""
        assert self.readings is not None
        counts = (~np.isnan(self.readings[..., 0])).sum(axis=1)
        divisor = counts[0] if np.ptp(counts) == 0 else counts[:, None]
        return dataclasses.replace(self, law=divisor**-0.5 * Gaussian(covariance))

    def covariances(self) -> np.ndarray:
        assert self.law is not None
        return row_covariances(self.law, self.values)

    def refuse_excess(self) -> None:
        errors = np.diagonal(self.covariances(), axis1=1, axis2=2).mean(axis=0)
        for position, (name, error) in enumerate(zip(self.columns, errors, strict=True)):
            total = self.column(position).var(ddof=1)
            if error >= total and error > 0:
                raise ValueError(
                    f"The error variance of {name!r}, {error:.4g}, exceeds the variance of the "
                    f"column itself, {total:.4g}, which leaves no signal. omega takes variances, "
                    "in the column's units; for SDs, use noise.Gaussian(std=...)."
                )


def read_omega(omega: Any, table: NamedColumns) -> list[Block]:
    if isinstance(omega, pd.DataFrame):
        if set(omega.index) != set(omega.columns):
            raise ValueError(
                "A DataFrame as omega is a covariance, with the same labels both ways."
            )
        omega = {tuple(omega.columns): omega}
    if not isinstance(omega, Mapping | pd.Series):
        raise TypeError(
            "omega must map column names to their errors, as in {'x': 0.25}, but it is of the type "
            f"{type(omega).__name__}."
        )
    blocks = [
        _block(tuple(map(str, key)) if isinstance(key, tuple) else (str(key),), error, table)
        for key, error in omega.items()
        if error is not None
    ]
    columns = [name for block in blocks for name in block.columns]
    for name in columns:
        if columns.count(name) > 1:
            raise ValueError(f"omega names {name!r} twice. For a sum of errors, add their laws.")
    return blocks


def _block(columns: tuple[str, ...], error: Any, table: NamedColumns) -> Block:
    if isinstance(error, list | tuple) and all(isinstance(e, str) for e in jax.tree.leaves(error)):
        return _replicates(columns, error, table)
    if isinstance(error, Law) and error.reads_replicates:
        raise ValueError(
            f"For replicates, list their columns: omega={{{columns[0]!r}: ['first', 'second']}}."
        )
    parts = [table.numbers(name, "omega") for name in columns]
    values = parts[0] if len(parts) == 1 else np.column_stack(parts)
    if len(columns) == 1 and not isinstance(error, Law):
        if isinstance(error, str) or np.size(error) > 1:
            return Block(columns, values, variances=table.numbers(error, f"omega[{columns[0]!r}]"))
        error = as_floats(error, f"omega[{columns[0]!r}]").reshape(())
    try:
        law = error if isinstance(error, Law) else Gaussian(error)
        law = law.matched(table.labels._replace(shape=values.shape, columns=columns))
        if values.ndim == 1 and any(np.ndim(leaf) > 1 for leaf in jax.tree.leaves(law)):
            values = values[:, None]
        law.components(values)  # type: ignore[arg-type]
    except ValueError as cause:
        raise ValueError(f"For {', '.join(map(repr, columns))}: {cause}") from None
    return Block(columns, values, law)


def _replicates(columns: tuple[str, ...], names: Any, table: NamedColumns) -> Block:
    names = [names] if len(columns) == 1 and all(isinstance(n, str) for n in names) else names
    lengths = {0 if isinstance(group, str) else len(set(group)) for group in names}
    if len(names) != len(columns) or len(lengths) != 1 or min(lengths) < 2:
        raise ValueError(
            f"Replicates need two or more different columns for each of {list(columns)}, "
            f"the same number for each, but omega lists {names}. A column of variances is named "
            "without a list."
        )
    readings = np.array([[table.numbers(name, "omega") for name in group] for group in names]).T
    # A visit counts only if it measured every column.
    present = ~np.isnan(readings).any(axis=2, keepdims=True)
    with np.errstate(invalid="ignore"):
        means = np.where(present, readings, 0).sum(axis=1) / present.sum(axis=1)
    return Block(columns, means, readings=np.where(present, readings, np.nan))
