"""An error covariance that is estimated from replicates, and what that does to a fit."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ccsgd_jax._inference._solver._equations import Equations
from ccsgd_jax._inference._solver._root import Root
from ccsgd_jax.noise import Pooled

_NUDGE = 1e-6


def nudges(pooled: Pooled) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each free entry: every row's influence on it, and the covariance with it nudged."""
    root, freedom = pooled.root, pooled.freedom[:, 0]
    lengths = np.maximum(np.linalg.norm(root, axis=1), np.finfo(float).tiny)
    whitened = pooled.residuals / lengths @ np.linalg.pinv(root / lengths[:, None], 1e-7).T
    for a, b in zip(*np.triu_indices(len(root)), strict=True):
        nudged = np.eye(len(root))
        nudged[a, b] = nudged[b, a] = nudged[a, b] + _NUDGE
        products = (whitened[..., a] * whitened[..., b]).sum(axis=1)
        influence = (products - freedom * products.sum() / freedom.sum()) / freedom.mean()
        yield influence, root @ nudged @ root.T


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
