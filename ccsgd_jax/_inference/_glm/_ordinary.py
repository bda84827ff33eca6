"""The ordinary GLM, and the faults of a design that it reveals."""

from typing import Any

import numpy as np

from ccsgd_jax._inference._glm._families import Family
from ccsgd_jax._inference._glm._linear import LinearEquations, Sample
from ccsgd_jax._inference._solver import Box, FitError, Minimum, NoMinimum, minimise

# A term is collinear if the earlier terms explain all of it but this share.
_COLLINEAR = 1e-11


def ordinary_fit(sample: Sample, family: Family, names: list[str]) -> Minimum:
    """Newton's method, from least squares on the link of the response shrunk to its mean."""
    target = family.link((sample.response + sample.response.mean()) / 2)
    target = target if sample.offset is None else target - sample.offset
    triangle: Any = np.zeros((0, len(names) + 1))
    for rows in sample.chunks():
        block = np.empty((len(triangle) + rows.stop - rows.start, len(names) + 1), order="F")
        block[: len(triangle)] = triangle
        block[len(triangle) :, :-1], block[len(triangle) :, -1] = sample.design[rows], target[rows]
        triangle = np.linalg.qr(block, mode="r")
    r = triangle[:-1, :-1]
    lengths = np.linalg.norm(r, axis=0)
    _refuse_collinear(r, lengths, names)
    basis = np.linalg.inv(r)
    try:
        return minimise(
            LinearEquations(sample, family), basis @ triangle[:-1, -1], Box(), names, basis
        )
    except NoMinimum as error:
        raise FitError(
            f"The data show separation: {_leading(error.direction * lengths, names)} can predict "
            "the response perfectly in some rows, so a coefficient is infinite. Remove a term, or "
            "merge the levels in which the response never varies."
        ) from None


def _refuse_collinear(r: np.ndarray, lengths: np.ndarray, names: list[str]) -> None:
    for j in np.flatnonzero(np.abs(np.diag(r)) <= _COLLINEAR * lengths):
        if lengths[j] == 0:
            raise ValueError(
                f"The term {names[j]} is 0 in every row, so it is collinear. Remove it."
            )
        parts = np.linalg.solve(r[:j, :j], r[:j, j]) * lengths[:j]
        raise ValueError(
            f"The term {names[j]} is collinear with {_leading(parts, names, 1e-6)}. Remove one."
        )


def _leading(parts: np.ndarray, names: list[str], share: float = 0.05) -> str:
    leading = np.flatnonzero(np.abs(parts) >= share * np.abs(parts).max())
    return ", ".join(names[j] for j in leading[:10]) + (", ..." if len(leading) > 10 else "")
