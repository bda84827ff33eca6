"""The design as a JAX function of the noisy columns.

Each column of a design is a product of factors. Those that read a noisy column are evaluated again
with jax.numpy, and the product of the others is data.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.materializers import PandasMaterializer
from formulaic.transforms import TRANSFORMS, stateful_transform
from formulaic.utils.layered_mapping import LayeredMapping
from formulaic.utils.stateful_transforms import stateful_eval

from ccsgd_jax._continuation import Kind, NotAnalyticError
from ccsgd_jax._correction import NoisyLoss, read_batch
from ccsgd_jax._inference._glm._design import Design
from ccsgd_jax._inference._glm._formula import is_offset, reads


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Evaluates the noisy factors of a formula with jax.numpy."""

    factors: dict[str, Any]
    context: dict[str, Any]

    def __call__(self, expr: str, columns: dict[str, Any], state: Any) -> jax.Array:
        if self.factors[expr].eval_method.value == "lookup":
            return columns[expr]
        scope = {name: _in_jax(value) for name, value in (TRANSFORMS | self.context).items()}
        scope |= _STATEFUL | {"Q": columns.__getitem__}
        return stateful_eval(expr, LayeredMapping(columns, scope), None, dict(state), None)


class Terms:
    """Which noisy factors each column of the design holds."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self.noisy = {name for block in design.blocks for name in block.columns}
        self.terms = {
            column: part.term for part in design.model.spec.structure for column in part.columns
        }
        self.factors = {
            column: [factor for factor in term.factors if reads(factor).values & self.noisy]
            for column, term in self.terms.items()
        }
        self.distinct = {factor.expr: factor for found in self.factors.values() for factor in found}
        self.evaluator = Evaluator(self.distinct, design.model.formula.context)
        for column, factors in self.factors.items():
            if factors and is_offset(column):
                raise ValueError(f"{column} reads a noisy column. An offset must be free of error.")

    @functools.cached_property
    def linear(self) -> bool:
        """Whether every column is affine in the noisy ones. Refuses what cannot be corrected."""
        coded = [f for f in self.distinct.values() if f.eval_method.value == "python"]
        affine = [self._is_affine(factor) for factor in coded]
        return all(affine) and all(len(found) <= 1 for found in self.factors.values())

    @functools.cached_property
    def constants(self) -> tuple[dict[str, np.ndarray], Any]:
        """The clean columns that the noisy factors read, and the state of their transforms."""
        frame, state = self.design.frame, self.design.model.spec.transform_state
        names = {name for factor in self.distinct.values() for name in reads(factor).values}
        clean = (names - self.noisy).intersection(frame.select_dtypes(float).columns)
        return {name: frame[name].to_numpy() for name in sorted(clean)}, dict(state)

    def clean_parts(self) -> tuple[np.ndarray, list[list[tuple[str, int | None]]]]:
        """The design with 1 for each noisy factor, and each column's (factor, part of it)."""
        model = self.design.model
        materializer = PandasMaterializer(self.design.frame, model.formula.context)
        materializer.get_model_matrix(model.spec)
        labels = {}
        for expr in self.distinct:
            factor = materializer.factor_cache[expr]
            ones = np.ones(np.shape(factor.values))
            labels[expr] = ones.ndim > 1 and (factor.metadata.column_names or range(ones.shape[1]))
            materializer.factor_cache[expr] = factor.replace(
                values=FactorValues(ones, metadata=factor.metadata)
            )
        materializer.encoded_cache.clear()
        matrix = np.asarray(materializer.get_model_matrix(model.spec), dtype=float)

        def part(expr: str, column: str) -> int | None:
            found = (
                j for j, label in enumerate(labels[expr] or ()) if f"{expr}[{label}]" in column
            )
            return next(found, None)

        recipe = [
            [(f.expr, part(f.expr, name)) for f in self.factors[name]] for name in model.names
        ]
        return matrix[:, [not is_offset(name) for name in model.spec.column_names]], recipe

    def _is_affine(self, factor: Any) -> bool:
        clean, state = self.constants
        noisy = {name: self.design.frame[name].to_numpy()[:3] for name in self.noisy}
        clean = {name: values[:3] for name, values in clean.items()}

        def total(scale: jax.Array, noisy: dict[str, Any], clean: dict[str, Any]) -> jax.Array:
            return jnp.sum(scale * self.evaluator(factor.expr, noisy | clean, state))

        try:
            with jax.enable_x64(True):
                problem = NoisyLoss(total, np.ones(()), read_batch(1.0, noisy, (clean,)))
        except NotAnalyticError as error:
            raise NotAnalyticError(f"The term {factor.expr} cannot be corrected. {error}") from None
        except Exception as error:  # The factor is the user's code.
            raise NotAnalyticError(
                f"The term {factor.expr} cannot be corrected, because jax.numpy cannot evaluate it "
                "on a noisy column. Use arithmetic, center, scale, poly, or smooth functions such "
                "as np.exp and np.sin; splines and categories of a noisy column have kinks."
            ) from error
        self._refuse_row_mixing(factor)
        return problem.kind == Kind.POLYNOMIAL and problem.degree <= 1

    def _refuse_row_mixing(self, factor: Any) -> None:
        model, frame = self.design.model, self.design.frame
        columns = [j for j, name in enumerate(model.names) if factor in self.factors[name]]
        positions = [model.spec.column_names.index(model.names[j]) for j in columns]
        rows = slice(len(frame) // 2, None, max(len(frame) // 200, 1))
        alone = np.asarray(model.formula.matrix(model.spec, pd.DataFrame(frame[rows])))[
            :, positions
        ]
        if not np.allclose(alone, self.design.sample.design[rows][:, columns], rtol=1e-9, atol=0):
            raise ValueError(
                f"The term {factor.expr} mixes the rows of a noisy column. To centre or scale it, "
                "use center(), scale() or a number."
            )


@dataclasses.dataclass(frozen=True)
class TermsLoss:
    """A family's entire loss, as a function of the coefficients and the noisy blocks."""

    evaluator: Evaluator
    blocks: list[tuple[str, ...]]
    recipe: list[list[tuple[str, int | None]]]
    entire: Any

    def __call__(self, beta: jax.Array, blocks: list[jax.Array], data: dict[str, Any]) -> jax.Array:
        columns = dict(data["clean"])
        for names, block in zip(self.blocks, blocks, strict=True):
            columns |= zip(names, block.reshape(len(block), -1).T, strict=True)
        values = {e: self.evaluator(e, columns, data["state"]) for e in self.evaluator.factors}
        eta = data["offset"] + data["parts"] @ (beta * np.array([not r for r in self.recipe]))
        for j, factors in enumerate(self.recipe):
            if factors:
                parts = (values[e] if k is None else values[e][:, k] for e, k in factors)
                eta += functools.reduce(jnp.multiply, parts, beta[j] * data["parts"][:, j])
        return data["weights"] * self.entire(eta, data["y"])


def _in_jax(value: Any) -> Any:
    if value is np:
        return jnp
    return getattr(jnp, value.__name__, value) if isinstance(value, np.ufunc) else value


@stateful_transform
def _standardise(x: Any, *_: Any, _state: Any = None, **__: Any) -> Any:
    x = x if _state["center"] is None else x - _state["center"]
    return x if _state["scale"] is None else x / _state["scale"]


@stateful_transform
def _poly(x: Any, degree: int = 1, raw: bool = False, _state: Any = None) -> Any:
    """The three-term recurrence of the orthogonal polynomials, with the sample's coefficients."""
    if raw:
        return jnp.stack([x**k for k in range(1, degree + 1)], axis=1)
    centres, norms = _state["alpha"], _state["norms2"]
    monic = [jnp.ones_like(x), x - centres[0]]
    for k in range(1, degree):
        monic.append((x - centres[k]) * monic[k] - norms[k] / norms[k - 1] * monic[k - 1])
    return jnp.stack([monic[k] / jnp.sqrt(norms[k]) for k in range(1, degree + 1)], axis=1)


_STATEFUL = dict.fromkeys(["center", "scale", "standardize"], _standardise) | {"poly": _poly}
