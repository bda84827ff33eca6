"""A model formula: which columns it reads, and its design matrix."""

import ast
import builtins
import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names

from ccsgd_jax._inference._glm._columns import not_among


class Reads(NamedTuple):
    """The names in one factor: as values, as functions, and as the argument of C()."""

    values: frozenset[str]
    functions: frozenset[str] = frozenset()
    categorical: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class Formula:
    """`response ~ terms`, with the columns that each side reads and the other names it needs."""

    response: Any
    terms: Any
    response_columns: list[str]
    term_columns: list[str]
    categorical: frozenset[str]
    context: dict[str, Any]

    @classmethod
    def parse(cls, text: str, columns: list[str], rows: int, scope: Mapping[str, Any]) -> "Formula":
        """`scope` may supply functions and constants, but not data: a typo would find them."""
        sides = _parse(text, tuple(columns) if "." in str(text) else ())
        context: dict[str, Any] = {"offset": np.asarray}
        used: list[dict[str, None]] = [{}, {}]
        categorical: set[str] = set()
        for side, found in zip(sides, used, strict=True):
            for factor in (factor for term in side for factor in term.factors):
                names = reads(factor)
                categorical |= names.categorical
                found.update(dict.fromkeys(sorted(names.values.intersection(columns))))
                for name in names.values.difference(columns) | names.functions:
                    code = factor.eval_method.value == "python"
                    if name in names.functions and (name in TRANSFORMS or name == "offset"):
                        continue
                    if code and name in scope and not _is_column(scope[name], rows):
                        context[name] = scope[name]
                    elif not (code and (name in TRANSFORMS or hasattr(builtins, name))):
                        if name in names.functions:
                            raise ValueError(f"The formula calls {name}, which is not defined.")
                        raise ValueError(f"The formula names {name!r}, {not_among(name, columns)}")
        return cls(*sides, list(used[0]), list(used[1]), frozenset(categorical), context)

    def matrix(self, spec: Any, frame: pd.DataFrame) -> Any:
        """Evaluate one side of the formula, or the specification that a fit left behind."""
        options = {"output": "numpy", "na_action": "ignore"}
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("error", DataMismatchWarning)
            try:
                return spec.get_model_matrix(frame, context=self.context, **options)
            except DataMismatchWarning as error:
                raise ValueError(f"A category is not among the model's levels. {error}") from None
            except FormulaicError as error:
                raise ValueError(f"The formula cannot be evaluated. {error}") from error


def is_offset(column: str) -> bool:
    return column.startswith("offset(")


def reads(factor: Any) -> Reads:
    if factor.eval_method.value == "python":
        return _reads(factor.expr)
    return Reads(frozenset([factor.expr] if factor.eval_method.value == "lookup" else []))


@functools.lru_cache(maxsize=1024)
def _reads(code: str) -> Reads:
    aliases: dict[str, str] = {}
    nodes = list(ast.walk(ast.parse(sanitize_variable_names(code, {}, aliases), mode="eval")))

    def name(node: ast.AST) -> str | None:
        match node:
            case ast.Name(identifier):
                return aliases.get(identifier, identifier)
            case ast.Call(ast.Name("Q"), [ast.Constant(str(quoted))]):
                return quoted
        return None

    calls = [node for node in nodes if isinstance(node, ast.Call)]
    called = [call.func for call in calls]
    owners = [node.value for node in nodes if isinstance(node, ast.Attribute)]
    called += [node for node in owners if name(node) in ("np", "contr")]
    values = (name(node) for node in nodes if node not in called)
    categorical = (name(call.args[0]) for call in calls if name(call.func) == "C" and call.args)
    return Reads(
        *(frozenset(filter(None, part)) for part in (values, map(name, called), categorical))
    )


@functools.lru_cache(maxsize=256)
def _parse(text: str, columns: tuple[str, ...]) -> tuple[Any, Any]:
    try:
        parsed: Any = formulaic.Formula(
            text, _context={"__formulaic_variables_available__": columns}
        )
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"The formula cannot be read. Put names with spaces or signs in `backticks`.\n{error}"
        ) from None
    sides = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if not all(isinstance(side, formulaic.SimpleFormula) and len(side) for side in sides):
        raise ValueError(f"The formula must have the form 'response ~ terms', but is {text!r}.")
    return sides


def _is_column(value: Any, rows: int) -> bool:
    return isinstance(value, list | np.ndarray | pd.Series) and np.shape(value)[:1] == (rows,)
