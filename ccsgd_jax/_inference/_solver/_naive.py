"""The uncorrected fit, from which the correction starts."""

import math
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
# So many steps in a row that raise the loss end the search.
_FAILURES = 20
_REWHITENINGS = 3
# Eigenvalues of a Hessian with a unit diagonal that are smaller than this are rounding error.
_FLOOR = 1e-14
_SCALE_RANGE = 1e6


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
    """Levenberg-Marquardt in Moré's form, on the Hessian with its eigenvalues made positive.

    Returns the end point, the last evaluation in a new whitening basis, that basis, the free
    directions, and whether the steps became small.
    """
    radius, scale, failures, converged = np.inf, np.zeros(len(theta)), 0, False
    for _ in range(_ITERATIONS):
        whitening = _whitening(here.jacobian)
        white, white_basis = _rebased(here, whitening), basis @ whitening
        step = newton = newton_step(theta, white.score, np.eye(len(theta)), white_basis, box)
        error = standard_error(white.meat, equations.rows, theta, white_basis)
        if converged := newton.length <= (NEGLIGIBLE if failures else CONVERGED) * error:
            theta = newton.theta
            break
        if failures > _FAILURES:
            break
        latest = _diagonal_scale(here.jacobian)
        # Each parameter keeps its largest scale, within a range that float64 can resolve.
        scale = np.clip(scale, latest, latest * _SCALE_RANGE * np.min(scale / latest).clip(1))
        metric = scale[:, None] * whitening
        if np.linalg.norm(metric @ white.score) > radius:
            step = newton_step(
                theta, white.score, _damped(white.score, metric, radius), white_basis, box
            )
        trial = equations.evaluate(step.theta, 0.0, basis)
        move = np.linalg.solve(white_basis, step.theta - theta)
        rise = _rise(here, trial, whitening @ move) if trial.finite else np.inf
        expected, length = white.score @ move + move @ move / 2, math.hypot(*metric @ move)
        if rise > expected / 4:
            radius = min(radius, length) / (2 if rise < 0 else 4 * 2**failures)
        elif rise < 3 * expected / 4:
            radius = max(radius, 2 * length)
        theta, here, failures = (step.theta, trial, 0) if rise < 0 else (theta, here, failures + 1)
    return theta, white, white_basis, newton.free, converged


def _damped(score: np.ndarray, metric: np.ndarray, radius: float) -> np.ndarray:
    """The identity, with the least damping that keeps a step within `radius` in the `metric`."""
    _, sizes, axes = np.linalg.svd(metric)
    sizes = np.maximum(sizes, sizes[0] * np.finfo(float).eps)
    pulls = (axes @ score) * sizes
    dampings = np.linalg.norm(axes @ score / sizes) / radius * 1.1 ** -np.arange(800.0)[:, None]
    fits = np.linalg.norm(pulls / (1 + dampings * sizes**2), axis=1) <= radius
    return axes.T @ ((1 + dampings[max(fits.sum() - 1, 0)] * sizes**2)[:, None] * axes)


def _rise(here: Evaluation, trial: Evaluation, move: np.ndarray) -> float:
    """The change of the loss or, where there is none, the scores' integral along the step."""
    if here.loss is None or trial.loss is None:
        return (here.score + trial.score) @ move / 2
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
