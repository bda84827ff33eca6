"""What estimation needs to know about an error law, beyond correcting it."""

import math
from typing import Any

import jax
import numpy as np

from ccsgd_jax.noise._gaussian import NORMAL
from ccsgd_jax.noise._law import Law
from ccsgd_jax.noise._standard import Term


def select_rows(law: Law, shape: tuple[int, ...], rows: Any) -> Law:
    leaves, structure = jax.tree.flatten(law)
    pairs = zip(leaves, varies_by_row(law, shape), strict=True)
    return jax.tree.unflatten(structure, [leaf[rows] if varies else leaf for leaf, varies in pairs])


def is_gaussian(law: Law, shape: tuple[int, ...]) -> bool:
    return all(standard == NORMAL for standard, _ in sources(law, shape))


def row_covariances(law: Law, inputs: np.ndarray) -> np.ndarray:
    """The covariance of each row's error, of shape (n, k, k), or (1, k, k) if rows share it.

    Replicates are pooled: one row's say little, and what they say is also in that row's score.
    """
    if law.reads_replicates:
        means = np.broadcast_to(0.0, jax.eval_shape(law.observed, inputs).shape)
        return row_covariances(law.of_means(inputs), means).mean(axis=0, keepdims=True)  # type: ignore[arg-type]
    k = math.prod(inputs.shape[1:])
    total = np.zeros((1, k, k))
    for standard, factor in sources(law, inputs.shape):
        total = total + standard.moments(2)[2] * np.einsum("nir,njr->nij", factor, factor)
    return total


def sources(law: Law, shape: tuple[int, ...]) -> list[Term]:
    """The error as matrices, of shape (1 or n, k, r), times r independent variables each."""
    k = math.prod(shape[1:])
    terms = law._terms(np.eye(k) if len(shape) > 1 else None)
    return [(standard, matrix.reshape(-1, k, matrix.shape[-1])) for standard, matrix in terms]


def varies_by_row(law: Law | None, shape: tuple[int, ...]) -> list[bool]:
    """For each leaf of `law`, whether it has an entry for each row of observations of `shape`."""
    return [np.ndim(leaf) >= len(shape) and len(leaf) == shape[0] for leaf in jax.tree.leaves(law)]
