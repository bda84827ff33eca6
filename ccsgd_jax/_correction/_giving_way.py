"""How much of the correction a batch gets, under a `GrowthControl` that gives way.

Both shares are constants to differentiation, and neither depends on the loss's scale.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ccsgd_jax._continuation import GrowthControl, apparent_floor, proven_floor
from ccsgd_jax._correction._continued_loss import ContinuedLoss
from ccsgd_jax._correction._noisy_loss import NoisyLoss
from ccsgd_jax.rules import MonteCarlo

# The correction is gone once the corrected loss is half as far under the floor as the plain loss
# is over it. At a slope of 1, a small data set can still drag the model away.
_STEEPNESS = 2.0
# A running loss over the floor vouches for a batch under it, as this many batches would.
_RUNNING_WEIGHT = 30.0
# It is out of date when a runaway starts, so it excuses only what sampling can explain: this many
# times the plain loss's height over the floor, divided by the root of the number of rows.
_LARGEST_EXCUSE = 6.0
# A run that withholds this share of the correction is overfitting, and is excused nothing.
_OVERFITTING = 0.2
# In a long run the model drifts where the corrected loss is flat, as it is across collinear inputs.
# A little of the plain gradient stops that. Its weight rises to this over this many steps.
_ANCHOR, _ANCHOR_STEPS = 0.03, 10_000


class History(NamedTuple):
    """What a chain knows of earlier batches: the running corrected loss and withheld share."""

    loss: jax.Array
    withheld: jax.Array
    steps: jax.Array


def share_within_cap(loss: NoisyLoss, growth: GrowthControl, key: jax.Array) -> jax.Array | None:
    """The share of the error's variance that the nonlinearities after the last layer allow.

    It is None if there are none. A share of 1 / caps² would hold them at the cap, but would also
    sharpen a model that is overfitting already, so it falls faster.

    V must shrink at the inputs. Shrinking it at the softmax alone would leave the layers before it
    fully corrected, and the model less sharp than a naive one.
    """
    if not any(step.is_controlled for step in loss.program.last_steps):
        return None
    trial = ContinuedLoss(loss.without_gradient(), growth)
    node = MonteCarlo(1).nodes(loss.space, key).at(jnp.zeros((), jnp.int32))
    caps = trial.weighted_mean(trial.inputs_at(node), node).over_cap
    assert caps is not None
    return lax.stop_gradient(jnp.maximum(caps, 1) ** -4)


def can_fall_without_limit(loss: NoisyLoss) -> bool:
    """Whether a product follows the last layer: Re (a + ib)² = a² − b², and b has no cap."""
    return any(step.is_product for step in loss.program.last_steps)


def share_above_floor(
    loss: NoisyLoss, corrected: jax.Array, plain: jax.Array, history: History | None
) -> jax.Array:
    """The weight of the corrected loss beside the plain one: 1, unless it is under the floor.

    This follows the non-negative risk of positive-unlabelled learning. A sound model's batch often
    falls under the floor by chance, which the `history` tells from a runaway.
    """
    floor = proven_floor(loss.program, loss.values)
    if floor is None:
        floor = apparent_floor(loss.program, loss.values)
    height, margin = plain - floor, corrected - floor
    most: jax.Array | float = 1.0
    if history is not None:
        trust = jnp.maximum(1 - history.withheld / _OVERFITTING, 0)
        by_chance = _LARGEST_EXCUSE * height / math.sqrt(loss.batch_size)
        margin += jnp.clip(_RUNNING_WEIGHT * (history.loss - floor), 0, trust * by_chance)
        most = 1 - _ANCHOR * jnp.minimum(history.steps / _ANCHOR_STEPS, 1)
    is_known = (height > 0) & jnp.isfinite(floor)
    share = jnp.clip(1 + _STEEPNESS * margin / jnp.where(is_known, height, 1), 0, 1)
    return lax.stop_gradient(most * jnp.where(is_known, share, 1))
