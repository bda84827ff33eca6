"""Fits a model's mean prediction given W to the response.

If E[Y | Z] = f(Z), then E[Y | W] = E[f(Z) | W], whatever the law of the residuals. Each row is
weighted by the inverse of Var(Y | W), which is largest where f is steep.
"""

import functools

import jax
import jax.numpy as jnp
import optax

from ccsgd_jax._data import Arrays, BoundLoss, Constants, Response
from ccsgd_jax._train._user_loss import Extras

QUASI_DRAWS = 8


def quasi_likelihood(
    loss: BoundLoss,
    response: Response,
    weights: optax.Params,
    batch: Arrays,
    constants: Constants,
    draws: Arrays,
) -> tuple[jax.Array, Extras]:
    """A loss whose gradient is that of the weighted squared error of the mean prediction."""
    residuals_at = functools.partial(response.residuals, loss, weights, batch, constants)
    residuals = jax.vmap(residuals_at, 1)(draws)
    mean, spread = residuals.mean(0), residuals.var(0, ddof=1)
    # So few draws give a rough variance, which therefore leans on that of all the rows.
    variance = spread + spread.mean(0) / 2 + jnp.maximum(jnp.mean(mean**2 - spread, 0), 0)
    weight = jnp.where(variance > 0, variance.mean(0) / variance, 1)
    # A draw's own residual goes with its own gradient, and would bias it.
    others = (QUASI_DRAWS * mean - residuals) / (QUASI_DRAWS - 1)

    def at(shifts: Arrays, move: jax.Array) -> tuple[jax.Array, Extras]:
        return loss.outputs(weights, response.moved(batch, move), constants, shifts)

    values, extras = jax.vmap(at, (1, 0))(draws, residuals - weight * others)
    return jnp.mean(values, dtype=jnp.float32), jax.tree.map(lambda x: x[0], extras)
