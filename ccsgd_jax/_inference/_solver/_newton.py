"""One Newton step within bounds, and its length in standard errors."""

from typing import NamedTuple

import numpy as np

# Lengths of a Newton step, in standard errors. The step is then taken, which squares the error.
CONVERGED = 1e-4
# A loss with float32 parts has a rounding floor, and this is accepted from steps that stall on it.
NEGLIGIBLE = 2e-2
_ROUNDING = 1e-10


class Box(NamedTuple):
    """Bounds on the parameters."""

    lower: np.ndarray | float = -np.inf
    upper: np.ndarray | float = np.inf

    def touches(self, theta: np.ndarray) -> np.ndarray:
        return (theta <= self.lower) | (theta >= self.upper)

    def blocks(self, theta: np.ndarray, move: np.ndarray) -> np.ndarray:
        return ((theta <= self.lower) & (move < 0)) | ((theta >= self.upper) & (move > 0))


class NewtonStep(NamedTuple):
    """Where a step ends, its length in the basis, and the directions that bounds left free."""

    theta: np.ndarray
    length: float
    free: np.ndarray


def free_directions(basis: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span the φ which leave the `held` parameters where they are."""
    if not held.any():
        return np.eye(len(basis))
    return np.linalg.qr(basis[held].T, mode="complete").Q[:, held.sum() :]


def newton_step(
    theta: np.ndarray, score: np.ndarray, jacobian: np.ndarray, basis: np.ndarray, box: Box
) -> NewtonStep:
    """The Newton step. A parameter that meets or presses on its bound stays there."""
    held = box.touches(theta)
    if held.any():
        held = box.blocks(theta, -np.linalg.solve(basis.T, score))
    step, end = np.zeros(len(theta)), theta
    while True:
        free = free_directions(basis, held)
        rest = -free @ np.linalg.solve(free.T @ jacobian @ free, free.T @ (score + jacobian @ step))
        move = np.where(held, 0.0, basis @ rest)
        wall = np.where(move > 0, box.upper, box.lower)
        room = np.divide(wall - end, move, out=np.full(len(move), np.inf), where=move != 0)
        first = room.argmin()
        if not room[first] < 1:
            end = np.clip(end + move, box.lower, box.upper)
            return NewtonStep(end, float(np.linalg.norm(step + rest)), free)
        step, end = step + room[first] * rest, end + room[first] * move
        end[first], held[first] = wall[first], True


def standard_error(variance: np.ndarray, rows: int, theta: np.ndarray, basis: np.ndarray) -> float:
    """A typical standard error of φ, given one row's `variance`; at least a rounding level."""
    sampling = np.sqrt(max(np.trace(variance), 0.0) / len(theta) / rows)
    return float(max(sampling, _ROUNDING * np.linalg.norm(np.linalg.solve(basis, theta))))
