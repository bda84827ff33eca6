"""The classical corrections for Gaussian measurement error.

A `factor` is a standard deviation, a vector of them, or a matrix L with Ω = L Lᵀ.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

# The added variance of each SIMEX fit, in units of Ω: the defaults of R's simex, and the naive fit.
SIMEX_LEVELS = np.array([0.0, 0.5, 1.0, 1.5, 2.0])


def add_noise(key: jax.Array, inputs: jax.Array, factor: ArrayLike, level: ArrayLike) -> jax.Array:
    """SIMEX's simulation step: `inputs` with fresh noise of covariance level·Ω."""
    draws = jax.random.normal(key, inputs.shape, inputs.dtype)
    return inputs + jnp.sqrt(level) * (draws @ _as_matrix(factor, inputs).T)


def extrapolate_polynomial(fits: ArrayLike, degree: int) -> np.ndarray:
    """The least-squares polynomial at level −1. The first axis of `fits` follows SIMEX_LEVELS."""
    weights = (-1.0) ** np.arange(degree, -1, -1) @ np.linalg.pinv(
        np.vander(SIMEX_LEVELS, degree + 1)
    )
    return np.tensordot(weights, np.asarray(fits, float), axes=1)


def extrapolate_rational(fits: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares a + b/(c + λ) at λ = −1 for each element, and where that fit failed.

    The curve is written as a + b·λ/(1 + kλ) with k = 1/c, which is linear given k and passes
    smoothly through the straight line at k = 0. A fit fails if its pole lies in or next to
    [−1, 2], the span from the target to the last level; it then takes the quadratic value.
    """
    values = np.asarray(fits, float)
    curvatures = np.linspace(-0.45, 0.9, 271)
    bases = SIMEX_LEVELS / (1 + curvatures[:, None] * SIMEX_LEVELS)
    means = bases.mean(axis=1)
    lengths = np.linalg.norm(bases - means[:, None], axis=1)
    projections = np.tensordot((bases - means[:, None]) / lengths[:, None], values, axes=1)
    best = np.abs(projections).argmax(axis=0)
    slope = np.take_along_axis(projections, best[None], axis=0)[0] / lengths[best]
    rational = values.mean(axis=0) + slope * (-1 / (1 - curvatures[best]) - means[best])
    failed = (best == 0) | (best == len(curvatures) - 1)
    return np.where(failed, extrapolate_polynomial(values, 2), rational), failed


def simex_estimates(fits: ArrayLike) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The three extrapolations by name, and where the rational one failed.

    `fits` holds parameters or, for a network, whose weights are not identified, predictions.
    """
    rational, failed = extrapolate_rational(fits)
    return {
        "linear SIMEX": extrapolate_polynomial(fits, 1),
        "quadratic SIMEX": extrapolate_polynomial(fits, 2),
        "rational SIMEX": rational,
    }, failed


def calibration(sample: jax.Array, factor: ArrayLike) -> Callable[[jax.Array], jax.Array]:
    """Regression calibration: the best linear predictor of clean rows, fitted to a noisy sample."""
    root, mean = _as_matrix(factor, sample), sample.mean(axis=0)
    shrinkage = jnp.linalg.solve(jnp.cov(sample.T), root @ root.T)
    return lambda inputs: inputs - (inputs - mean) @ shrinkage


def second_order_loss(loss_fn: Callable[..., jax.Array], factor: ArrayLike) -> Callable:
    """The mean of ℓ − ½ tr(Ω ∇²ℓ), for a loss whose rows do not interact."""

    def corrected(params, inputs, *args):
        def loss(x):
            return jnp.mean(loss_fn(params, x, *args))

        def curvature(column):
            along = jnp.broadcast_to(column, inputs.shape)
            return jax.jvp(lambda x: jax.jvp(loss, (x,), (along,))[1], (inputs,), (along,))[1]

        return loss(inputs) - jax.vmap(curvature)(_as_matrix(factor, inputs).T).sum() / 2

    return corrected


def _as_matrix(factor: ArrayLike, inputs: jax.Array) -> jax.Array:
    factor = jnp.asarray(factor, inputs.dtype)
    return factor if factor.ndim == 2 else factor * jnp.eye(inputs.shape[-1], dtype=inputs.dtype)
