"""The uncorrected fit, from which the correction starts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ccsgd_jax._inference._solver._equations import Equations, Evaluation, FitError, NoMinimum
from ccsgd_jax._inference._solver._newton import (
    CONVERGED,
    NEGLIGIBLE,
    Box,
    newton_step,
    standard_error,
)

_ITERATIONS = 400
_REWHITENINGS = 3
# Eigenvalues of a Hessian with a unit diagonal that are smaller than this are rounding error.
_FLOOR = 1e-14


class Minimum(NamedTuple):
    """A strict local minimum, a basis that whitens its Hessian, and a typical SE in that basis."""

    theta: np.ndarray
    basis: np.ndarray
    error: float


def minimise(
    equations: Equations,
    theta: np.ndarray,
    box: Box,
    names: Sequence[str],
    basis: np.ndarray | None = None,
) -> Minimum:
    """Minimise the uncorrected loss, and confirm that the data determine the minimum."""
    basis = np.eye(len(theta)) if basis is None else basis
    here = equations.evaluate(theta, 0.0, basis)
    if not here.finite:
        raise FitError(
            "The loss or its derivatives are not finite at the starting values. Start elsewhere, "
            "and check that the model is defined at every measured input, noise included."
        )
    for _ in range(_REWHITENINGS):
        theta, here, basis, free, converged = _descend(equations, theta, here, basis, box)
        before = free.T @ here.jacobian @ free
        here = equations.evaluate(theta, 0.0, basis)
        curvatures, directions = np.linalg.eigh(free.T @ np.nan_to_num(here.jacobian) @ free)
        if not converged or not here.finite or (curvatures < 1e-8).any():
            break
        # On a slope that only flattens out, even the last tiny step changes the curvature.
        whitening = _whitening(before)
        change = whitening.T @ free.T @ here.jacobian @ free @ whitening - np.eye(len(before))
        if np.linalg.norm(change) < 0.05:
            return Minimum(theta, basis, standard_error(here.meat, equations.rows, theta, basis))
    direction = basis @ free @ directions[:, 0]
    weights = np.abs(direction) * np.linalg.norm(np.linalg.inv(basis), axis=0)
    culprits = [name for name, w in zip(names, weights, strict=True) if w >= 0.1 * weights.max()]
    raise NoMinimum(
        "The uncorrected fit has no unique minimum near the starting values: the loss is flat, or "
        f"keeps falling, along {', '.join(culprits[:8])}. Remove parameters that the data do not "
        "determine, or start nearer to the solution.",
        direction,
    )


def descend(equations: Any, theta: np.ndarray, box: Box) -> np.ndarray:
    """Where the search for a minimum ends. Only `minimise` says whether that is one."""
    here = equations.evaluate(theta, 0.0, basis := np.eye(len(theta)))
    return _descend(equations, theta, here, basis, box)[0] if here.finite else theta


def _descend(
    equations: Equations, theta: np.ndarray, here: Evaluation, basis: np.ndarray, box: Box
) -> tuple[np.ndarray, Evaluation, np.ndarray, np.ndarray, bool]:
    """Levenberg-Marquardt on the Hessian with its eigenvalues made positive.

    Returns the end point, the last evaluation in a new whitening basis, that basis, the free
    directions, and whether the steps became small.
    """
    damping, damped, converged = 0.1, False, False
    for _ in range(_ITERATIONS):
        whitening = _whitening(here.jacobian)
        white, white_basis = _rebased(here, whitening), basis @ whitening
        identity = np.eye(len(theta))
        newton = newton_step(theta, white.score, identity, white_basis, box)
        error = standard_error(white.meat, equations.rows, theta, white_basis)
        if converged := newton.length <= (NEGLIGIBLE if damped else CONVERGED) * error:
            theta = newton.theta
            break
        if damping > 1e12:
            break
        scaled = _diagonal_scale(here.jacobian)[:, None] * whitening
        curvature = identity + damped * damping * scaled.T @ scaled
        end = newton_step(theta, white.score, curvature, white_basis, box).theta
        trial = equations.evaluate(end, 0.0, basis)
        better = trial.finite and _rise(here, trial, end - theta, basis) < 0
        if damped:
            damping *= 0.1 if better else 10
        if better:
            theta, here = end, trial
        damped = not better
    return theta, white, white_basis, newton.free, converged


def _rise(here: Evaluation, trial: Evaluation, move: np.ndarray, basis: np.ndarray) -> float:
    """The change of the loss or, where there is none, the scores' integral along the step."""
    if here.loss is None or trial.loss is None:
        return (here.score + trial.score) @ np.linalg.solve(basis, move) / 2
    return trial.loss - here.loss


def _diagonal_scale(hessian: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.abs(np.diag(hessian)))
    return np.where(scale > 1e-150, scale, 1.0)


def _whitening(hessian: np.ndarray) -> np.ndarray:
    """W such that Wᵀ·hessian·W is diagonal, with ±1 wherever the curvature is measurable."""
    scale = _diagonal_scale(hessian)
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2 / scale / scale[:, None])
    return vectors / np.sqrt(np.maximum(np.abs(values), _FLOOR)) / scale[:, None]


def _rebased(here: Evaluation, change: np.ndarray) -> Evaluation:
    jacobian, meat = (change.T @ matrix @ change for matrix in (here.jacobian, here.meat))
    return Evaluation(here.loss, change.T @ here.score, jacobian, meat)
