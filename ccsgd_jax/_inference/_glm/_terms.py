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
from formulaic import FactorValues
from formulaic.transforms import TRANSFORMS, stateful_transform

from ccsgd_jax._continuation import Kind, NotAnalyticError
from ccsgd_jax._correction import NoisyLoss, read_batch
from ccsgd_jax._data import agree
from ccsgd_jax._inference._glm._design import Design
from ccsgd_jax._inference._glm._factors import stacked
from ccsgd_jax._inference._glm._formula import Factor


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Evaluates the noisy factors of a formula with jax.numpy."""

    factors: dict[str, Factor]
    context: dict[str, Any]

    def __call__(self, name: str, columns: dict[str, Any], state: Any) -> jax.Array:
        scope = {key: _in_jax(value) for key, value in (TRANSFORMS | self.context).items()}
        scope["Q"] = self.context.get("Q", columns.__getitem__)
        return self.factors[name].run(columns, scope, dict(state[name]))


class Terms:
    """The noisy factors of a design."""

    def __init__(self, design: Design) -> None:
        self.design, formula = design, design.model.formula
        self.noisy = {name for block in design.blocks for name in block.columns}
        self.factors = {key: f for key, f in formula.factors.items() if f.values & self.noisy}
        self.evaluator = Evaluator(self.factors, formula.context)

    @functools.cached_property
    def linear(self) -> bool:
        """Whether every column is affine in the noisy ones. Refuses what cannot be corrected."""
        affine = [self._is_affine(factor) for factor in self.factors.values() if factor.code]
        return all(affine) and all(len(self.factors.keys() & p) <= 1 for p in self.design.parts)

    @property
    def constants(self) -> tuple[dict[str, np.ndarray], Any]:
        """The clean columns that the noisy factors read, and the state of their transforms."""
        clean = {name: c for f in self.factors.values() for name, c in self._clean(f).items()}
        return clean, {name: self.design.model.state[name] for name in self.factors}

    def clean_parts(self) -> tuple[np.ndarray, list[list[tuple[str, int]]]]:
        """The design with 1 for each noisy factor, and each column's (factor, part of it)."""
        ones, changed = np.ones(len(self.design.sample.design)), {}
        for name in self.factors:
            values = self.design.values[name]
            filled = dict.fromkeys(values, ones) if isinstance(values, dict) else ones
            changed[name] = FactorValues(filled, metadata=values.__formulaic_metadata__)
        recipe = [[item for item in p.items() if item[0] in changed] for p in self.design.parts]
        matrix = self.design.sample.design.copy()
        matrix[:, list(map(bool, recipe))] = self.design.with_values(changed)
        return matrix, recipe

    def _clean(self, factor: Factor, rows: slice = slice(None)) -> dict[str, np.ndarray]:
        columns = self.design.source.kept(factor, rows)
        clean = [name for name in columns.keys() - self.noisy if columns[name].dtype.kind in "biuf"]
        return {name: columns[name].to_numpy().copy() for name in clean}

    def _is_affine(self, factor: Factor) -> bool:
        self._refuse_row_mixing(factor)
        first, state = self.design.source.kept(factor, slice(3)), self.design.model.state
        noisy = {name: column.to_numpy() for name, column in first.items() if name in self.noisy}
        clean = self._clean(factor, slice(3))

        def total(scale: jax.Array, noisy: dict[str, Any], clean: dict[str, Any]) -> jax.Array:
            return jnp.sum(scale * self.evaluator(factor.name, noisy | clean, state))

        try:
            with jax.enable_x64(True):
                traced = NoisyLoss(total, np.ones(()), read_batch(1.0, noisy, (clean,)))
        except NotAnalyticError as error:
            raise NotAnalyticError(f"The term {factor.name} cannot be corrected. {error}") from None
        except Exception as error:  # The factor is the user's code.
            raise NotAnalyticError(
                f"The term {factor.name} cannot be corrected, because jax.numpy cannot evaluate it "
                "on a noisy column. Use arithmetic, center, scale, poly, or smooth functions such "
                "as np.exp and np.sin; splines and categories of a noisy column have kinks."
            ) from error
        return traced.kind == Kind.POLYNOMIAL and traced.degree <= 1

    def _refuse_row_mixing(self, factor: Factor) -> None:
        source, count = self.design.source, len(self.design.sample.design)
        rows = slice(count // 2, None, max(count // 200, 1))
        alone = stacked(source.evaluate(factor, source.kept(factor, rows))[0])
        together = stacked(self.design.values[factor.name])[:, rows]
        if np.isnan(alone).any() or not agree(
            together, alone, np.ptp(together) + 1e-3 * abs(together)
        ):
            raise ValueError(
                f"The term {factor.name} mixes the rows of a noisy column. To centre or scale it, "
                "use center(), scale() or a number."
            )


@dataclasses.dataclass(frozen=True)
class TermsLoss:
    """A family's entire loss, as a function of the coefficients and the noisy blocks."""

    evaluator: Evaluator
    blocks: list[tuple[str, ...]]
    recipe: list[list[tuple[str, int]]]
    entire: Any

    def __call__(self, beta: jax.Array, blocks: list[jax.Array], data: dict[str, Any]) -> jax.Array:
        columns = dict(data["clean"])
        for names, block in zip(self.blocks, blocks, strict=True):
            columns |= zip(names, block.reshape(len(block), -1).T, strict=True)
        values = {e: self.evaluator(e, columns, data["state"]) for e in self.evaluator.factors}
        eta = data["offset"] + data["parts"] @ (beta * np.array([not r for r in self.recipe]))
        for j, factors in enumerate(self.recipe):
            if factors:
                parts = (values[e].reshape(len(eta), -1)[:, k] for e, k in factors)
                eta += functools.reduce(jnp.multiply, parts, beta[j] * data["parts"][:, j])
        return data["weights"] * self.entire(eta, data["y"])


def _in_jax(value: Any) -> Any:
    for name, twin in _TWINS.items():
        if value is TRANSFORMS[name]:
            return twin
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


_TWINS = {"np": jnp, "poly": _poly} | dict.fromkeys(
    ["center", "scale", "standardize"], _standardise
)
