"""A loss does not show its predictions, but a squared error gives its residuals away.

They are the Newton step in the response. Moving the response then gives the loss any residuals,
and leaves its own weights and penalties as they are.
"""

import contextlib
import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ccsgd_jax._data._bound_loss import BoundLoss, Constants
from ccsgd_jax._data._compiled import Compiled
from ccsgd_jax._data._dataset import Arrays
from ccsgd_jax._data._devices import replicate

_ROUNDING = 1e-5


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
                    if Compiled(cls._is_squared, cls(position), loss)(weights, batch, constants):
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
        first, second = self._derivatives(
            loss, lax.stop_gradient(weights), batch, constants, shifts
        )
        return jnp.where(second > 0, -first / second, 0)

    def _derivatives(
        self, loss: BoundLoss, weights: optax.Params, batch: Arrays, *rest: Any
    ) -> tuple[jax.Array, jax.Array]:
        slope = jax.grad(lambda by: loss.plain(weights, self.moved(batch, by), *rest))
        zeros = jnp.zeros_like(batch[self.position] + 0.0)
        return jax.jvp(slope, [zeros], [zeros + 1])

    def _is_squared(
        self, loss: BoundLoss, weights: optax.Params, batch: Arrays, constants: Constants
    ) -> jax.Array:
        """Whether the curvature is constant, and the inputs matter only through the residuals."""
        noisy = loss.layout.merge(batch, constants.of_data).noisy_inputs
        response = jnp.nan_to_num(batch[self.position] + 0.0)

        def curvature(move: jax.Array, change: jax.Array) -> jax.Array:
            other = jax.tree.map(lambda x: x + change.astype(x.dtype) * x, weights)
            shifts = [change.astype(x.dtype) * (x[:1] - x) for x in noisy]
            return self._derivatives(loss, other, self.moved(batch, move), constants, shifts)[1]

        def steepness(move: jax.Array) -> jax.Array:
            at = functools.partial(loss.plain, weights, self.moved(at_zero, move), constants)
            return optax.tree.norm(jax.grad(at)(list(map(jnp.zeros_like, noisy))), ord=1)

        at_zero = self.moved(batch, -response)
        predictions = self.residuals(loss, weights, at_zero, constants, [])
        far = jnp.full_like(response, 30 * (abs(response).max() + abs(predictions).max()))
        moves = jnp.stack([0 * far, predictions - response, far, -far])
        curvatures = jax.vmap(curvature)(moves, jnp.array([0, 0, 0.25, 0]))
        is_constant = (abs(curvatures - curvatures[0]) <= _ROUNDING * curvatures[0]).all()
        fitted, missed = jax.vmap(steepness)(jnp.stack([predictions, 0 * predictions]))
        return replicate(is_constant & (fitted < _ROUNDING * missed), loss.mesh)
