"""Draws of the true inputs for a block of batches.

A draw given W and the responses comes from the fitted mixture, or from the model being trained:
of several draws given W alone, one is taken with a chance in proportion to exp(−ℓ). The gradient
at that draw is, on average, the gradient of the marginal likelihood (Fisher's identity).
"""

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ccsgd_jax._data import Arrays, BoundLoss, Compiled, Constants, replicate, row_losses
from ccsgd_jax._deconvolution import TrueInputs
from ccsgd_jax._evaluation import Chunk
from ccsgd_jax._numerics import as_key

_DRAWS = 16
# Steps of the fixed point for a loss's scale, which converges geometrically.
_SCALE_STEPS = 10


class Likelihood(enum.Enum):
    """How a loss gives the likelihood of a row's responses."""

    NONE = "it has no responses, or no term for each row"
    OF_CLASSES = "exp(−ℓ) is a probability over the classes"
    SCALED = "ℓ is taken as a deviance, with an unknown dispersion"


def find_likelihood(
    loss: BoundLoss, weights: optax.Params, batch: Arrays, constants: Constants, law: TrueInputs
) -> Likelihood:
    if not jax.tree.leaves(loss.layout.by_row.unflatten(batch).args):
        return Likelihood.NONE
    totals = Compiled(_class_totals, loss)(weights, batch, constants, law.encoding)
    if totals is None:
        return Likelihood.NONE
    return Likelihood.OF_CLASSES if abs(np.median(totals) - 1) < 0.05 else Likelihood.SCALED


def _class_totals(
    loss: BoundLoss, weights: optax.Params, batch: Arrays, constants: Constants, encoding: Any
) -> jax.Array | None:
    """For each row, the sum of exp(−ℓ) over the classes that it might have."""
    data = loss.layout.merge(batch, constants.of_data)
    zeros = list(map(jnp.zeros_like, data.noisy_inputs))
    if (losses := row_losses(loss, weights, batch, constants, zeros)) is None:
        return None
    if encoding.label is None:
        return replicate(0 * losses, loss.mesh)
    labels = jax.tree.leaves(data.args)[encoding.label]

    def chance(level: jax.Array) -> jax.Array:
        width = labels[0].size
        label = jax.nn.one_hot(level, width).reshape(labels.shape[1:]) if width > 1 else level
        relabelled = [
            jnp.broadcast_to(label, x.shape).astype(x.dtype) if x is labels else x for x in batch
        ]
        return jnp.exp(-row_losses(loss, weights, relabelled, constants, zeros))  # type: ignore[operator]

    return replicate(jax.vmap(chance)(encoding.levels).sum(0), loss.mesh)


def draw_by_mixture(loss: BoundLoss, block: Chunk) -> Arrays:
    """What to add to each noisy input of a block, whose groups are its batches."""
    law, key = block.law, as_key(block.key)
    assert law is not None
    return [
        x[:, :, 0] for x in block.of_all_rows(loss, lambda batch: law.spread_shifts(key, batch, 1))
    ]


def draw_given_inputs(loss: BoundLoss, count: int, block: Chunk) -> Arrays:
    """Several draws for each row that ignore its responses, on the axis after the rows."""
    return block.given_inputs(loss, as_key(block.key), count)


def draw_by_likelihood(loss: BoundLoss, likelihood: Likelihood, block: Chunk) -> Arrays:
    first, second = jax.random.split(as_key(block.key))
    draws = block.given_inputs(loss, first, _DRAWS)

    def at_draws(item: tuple[Arrays, Arrays]) -> Any:
        at = functools.partial(row_losses, loss, block.weights, item[0], block.constants)
        return jax.vmap(at, 1, 1)(item[1])

    losses = lax.map(at_draws, (block.groups, draws), batch_size=1 if loss.convolves else None)
    losses = jnp.where(jnp.isfinite(losses), losses, jnp.inf)
    scale = _dispersion(losses) if likelihood == Likelihood.SCALED else 1
    chosen = jax.random.categorical(second, -losses / scale)
    return [
        jnp.take_along_axis(x, chosen.reshape(*chosen.shape, *[1] * (x.ndim - 2)), 2)[:, :, 0]
        for x in draws
    ]


def _dispersion(losses: jax.Array) -> jax.Array:
    """The τ at which the rows' weighted losses have the mean τ / 2, as a squared error has."""
    sizes = jnp.where(jnp.isfinite(losses), abs(losses), 0)

    def update(_: Any, scale: jax.Array) -> jax.Array:
        means = jnp.sum(jax.nn.softmax(-losses / scale) * sizes, -1)
        return 2 * jnp.nanmean(means) + jnp.finfo(losses.dtype).tiny

    return lax.fori_loop(0, _SCALE_STEPS, update, 2 * sizes.mean())
