"""The compiled part of training: a block of steps."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax

from ccsgd_jax._averaging import AverageState, polyak_average
from ccsgd_jax._continuation import GrowthControl
from ccsgd_jax._correction import estimate
from ccsgd_jax._data import Arrays, BoundLoss, Constants, fingerprint, replicate
from ccsgd_jax._numerics import as_key
from ccsgd_jax._transform import CorrectionState
from ccsgd_jax.rules import Rule

_AVERAGE = polyak_average(power=2.0)
# The typical gradient norm follows about this many steps, and is trusted after the first few.
_MEMORY, _WARM_UP = 50, 10


class State(NamedTuple):
    """One run's state.

    Attributes:
        weights: the latest iterate.
        optimizer: the state of the user's optimiser.
        average: the averaged iterates.
        typical_norm: the running mean of the gradient's norm.
        skipped: how many gradients were not finite.
    """

    weights: optax.Params
    optimizer: optax.OptState
    average: AverageState
    typical_norm: jax.Array
    skipped: jax.Array


@dataclasses.dataclass(frozen=True)
class Stepper:
    """What the compiled steps depend on. An optimiser is known by its trace, like a loss."""

    loss: BoundLoss
    optimizer: optax.GradientTransformation = dataclasses.field(compare=False)
    rule: Rule | None
    identity: Hashable

    @classmethod
    def of(cls, loss: BoundLoss, optimizer: Any, rule: Rule | None, start: optax.Params) -> Self:
        if not jax.tree.leaves(start):
            raise ValueError("params holds no floating-point array. Write 0.0 for 0, and so on.")
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(f"optimizer must be one such as optax.adam(3e-3); got {optimizer!r}.")

        def first_step(gradient: optax.Updates, weights: optax.Params) -> Any:
            state = optimizer.init(weights)
            parts = jax.tree.leaves(state, lambda node: isinstance(node, CorrectionState))
            if any(isinstance(part, CorrectionState) for part in parts):
                raise ValueError(
                    "train applies the correction itself. Leave complex_correction out of the "
                    "optimizer."
                )
            return optimizer.update(gradient, state, weights)

        trace, shapes = jax.make_jaxpr(first_step, return_shape=True)(start, start)
        return cls(loss, optimizer, rule, (fingerprint(trace), jax.tree.structure(shapes)))

    def start(self, weights: optax.Params) -> State:
        zeros = jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32)
        state = State(weights, self.optimizer.init(weights), _AVERAGE.init(weights), *zeros)
        return replicate(state, self.loss.mesh)

    def advance(
        self,
        state: State,
        growth: GrowthControl | None,
        share: float,
        batches: Arrays,
        steps: int,
        constants: Constants,
        key: chex.PRNGKey,
    ) -> State:
        """Takes a step on each of the first batches. `growth` is None for plain gradients."""

        def step(index: Any, state: State) -> State:
            return self._step(
                state, growth, share, [x[index] for x in batches], constants, as_key(key)
            )

        state = step(0, state) if len(batches[0]) == 1 else lax.fori_loop(0, steps, step, state)
        return replicate(state, self.loss.mesh)

    def _step(
        self,
        state: State,
        growth: GrowthControl | None,
        share: float,
        batch: Arrays,
        constants: Constants,
        key: chex.PRNGKey,
    ) -> State:
        count = state.average.steps

        def objective(weights: optax.Params) -> jax.Array:
            if growth is None:
                return self.loss.plain(weights, batch, constants)
            noisy = self.loss.noisy(weights, batch, constants, None if growth.is_open else share)
            return estimate(noisy, self.rule, growth, jax.random.fold_in(key, count)).loss

        gradient = jax.grad(objective)(state.weights)
        norm = optax.tree.norm(optax.tree.cast(gradient, jnp.float32))
        finite, typical, scale = jnp.isfinite(norm), state.typical_norm, jnp.float32(1)
        if growth is not None and not growth.is_open:
            # Rare huge gradients would stall an adaptive optimiser. Those of small batches differ
            # more in size for good reasons, so they get more room.
            limit = typical * (1 + 4 / math.sqrt(len(batch[0])))
            scale = jnp.where((count >= _WARM_UP) & (limit > 0) & (limit < norm), limit / norm, 1)
            typical += jnp.where(finite, scale * norm - typical, 0) / jnp.minimum(
                count + 1, _MEMORY
            )
        gradient = jax.tree.map(lambda g: jnp.where(finite, scale.astype(g.dtype) * g, 0), gradient)
        updates, optimizer = self.optimizer.update(gradient, state.optimizer, state.weights)
        _, average = _AVERAGE.update(updates, state.average, state.weights)
        weights = optax.apply_updates(state.weights, updates)
        return State(weights, optimizer, average, typical, state.skipped + ~finite)
