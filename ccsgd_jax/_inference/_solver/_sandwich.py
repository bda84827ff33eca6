"""The sandwich covariance of a root."""

from typing import NamedTuple

import numpy as np

from ccsgd_jax._inference._solver._newton import free_directions
from ccsgd_jax._inference._solver._nuisance import Nuisance
from ccsgd_jax._inference._solver._root import Root


class Uncertainty(NamedTuple):
    """A covariance `factor @ factor.T`, and the degrees of freedom of its intervals.

    The factor keeps the variance of a prediction accurate where parameters are nearly collinear.
    """

    factor: np.ndarray
    dof: int
    clusters: int | None


def sandwich(
    root: Root,
    codes: np.ndarray | None = None,
    *,
    inflation: np.ndarray | None = None,
    nuisance: Nuisance | None = None,
) -> Uncertainty:
    """J⁻¹ (Σ ψψᵀ / n²) J⁻ᵀ, with ψ summed within clusters.

    Args:
        root: the solution.
        codes: each row's cluster.
        inflation: factors on the rows' scores that replace the usual √(n / (n − p)).
        nuisance: the effect of estimating the noise from the same rows.
    """
    rows, basis = root.equations.rows, root.naive.basis
    free = free_directions(basis, root.box.touches(root.theta))
    clusters = None if codes is None else int(codes.max()) + 1
    meat = root.evaluation.meat
    if codes is not None or inflation is not None or nuisance is not None:
        meat, totals = np.zeros_like(meat), np.zeros((clusters or 0, len(basis)))
        for index, scores in root.equations.scores(root.evaluated_at, basis):
            if inflation is not None:
                scores = scores * inflation[index, None]
            if nuisance is not None:
                scores = scores + nuisance.influences[index] @ nuisance.derivatives
            if codes is None:
                meat += scores.T @ scores / rows
            else:
                np.add.at(totals, codes[index], scores)
        if clusters:
            meat = totals.T @ totals * clusters / (clusters - 1) * (rows - 1) / rows**2
    dof = rows - free.shape[1]
    variance = meat / (dof if inflation is None else rows)
    values, vectors = np.linalg.eigh(variance)
    bread = free @ np.linalg.solve(free.T @ root.evaluation.jacobian @ free, free.T)
    factor = basis @ bread @ (vectors * np.sqrt(np.maximum(values, 0.0)))
    factor[root.box.touches(root.theta)] = 0.0
    return Uncertainty(factor, clusters - 1 if clusters else dof, clusters)
