"""The weights of `curve_fit`: the inverse variance of each point's residual.

A weight that depended on a point's own measured x would be correlated with its error, and bias
the fit. So the curve's squared slope is averaged over all points that have error.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ccsgd_jax._data import Arrays, BoundLoss, Compiled, Dataset, agree, chunk_size, chunks
from ccsgd_jax._inference._solver import Evaluation

_POINTS_INTERACT = (
    "The value of f at one point depends on the other points, as with x.mean(), x[0] or cumsum. "
    "Compute such a number beforehand, and use it in f as a constant."
)


class Tangent(NamedTuple):
    """The curve at the measured points, and its derivatives by the parameters and by x."""

    values: np.ndarray
    by_params: np.ndarray
    by_inputs: np.ndarray

    def propagated(self, covariances: np.ndarray) -> np.ndarray:
        """The variance that x's error adds to each residual."""
        # A point without error may sit where the slope is infinite, as 0 does for a square root.
        noisy = np.diagonal(covariances, axis1=1, axis2=2) > 0
        counts = np.maximum(noisy.mean(axis=0) * len(self.values), 1)
        scaled = np.where(noisy, self.by_inputs, 0) / np.sqrt(counts)
        slopes = scaled.T @ scaled
        return np.broadcast_to(np.tensordot(covariances, slopes), self.values.shape)

    def leverages(self, weights: np.ndarray, free: np.ndarray) -> np.ndarray:
        """The share of each point's residual that the fit absorbs."""
        q = np.linalg.qr(np.sqrt(weights)[:, None] * self.by_params[:, free]).Q
        return np.minimum(np.einsum("ij,ij->i", q, q), 0.99)


def tangent(curve: BoundLoss, data: Dataset, theta: np.ndarray) -> Tangent:
    """`curve` has the model itself in the place of a loss."""
    program, size = Compiled(_tangent, curve, small=True), chunk_size(64 * len(theta))
    parts = [program(theta, chunk, data.shared) for _, chunk in chunks(data, size)]
    table = np.concatenate(parts)[: data.size]
    together, values, by_params, by_inputs = np.split(table, [1, 2, 2 + len(theta)], axis=1)
    # Rounding is measured against the model's terms, which may nearly cancel.
    with np.errstate(all="ignore"):
        size = np.abs(values).max() + np.abs(by_params).max(axis=0) @ np.abs(theta)
    if not agree(together, values, size):
        raise ValueError(_POINTS_INTERACT)
    return Tangent(values[:, 0], by_params, by_inputs)


def _tangent(curve: BoundLoss, theta: jax.Array, chunk: Arrays, shared: Arrays) -> jax.Array:
    def point(x: jax.Array) -> jax.Array:
        at = jax.value_and_grad(lambda theta, x: curve.loss_fn(theta, x[None])[0], (0, 1))
        value, (by_params, by_inputs) = at(theta, x)
        return jax.numpy.hstack([value, by_params, by_inputs])

    seen = curve.layout.merge(chunk, shared).observed()
    return jax.numpy.column_stack([curve.loss_fn(theta, seen), jax.vmap(point)(seen)])


class Weighting(NamedTuple):
    """New weights, the scatter SD in them, and the leverages under the old weights."""

    weights: np.ndarray
    scatter: float
    leverages: np.ndarray


class Variances(NamedTuple):
    """The stated errors: y's variances, x's covariances, and the scatter SD if it is fixed."""

    of_y: np.ndarray
    of_x: np.ndarray
    scatter: float | None

    def reweigh(
        self,
        at: Tangent,
        free: np.ndarray,
        weights: np.ndarray,
        y: np.ndarray,
        squares: np.ndarray | None = None,
    ) -> Weighting:
        """`squares` are the corrected squared residuals, once there is a corrected fit."""
        propagated, leverages = at.propagated(self.of_x), at.leverages(weights, free)
        observed = (y - at.values) ** 2 if squares is None else squares + propagated
        scatter = self.scatter
        if scatter is None:
            squares, dof = observed / (1 - leverages) - propagated, len(y) - len(free)
            scatter = _scatter_variance(squares, self.of_y, propagated, dof) ** 0.5
        total = self.of_y + scatter**2 + propagated
        return Weighting(inverse_variances(total), float(scatter), leverages)


def _scatter_variance(
    squares: np.ndarray, known: np.ndarray, propagated: np.ndarray, dof: int
) -> float:
    """The τ² ≥ 0 that solves Σ w² (squares − known − τ²) = 0, with w = 1 / (τ² + other variance).

    `squares` estimate the squared residuals at the true x, and `known` is y's error variance.
    It is 0 if the stated errors pass the χ² test: a noisy τ² would only spoil good weights.
    """
    from scipy.optimize import brentq
    from scipy.special import chdtrc

    excess, other = squares - known, known + propagated
    largest = excess.max()
    if largest <= 0 or (known.all() and chdtrc(dof, dof * (1 + np.mean(excess / other))) > 0.05):
        return 0.0

    def balance(share: float) -> float:
        variance = other / largest + share
        return np.average(excess / largest - share, weights=(variance.min() / variance) ** 2)

    # Points with no other variance would pin τ² to their own residuals as it nears 0.
    grid = 4.0 ** -np.arange(24)
    below = next((share for share in grid if balance(share) >= 0), None)
    if below is None:
        return 0.0
    return float(
        largest * (1.0 if below == 1 else brentq(balance, below, 4 * below, xtol=1e-9 * below))
    )


def inverse_variances(variances: np.ndarray) -> np.ndarray:
    """Weights with a mean of 1. A point without any variance counts as the most precise other."""
    positive = variances[variances > 0]
    if not len(positive):
        return np.ones(len(variances))
    weights = positive.min() / np.maximum(variances, positive.min())
    return weights / weights.mean()


@dataclasses.dataclass(frozen=True)
class LeastSquares:
    """The uncorrected equations with the Gauss-Newton Hessian, which is safer from a far start."""

    model: Callable[[np.ndarray], Tangent]
    y: np.ndarray
    weights: np.ndarray

    @property
    def rows(self) -> int:
        return len(self.y)

    @np.errstate(all="ignore")  # The solver rejects a step that overflows.
    def evaluate(self, theta: np.ndarray, share: float, basis: np.ndarray) -> Evaluation:
        at, root = self.model(theta), np.sqrt(self.weights / self.rows)
        residuals, slopes = root * (at.values - self.y), root[:, None] * at.by_params @ basis
        scores = residuals[:, None] * slopes
        meat = self.rows * scores.T @ scores
        return Evaluation(residuals @ residuals / 2, scores.sum(axis=0), slopes.T @ slopes, meat)
