"""The values of a formula's factors, and the columns that Formulaic makes of them.

Formulaic evaluates factors on the whole table, drops rows, and then encodes and multiplies. The
steps are taken one at a time here, so that a model's size is known before its design is built.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import warnings
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.materializers import PandasMaterializer
from formulaic.parser import types
from formulaic.transforms.contrasts import Contrasts, CustomContrasts
from formulaic.utils.cast import as_columns

from ccsgd_jax._inference._glm._formula import Factor, Formula, Products, label
from ccsgd_jax._inference._solver import check_size
from ccsgd_jax._numerics import as_floats

_BASES = frozenset(["poly", "bs", "cc", "cr", "cs"])


@dataclasses.dataclass
class FactorTable:
    """Whole columns, the rows that are kept, and what each factor's transforms have learned."""

    formula: Formula
    columns: dict[str, pd.Series]
    keep: np.ndarray
    state: dict[str, Any] = dataclasses.field(default_factory=dict)

    def kept(self, factor: Factor, rows: slice = slice(None)) -> dict[str, pd.Series]:
        """The columns that a factor reads, on `rows` of those that are kept."""
        chosen = rows if self.keep.all() else np.flatnonzero(self.keep)[rows]
        return {name: c.iloc[chosen] for name, c in self.columns.items() if name in factor.values}

    def values(self, factor: Factor) -> Any:
        # One missing value makes center() missing everywhere. Then only the kept rows are used.
        retry = factor.code and "lag" not in factor.functions and not self.keep.all()
        with contextlib.suppress(ValueError) if retry else contextlib.nullcontext():
            values, state = self.evaluate(factor, self.columns, self.keep)
            retry = retry and bool(np.isnan(stacked(values)).any())
        if retry:
            values, state = self.evaluate(factor, self.kept(factor))
        self.state[factor.name] = state
        return values

    def drop_undefined(self, factor: Factor) -> None:
        self.keep[self.keep.copy()] = ~np.isnan(stacked(self.values(factor))).any(axis=0)

    def evaluate(
        self, factor: Factor, columns: dict[str, pd.Series], keep: np.ndarray | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """The factor on the rows `keep` of `columns`, and the state that this leaves."""
        if keep is None:
            keep = np.ones(len(next(iter(columns.values()), self.keep)), bool)

        def run(columns: dict[str, pd.Series]) -> tuple[Any, dict[str, Any]]:
            state = dict(self.state.get(factor.name, {}))
            return _tidy(factor.run(columns, self.formula.context, state), keep, factor), state

        try:
            with np.errstate(all="ignore"):
                values, state = run(columns)
                _refuse_overflow(values, run, columns, factor.computed)
        except Exception as error:  # The factor is the user's code.
            raise ValueError(
                f"The term {factor.name} cannot be evaluated. {type(error).__name__}: {error}"
            ) from error
        return values, state

    def outlines(self) -> dict[str, Any]:
        """The polynomials and splines on no rows, which shows their width at no cost."""
        scope, found = dict.fromkeys(_BASES, _empty_basis) | self.formula.context, {}
        for name, factor in self.formula.factors.items():
            if _BASES.intersection(factor.functions).difference(self.formula.context):
                with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                    found[name] = FactorValues(factor.run(self.columns, scope, {}))
        return found


def _empty_basis(x: Any, df: Any = 0, knots: Any = (), *_: Any, **options: Any) -> Any:
    """Never wider than the real one. The second argument is a spline's df, or poly's degree."""
    width = df or max(options.get("degree", 1), np.size(knots))
    return FactorValues(np.ones((0, width)), spans_intercept=bool(options.get("include_intercept")))


def _tidy(values: Any, keep: np.ndarray, factor: Factor) -> Any:
    """The kept rows, as float64, a dict of such columns, or the categories that occur."""
    values = FactorValues(as_columns(values))
    raw, metadata = values.__wrapped__, values.__formulaic_metadata__
    if isinstance(raw, dict):
        parts = {key: _tidy(part, keep, factor).__wrapped__ for key, part in raw.items()}
        return FactorValues(parts, metadata=metadata, kind="numerical")
    column = raw if isinstance(raw, pd.Series) else pd.Series(raw, range(len(keep)), copy=False)
    column = column if len(column) == np.count_nonzero(keep) == len(keep) else column[keep]
    if metadata.kind.value == "unknown" and column.dtype.kind in "OU" and hasattr(raw, "isna"):
        metadata = metadata.replace(kind=types.Factor.Kind.CATEGORICAL, spans_intercept=True)
    if metadata.kind.value != "categorical":
        # A plain column is a copy already. Code may return an array of the caller's.
        numbers = as_floats(column, "It") if factor.code or column.dtype != float else column.values
        return FactorValues(numbers, metadata=metadata, kind="numerical")
    levels = pd.Categorical(column)
    if not levels.value_counts().all():
        levels = levels.remove_unused_categories()
    return FactorValues(pd.Series(levels, copy=False), metadata=metadata)


def stacked(values: Any) -> np.ndarray:
    """A factor's values as numbers, of shape (parts, rows)."""
    raw = values.__wrapped__
    if isinstance(raw, pd.Series):
        numeric = pd.api.types.infer_dtype(raw.cat.categories) in ("integer", "floating")
        raw = np.where(raw.isna(), np.nan, raw.astype(float) if numeric else raw.cat.codes)
    return np.array(list(raw.values())) if isinstance(raw, dict) else raw[None]


def _refuse_overflow(values: Any, run: Any, columns: dict[str, Any], read: frozenset[str]) -> None:
    """Integers wrap around silently, so floats or else Python's integers must confirm them."""
    whole = [name for name in sorted(read) if name in columns and columns[name].dtype.kind in "iu"]
    differs = False
    for wide in (float, object) if whole else ():
        with contextlib.suppress(Exception):  # Floats have no `&`, and objects no `log`.
            exact = stacked(run(columns | {name: columns[name].astype(wide) for name in whole})[0])
            found = stacked(values)
            if np.array_equal(found, exact) or np.allclose(found, exact, 1e-9, 0, equal_nan=True):
                return
            differs = True
            if np.isinf(exact).any():
                break
    if differs:
        raise OverflowError(f"It exceeds 64-bit integers. Convert {whole} to floats.")


def model_matrix(spec: Any, values: dict[str, Any], rows: int) -> tuple[np.ndarray, Any]:
    """The columns and their specification, from terms or an earlier specification."""
    if isinstance(spec, tuple):
        terms = [types.Term(map(_looked_up, term)) for term in spec]
        formula = formulaic.SimpleFormula(terms, _ordering="none")
        spec = formulaic.ModelSpec(formula, output="numpy", na_action="ignore")
    materializer = PandasMaterializer(pd.DataFrame(index=range(rows)), values)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("error", DataMismatchWarning)
        try:
            matrix = materializer.get_model_matrix(spec)
        except DataMismatchWarning as error:
            raise ValueError(f"A category is not among the model's levels. {error}") from None
        except FormulaicError as error:
            raise ValueError(f"The formula cannot be evaluated. {error}") from error
    return np.asarray(matrix, dtype=float), matrix.model_spec


def _looked_up(part: str | float) -> Any:
    if isinstance(part, str):
        return types.Factor(part, eval_method="lookup")
    return types.Factor(f"(+{part})", eval_method="literal")  # A column may be named 1.0.


def column_parts(terms: Products, values: dict[str, Any], rows: float) -> list[dict[str, int]]:
    """For each column, which part of which factors it multiplies. Refuses too large a model."""
    widths = {name: _widths(found) for name, found in values.items()}
    for term in terms:
        size = math.prod(widths[name][0] for name in term if isinstance(name, str))
        check_size(size, np.inf, f"The term {label(term)!r} alone")
    spanning = frozenset(n for n, v in values.items() if v.__formulaic_metadata__.spans_intercept)
    shapes = [
        {name: widths[name][reduced] for name, reduced in reversed(product)}
        for product in _full_rank(terms, spanning)
    ]
    check_size(sum(math.prod(shape.values()) for shape in shapes), rows)
    return [
        dict(zip(shape, parts, strict=True))
        for shape in shapes
        for parts in itertools.product(*map(range, shape.values()))
    ]


@functools.lru_cache(maxsize=256)
def _full_rank(terms: Products, spanning: frozenset[str]) -> tuple[Any, ...]:
    """The products that Formulaic builds, and whether each factor in them loses a level."""
    stand_ins = {
        name: FactorValues(np.ones(1), kind="numerical", spans_intercept=name in spanning)
        for term in terms
        for name in term
        if isinstance(name, str)
    }
    return tuple(
        tuple((scoped.factor.expr, scoped.reduced) for scoped in product.factors)
        for term in model_matrix(terms, stand_ins, 1)[1].structure
        for product in term.scoped_terms
    )


def _widths(values: Any) -> tuple[int, int]:
    """How many columns a factor has, in full and beside an intercept."""
    metadata = values.__formulaic_metadata__
    width = len(values) if isinstance(values, dict) else math.prod(np.shape(values)[1:])
    if metadata.kind.value == "categorical":
        # Only the encoder of C() or hashed() knows these arguments, and it builds dense columns.
        given = inspect.getclosurevars(metadata.encoder).nonlocals if metadata.encoder else {}
        levels, coding = given.get("levels"), given.get("contrasts")
        levels = pd.Categorical(values.__wrapped__).categories if levels is None else levels
        width = levels if isinstance(levels, int) else len(levels)
        if not (coding is None or isinstance(coding, Contrasts | type)):
            coding = CustomContrasts(coding)
        if isinstance(coding, CustomContrasts):
            return coding.contrasts.shape[1], coding.contrasts.shape[1]
    return width, max(width - 1, 0)
