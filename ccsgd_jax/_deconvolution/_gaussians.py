"""One Gaussian component of the law of Z, and what it says about one row W = Z + U."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from ccsgd_jax._deconvolution._errors import RowErrors, gaussian_draw


class Precision(NamedTuple):
    """The inverse of W's covariance: `matrix`, or else diag(`diagonal`) − matrixᵀ @ matrix."""

    matrix: jax.Array
    diagonal: jax.Array | None
    log_determinant: jax.Array

    def times(self, vector: jax.Array) -> jax.Array:
        if self.diagonal is None:
            return self.matrix @ vector
        return self.diagonal * vector - (self.matrix @ vector) @ self.matrix

    @property
    def by_entry(self) -> jax.Array:
        """The precision of each entry, given all the others."""
        if self.diagonal is None:
            return jnp.diagonal(self.matrix)
        return self.diagonal - jnp.sum(self.matrix**2, 0)


class Normal(NamedTuple):
    """Z has this mean, and the covariance diag(variances) + loadings @ loadingsᵀ."""

    mean: jax.Array
    variances: jax.Array
    loadings: jax.Array

    def precision(self, error: RowErrors) -> Precision:
        diagonal = self.variances + error.variances
        factor = jnp.hstack([self.loadings, error.sources])
        width, rank = factor.shape
        if rank >= width:
            root = jnp.linalg.cholesky(jnp.diag(diagonal) + factor @ factor.T)
            half = solve_triangular(root, jnp.eye(width, dtype=root.dtype), lower=True)
            return Precision(half.T @ half, None, 2 * jnp.log(jnp.diagonal(root)).sum())
        scaled = factor.T / diagonal  # Woodbury's identity
        root = jnp.linalg.cholesky(jnp.eye(rank, dtype=factor.dtype) + scaled @ factor)
        log_determinant = 2 * jnp.log(jnp.diagonal(root)).sum() + jnp.log(diagonal).sum()
        return Precision(solve_triangular(root, scaled, lower=True), 1 / diagonal, log_determinant)

    def explain(self, error: RowErrors, row: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The row's log-density, the mean of its error, and a shift of the row.

        Were the error Gaussian, the shifted row would give Z the same mean. Each entry's shape is
        taken against Gaussian errors on the others: one step of expectation propagation.
        """
        precision, residual = self.precision(error), row - self.mean
        # Taken apart, this is one matrix product for all rows and all components.
        score, shift = precision.times(row) - precision.times(self.mean), jnp.zeros_like(row)
        log_density = -(residual @ score + precision.log_determinant) / 2
        for shape in error.shapes:
            inverse_sd = jnp.sqrt(precision.by_entry)
            ratio, slope = shape.log_ratio(precision.by_entry, score / inverse_sd)
            log_density, shift = log_density + ratio.sum(), shift - slope / inverse_sd
        if error.shapes:
            score += precision.times(shift)
        return log_density, error.times(score) - shift, shift

    def scatter(self, precision: Precision, error: RowErrors, key: chex.PRNGKey) -> jax.Array:
        """A draw of the error less its mean: what is left unexplained of a simulated row's."""
        true = gaussian_draw(jax.random.fold_in(key, 0), self.variances, self.loadings)
        noise = gaussian_draw(jax.random.fold_in(key, 1), error.variances, error.sources)
        return noise - error.times(precision.times(true + noise))
