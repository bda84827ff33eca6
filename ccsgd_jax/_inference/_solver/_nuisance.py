"""An error covariance that is estimated from replicates, and what that does to a fit."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ccsgd_jax._inference._solver._equations import Equations
from ccsgd_jax._inference._solver._root import Root

_NUDGE = 1e-6


@dataclasses.dataclass(frozen=True)
class Pooled:
    """One reading's error covariance `root @ root.T`, estimated from all rows' replicates.

    Attributes:
        counts: how many whole readings each row has.
        deviations: each reading's distance from its row's mean, in units of `root`.
    """

    root: np.ndarray
    counts: np.ndarray
    deviations: np.ndarray

    @classmethod
    def of(cls, readings: np.ndarray) -> "Pooled":
        """`readings` has the shape (rows, readings, features), and NaN for what is missing."""
        whole = ~np.isnan(readings).any(axis=2, keepdims=True)
        counts = np.maximum(whole.sum(axis=(1, 2)), 1)
        means = np.where(whole, readings, 0).sum(axis=1, keepdims=True) / counts[:, None, None]
        deviations = np.where(whole, readings - means, 0)
        flat = deviations.reshape(-1, readings.shape[2])
        root = np.transpose(np.linalg.qr(flat, mode="r")) / np.sqrt((counts - 1).sum())
        lengths = np.maximum(np.linalg.norm(root, axis=1), np.finfo(float).tiny)
        whitening = np.linalg.pinv(root / lengths[:, None], 1e-7)
        return cls(root, counts, deviations / lengths @ whitening.T)

    @property
    def covariance(self) -> np.ndarray:
        return self.root @ self.root.T

    def nudges(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """For each free entry: every row's influence on it, and the covariance with it nudged."""
        freedom = self.counts - 1
        for a, b in zip(*np.triu_indices(len(self.root)), strict=True):
            nudged = np.eye(len(self.root))
            nudged[a, b] = nudged[b, a] = nudged[a, b] + _NUDGE
            products = (self.deviations[..., a] * self.deviations[..., b]).sum(axis=1)
            influence = (products - freedom * products.sum() / freedom.sum()) / freedom.mean()
            yield influence, self.root @ nudged @ self.root.T


class Nuisance(NamedTuple):
    """The effect of k estimated entries of a covariance on the scores of p parameters.

    Attributes:
        influences: each row's influence on the entries, (n, k).
        derivatives: of the mean score by the entries, (k, p).
        bias: a χ² statistic on p degrees of freedom for the bias that comes from pooling.
    """

    influences: np.ndarray
    derivatives: np.ndarray
    bias: float


def nuisance(root: Root, nudged: Iterable[tuple[np.ndarray, Equations]]) -> Nuisance | None:
    """Takes each entry's influences, and the equations with that entry nudged.

    To first order, pooling's bias is the covariance over rows between a score's sensitivity to
    the error variance and the row's own estimate of that variance.
    """

    def scores(equations: Equations) -> np.ndarray:
        table = np.empty((equations.rows, len(root.theta)))
        for index, part in equations.scores(root.theta, root.naive.basis):
            table[index] = part
        return table

    influences: list[np.ndarray] = []
    derivatives = []
    for influence, equations in nudged:
        if not influences:
            before = scores(root.equations)
            bias = np.zeros_like(before)
        sensitivity = (scores(equations) - before) / _NUDGE
        influences.append(influence)
        derivatives.append(sensitivity.mean(axis=0))
        bias += (sensitivity - derivatives[-1]) * influence[:, None]
    if not influences:
        return None
    rounding = 1e-6 * np.vdot(before, before) * np.eye(len(root.theta))
    total = bias.sum(axis=0)
    statistic = total @ np.linalg.lstsq(bias.T @ bias + rounding, total)[0]
    return Nuisance(np.column_stack(influences), np.array(derivatives), float(statistic))
