"""A model formula: its terms, their factors, and the names that those read."""

import ast
import builtins
import copy
import dataclasses
import functools
import inspect
import keyword
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import formulaic
import numpy as np
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_eval

from ccsgd_jax._inference._glm._columns import not_among

# Each term is a product of numbers and of factors, which are given by name.
Products = tuple[tuple[str | float, ...], ...]

_STRING_OR_BACKTICKS = re.compile(r""""(?:\\.|[^"])*"|'(?:\\.|[^'])*'|`([^`]*)`""")
_ALIAS = re.compile(r"_hex_([0-9a-f]*)_")


class Factor(NamedTuple):
    """Python code, or none for a bare column, and the names that it reads and calls.

    Of its `values`, the `unlagged` are read outside lag(), the `categorical` are the argument of
    C(), and the `computed` are read by any other code.
    """

    name: str
    code: str
    values: frozenset[str]
    unlagged: frozenset[str]
    computed: frozenset[str] = frozenset()
    categorical: frozenset[str] = frozenset()
    functions: frozenset[str] = frozenset()

    def run(self, columns: Mapping[str, Any], scope: dict[str, Any], state: dict[str, Any]) -> Any:
        read = {_alias(name): columns[name] for name in self.values if name in columns}
        if not self.code:
            return read.popitem()[1]
        names = TRANSFORMS | {"Q": columns.__getitem__} | scope | read
        return stateful_eval(self.code, names, None, state, None)


@dataclasses.dataclass(frozen=True)
class Formula:
    """`response ~ terms + offsets`, and copies of the caller's names that it uses."""

    response: Products
    terms: Products
    offsets: Products
    factors: dict[str, Factor]
    context: dict[str, Any]

    @classmethod
    def parse(cls, text: str, columns: list[str], rows: int, scope: Mapping[str, Any]) -> "Formula":
        """`scope` may supply functions and constants, but not data: a typo would find them."""
        available = tuple(columns) if "." in str(text) else ()
        response, terms, offsets, factors = _parse(text, available, callable(scope.get("offset")))
        context = {}
        for factor in factors:
            for name in sorted(factor.values.difference(columns) | factor.functions):
                value, called = scope.get(name), name in factor.functions
                usable = callable(value) or inspect.ismodule(value)
                usable |= not called and name in scope and not _is_column(value, rows)
                if factor.code and usable and value is not TRANSFORMS.get(name, ...):
                    context[name] = _copied(value)
                elif not (factor.code and (name in TRANSFORMS or hasattr(builtins, name))):
                    if called:
                        raise ValueError(f"The formula calls {name}, which is not defined.")
                    raise ValueError(f"The formula names {name!r}, {not_among(name, columns)}")
        return cls(response, terms, offsets, {factor.name: factor for factor in factors}, context)

    def factors_of(self, terms: Products) -> list[Factor]:
        names = dict.fromkeys(name for term in terms for name in term if isinstance(name, str))
        return [self.factors[name] for name in names]


@functools.lru_cache(maxsize=256)
def _parse(
    text: str, columns: tuple[str, ...], callers_offset: bool
) -> tuple[Products, Products, Products, tuple[Factor, ...]]:
    try:
        code = _STRING_OR_BACKTICKS.sub(lambda m: f" {_alias(m[1])} " if m[1] else m[0], str(text))
        for token in reversed(list[Any](tokenize(code))):
            start, name = token.source_start, token.token
            if token.kind.value == "name" and name != ".":  # Such as Sepal.Length.
                code = code[:start] + _alias(name) + code[start + len(name) :]
        parsed: Any = formulaic.Formula(
            code, _context={"__formulaic_variables_available__": list(map(_alias, columns))}
        )
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            "The formula cannot be read. Put names with spaces or signs in `backticks`.\n"
            + _unalias(str(error), "`")
        ) from None
    sides: Any = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if not all(isinstance(side, formulaic.SimpleFormula) and len(side) for side in sides):
        raise ValueError(f"The formula must have the form 'response ~ terms', but is {text!r}.")

    kinds = {f.expr: f.eval_method.value for side in sides for term in side for f in term.factors}
    factors = {expr: _read_code(expr) for expr, kind in kinds.items() if kind == "python"}
    taken = {factor.name for factor in factors.values()} | {"Intercept" for e in kinds if e == "1"}
    for expr in (expr for expr, kind in kinds.items() if kind == "lookup"):
        name = _unalias(expr)
        read = frozenset([name])
        factors[expr] = Factor(f"`{name}`" if name in taken else name, "", read, read)

    def product(term: Any) -> tuple[str | float, ...]:
        exprs = (factor.expr for factor in term.factors)
        return tuple(factors[expr].name if expr in factors else float(expr) for expr in exprs)

    response, terms = ([product(term) for term in side] for side in sides)
    offsets = []
    for expr, factor in factors.items():
        if "offset" in factor.functions and not callers_offset:
            holding = [term for term in response + terms if factor.name in term]
            alone = [term for term in terms if term == (factor.name,)]
            match ast.parse(expr, mode="eval").body:
                case ast.Call(ast.Name("offset"), [inner], []) if holding == alone:
                    factors[expr] = _read_code(ast.unparse(inner))._replace(name=factor.name)
                    offsets += holding
                case _:
                    raise ValueError(
                        f"offset() must be a term of its own, but is part of {label(holding[-1])}. "
                        "Write any product inside it, as in offset(a * b)."
                    )
    terms = [term for term in terms if term not in offsets]
    if not terms:
        raise ValueError(f"The formula {text!r} has nothing to estimate. Add a term.")
    return tuple(response), tuple(terms), tuple(offsets), tuple(factors.values())


def label(term: tuple[str | float, ...]) -> str:
    return ":".join(part if isinstance(part, str) else f"{part:g}" for part in term)


def _read_code(code: str) -> Factor:
    tree = ast.parse(code, mode="eval")
    nodes = list(ast.walk(tree))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}

    def name(node: ast.AST) -> str | None:
        match node:
            case ast.Name(identifier) if identifier not in local:
                return _unalias(identifier)
            case ast.Call(ast.Name("Q"), [ast.Constant(str(quoted))]):
                return quoted
        return None

    calls = [node for node in nodes if isinstance(node, ast.Call)]
    owners = [node.value for node in nodes if isinstance(node, ast.Attribute)]
    called = {call.func for call in calls} | {n for n in owners if name(n) in ("np", "contr")}
    values = set(nodes) - called
    lagged = {node for call in calls if name(call.func) == "lag" for node in ast.walk(call)}
    categorical = {call.args[0] for call in calls if name(call.func) == "C" and call.args}
    uses = values, values - lagged, values - categorical, categorical, called
    names = [frozenset(filter(None, map(name, use))) for use in uses]
    # Formulaic keeps the state of only one of several equal calls, so `**{}` tells them apart.
    texts = [ast.unparse(call) for call in calls]
    for j, call in enumerate(calls):
        call.keywords += [ast.keyword(None, ast.Dict([], []))] * texts[:j].count(texts[j])
    return Factor(_unalias(code, "`"), ast.unparse(tree), *names)


def _alias(name: str) -> str:
    """An identifier. Formulaic takes the column `1` for the intercept, and `a b` for a_b."""
    plain = name.isidentifier() and not keyword.iskeyword(name)
    return name if plain else f"_hex_{name.encode().hex()}_"


def _unalias(code: str, quote: str = "") -> str:
    return _ALIAS.sub(lambda match: quote + bytes.fromhex(match[1]).decode() + quote, code)


def _is_column(value: Any, rows: int) -> bool:
    return (isinstance(value, list) or hasattr(value, "__array__")) and np.shape(value)[:1] == (
        rows,
    )


def _copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # A module, or an object that holds a resource.
        return value
