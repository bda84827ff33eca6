"""A loss does not show its predictions, but a squared error gives its residuals away.

They are the Newton step in the response. Moving the response then gives the loss any residuals,
and leaves its own weights and penalties as they are.
"""

import contextlib
import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ccsgd_jax._data._bound_loss import BoundLoss, Constants
from ccsgd_jax._data._compiled import Compiled
from ccsgd_jax._data._dataset import Arrays
from ccsgd_jax._data._devices import replicate


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Response:
    """The array of a batch whose squared error the loss is."""

    position: int

    @classmethod
    def find(
        cls, loss: BoundLoss, weights: optax.Params, batch: Arrays, constants: Constants
    ) -> Self | None:
        args = jax.tree.leaves(loss.layout.merge(batch, constants.of_data).args)
        for position, leaf in enumerate(batch):
            if any(leaf is arg for arg in args):
                # Labels cannot be made floating-point numbers, and a loop may have no derivative.
                with contextlib.suppress(TypeError, ValueError, IndexError, AssertionError):
                    if Compiled(_is_squared, loss, cls(position))(weights, batch, constants):
                        return cls(position)
        return None

    def moved(self, batch: Arrays, move: jax.Array | float) -> Arrays:
        return [leaf + move if at == self.position else leaf for at, leaf in enumerate(batch)]

    def residuals(
        self,
        loss: BoundLoss,
        weights: optax.Params,
        batch: Arrays,
        constants: Constants,
        shifts: Arrays,
    ) -> jax.Array:
        """The prediction less the response, as a constant; 0 where the loss ignores an entry."""
        weights = lax.stop_gradient(weights)
        slope = jax.grad(lambda by: loss.plain(weights, self.moved(batch, by), constants, shifts))
        zeros = jnp.zeros_like(batch[self.position] + 0.0)
        first, second = jax.jvp(slope, [zeros], [zeros + 1])
        return jnp.where(second > 0, -first / second, 0)


def _is_squared(
    loss: BoundLoss, response: Response, weights: optax.Params, batch: Arrays, constants: Constants
) -> jax.Array:
    """Whether one Newton step from far away leaves a loss that does not depend on the inputs."""
    noisy = loss.layout.merge(batch, constants.of_data).noisy_inputs
    elsewhere = [x[:1] - x if len(x) > 1 else x / 2 for x in noisy]
    unit = jnp.sqrt(jnp.mean(response.residuals(loss, weights, batch, constants, []) ** 2))

    def after_step(start: Any, moves: Any, miss: Any) -> jax.Array:
        far = response.moved(batch, start * unit)
        shifts = [jnp.where(moves, shift, 0) for shift in elsewhere]
        step = response.residuals(loss, weights, far, constants, shifts)
        return loss.plain(weights, response.moved(far, step + miss * unit), constants, shifts)

    trials = jnp.array([(30, 0, 0), (-10, 1, 0), (30, 0, 1)], unit.dtype)
    least, other, missed = jax.vmap(after_step)(*trials.T)
    return replicate(abs(other - least) < 1e-5 * (missed - least), loss.mesh)
