"""Estimating equations in closed form, for noise that enters the design linearly.

They run in NumPy, so nothing is compiled.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ccsgd_jax._inference._glm._exponents import Covariances, Sources
from ccsgd_jax._inference._glm._families import Family, Score, ScoreFn
from ccsgd_jax._inference._solver import Evaluation

_CHUNK_ROWS = 10_240


class Sample(NamedTuple):
    """The rows of a model."""

    design: np.ndarray
    response: np.ndarray
    offset: np.ndarray | None
    weights: np.ndarray | None

    def chunks(self) -> Iterator[slice]:
        rows = len(self.design)
        return (slice(i, min(i + _CHUNK_ROWS, rows)) for i in range(0, rows, _CHUNK_ROWS))

    def predictor(self, theta: np.ndarray, rows: slice) -> np.ndarray:
        eta = self.design[rows] @ theta
        return eta if self.offset is None else eta + self.offset[rows]

    def weighted(self, parts: tuple[Any, ...], rows: slice) -> tuple[Any, ...]:
        return parts if self.weights is None else tuple(p * self.weights[rows] for p in parts)


@dataclasses.dataclass(frozen=True)
class LinearEquations:
    """The ordinary score at share 0, and `score` beyond it."""

    sample: Sample
    family: Family
    score: ScoreFn | None = None
    noise: Covariances | Sources | None = None

    @property
    def rows(self) -> int:
        return len(self.sample.design)

    def evaluate(self, theta: np.ndarray, share: float, basis: np.ndarray) -> Evaluation:
        sums: list[Any] = [0.0] * 4
        with np.errstate(all="ignore"):  # The solver rejects a step that overflows.
            for rows in self.sample.chunks():
                if share:
                    loss, (scores, jacobian) = 0.0, self._corrected(theta, share, basis, rows)
                else:
                    loss, scores, jacobian = self._ordinary(theta, basis, rows)
                parts = (loss, scores.sum(axis=1), jacobian, _gram(scores))
                sums = [total + part for total, part in zip(sums, parts, strict=True)]
        return Evaluation(*(total / self.rows for total in sums))

    def scores(self, theta: np.ndarray, basis: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        for rows in self.sample.chunks():
            with np.errstate(over="ignore"):
                scores = self._corrected(theta, 1.0, basis, rows)[0]
            yield np.arange(rows.start, rows.stop), scores.T

    def coefficients(self, theta: np.ndarray, share: float, rows: slice) -> Score:
        """The unweighted a and b of each row."""
        assert self.score is not None and self.noise is not None
        s = self.noise.spread(theta, share).value @ self._factors(rows)
        return self.score(self.sample.predictor(theta, rows), s, self.sample.response[rows])

    def _factors(self, rows: slice) -> np.ndarray:
        assert self.noise is not None
        return self.noise.factors[:, rows] if len(self.noise.factors) > 1 else self.noise.factors

    def _ordinary(self, theta: np.ndarray, basis: np.ndarray, rows: slice) -> tuple[Any, ...]:
        parts = self.family.ordinary(self.sample.predictor(theta, rows), self.sample.response[rows])
        loss, slope, curvature = self.sample.weighted(parts, rows)
        x = basis.T @ self.sample.design[rows].T
        return loss.sum(), x * slope, (x * curvature) @ x.T

    def _corrected(
        self, theta: np.ndarray, share: float, basis: np.ndarray, rows: slice
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scores as columns, and the sum of their Jacobians."""
        assert self.noise is not None
        c = Score(*self.sample.weighted(self.coefficients(theta, share, rows), rows))
        x = basis.T @ self.sample.design[rows].T
        f = np.broadcast_to(self._factors(rows), (len(self.noise.factors), x.shape[1]))
        spread = self.noise.spread(theta, share)
        pull = basis.T @ spread.pull.T  # Ωβ is pull @ f.
        fb = f * c.b
        by_eta = (x * c.a_eta) @ x.T + pull @ ((f * c.b_eta) @ x.T)
        by_s = x @ (f * c.a_s).T + pull @ ((f * c.b_s) @ np.ascontiguousarray(f).T)
        direct = basis.T @ spread.curvature(fb.sum(axis=1)) @ basis
        return x * c.a + pull @ fb, by_eta + 2 * by_s @ pull.T + direct


def _gram(columns: np.ndarray) -> np.ndarray:
    return columns @ columns.T
