"""Factoring covariance matrices, whatever their rank and the units of their columns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax.noise._scales import Array, demand, square_root

# Asymmetry and negative eigenvalues of this relative size are taken for rounding.
_SLACK = 1e-5


def factor_covariance(cov: Array, epsilon: float) -> tuple[Array, Array]:
    """F of shape (..., d, r) with F Fᵀ = cov, for entries rounded to relative size `epsilon`.

    r is the rank if `cov` is concrete, and d if it is traced. At full rank both give the same F:
    the standard deviations times the symmetric root of the correlation matrix. The second result
    says which matrices are singular.
    """
    if cov.shape[-1] != cov.shape[-2]:
        raise ValueError(
            f"A covariance matrix must be square, but omega has shape {cov.shape}. For errors "
            "that differ by row, use noise.Gaussian(std=...)."
        )
    traced = isinstance(cov, jax.core.Tracer)
    xp: Any = jnp if traced else np
    slack = max(_SLACK, 4 * epsilon)
    variances = xp.diagonal(cov, axis1=-2, axis2=-1)
    std = square_root(demand(variances, variances >= 0, "omega has a negative variance."))
    divisor = xp.where(std == 0, 1, std)
    correlation = cov / divisor[..., :, None] / divisor[..., None, :]
    std = demand(
        std,
        abs(correlation - correlation.mT) <= slack,
        "A covariance matrix must be symmetric, but omega is not. For errors that differ by row, "
        "use noise.Gaussian(std=...).",
    )
    correlation = (correlation + correlation.mT) / 2
    values, vectors = xp.linalg.eigh(jax.lax.stop_gradient(correlation) if traced else correlation)
    std = demand(
        std,
        xp.all(values >= -slack * values[..., -1:]) & xp.all((std != 0)[..., None] | (cov == 0)),
        "A covariance matrix must be positive semidefinite, but omega is indefinite: some "
        "combination of the features would have a negative variance. Check its correlations.",
    )
    roots = _roots(values, min(epsilon, float(np.finfo(np.float32).eps)))
    singular = roots[..., :1, None] == 0
    if traced:
        return std[..., None] * _symmetric_root(correlation), singular
    rank = int(np.count_nonzero(roots, axis=-1).max())
    root = vectors * roots[..., None, :]
    full = rank == cov.shape[-1]
    return std[..., None] * (
        root @ vectors.mT if full else root[..., cov.shape[-1] - rank :]
    ), singular


def _roots(values: Any, epsilon: float) -> Any:
    """The square roots of ascending eigenvalues, with 0 for those that are rounding error."""
    return (abs(values) * (values > 8 * epsilon * values[..., -1:])) ** 0.5


def _spectrum(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(matrix))
    return _roots(values, float(jnp.finfo(matrix.dtype).eps)), vectors


@jax.custom_jvp
@jax.default_matmul_precision("highest")
def _symmetric_root(matrix: jax.Array) -> jax.Array:
    roots, vectors = _spectrum(matrix)
    return (vectors * roots[..., None, :]) @ vectors.mT


@_symmetric_root.defjvp
@jax.default_matmul_precision("highest")
def _symmetric_root_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Solves S dS + dS S = dC. Unlike the derivative of `eigh`, it allows equal eigenvalues."""
    root = _symmetric_root(*primals)
    roots, vectors = _spectrum(*primals)
    sums = roots[..., :, None] + roots[..., None, :]
    weights = jnp.where(sums > 0, 1 / sums, 0)

    def solve(_: Any, change: jax.Array) -> jax.Array:
        return vectors @ (weights * (vectors.mT @ change @ vectors)) @ vectors.mT

    return root, jax.lax.custom_linear_solve(
        lambda x: root @ x + x @ root, tangents[0], solve, symmetric=True
    )
