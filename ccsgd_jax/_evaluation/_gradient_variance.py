"""How much the corrected gradient varies between batches, and between draws on one batch."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ccsgd_jax._continuation import GrowthControl
from ccsgd_jax._correction import estimate
from ccsgd_jax._data import Arrays, BoundLoss, Constants
from ccsgd_jax.rules import Rule


class GradientSpread(NamedTuple):
    """With G a batch's corrected gradient, averaged over the draws.

    Attributes:
        norms: (batches, draws): the norm of each draw.
        within: by batch, the mean squared distance of its draws from G.
        between: by batch, terms whose mean is the variance of G, summed over the parameters.
        squared_mean: the squared norm of the mean of G.
    """

    norms: jax.Array
    within: jax.Array
    between: jax.Array
    squared_mean: jax.Array


def gradient_spread(
    loss: BoundLoss,
    options: tuple[Rule | None, GrowthControl | None],
    draws: int,
    weights: optax.Params,
    batches: Arrays,
    constants: Constants,
    key: chex.PRNGKey,
) -> GradientSpread:
    """`batches` have a first axis that counts them. Memory does not grow with their number."""
    count, dtype = len(batches[0]), jnp.result_type(jnp.float32, *jax.tree.leaves(weights))

    def gradient(batch: Arrays, key: chex.PRNGKey) -> jax.Array:
        found = jax.grad(lambda w: estimate(loss.noisy(w, batch, constants), *options, key).loss)
        return jnp.concatenate([x.ravel().astype(dtype) for x in jax.tree.leaves(found(weights))])

    def add(mean: jax.Array, item: tuple[Any, ...]) -> tuple[jax.Array, Any]:
        seen, batch, key = item
        gradients = jax.vmap(gradient, (None, 0))(batch, jax.random.split(key, draws))
        step = gradients.mean(0) - mean  # Welford's update
        between = step @ step * (seen - 1) / seen * (count / (count - 1) if count > 1 else np.nan)
        norms, within = jnp.linalg.norm(gradients, axis=1), gradients.var(0).sum()
        return mean + step / seen, (norms, within, between)

    items = jnp.arange(1, count + 1, dtype=dtype), batches, jax.random.split(key, count)
    mean, (norms, within, between) = lax.scan(
        add, jnp.zeros(optax.tree.size(weights), dtype), items
    )
    return GradientSpread(norms, within, between, mean @ mean)
