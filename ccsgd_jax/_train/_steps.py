"""The compiled part of training: a block of steps."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ccsgd_jax._averaging import AverageState, polyak_average
from ccsgd_jax._continuation import GrowthControl
from ccsgd_jax._correction import corrected_loss
from ccsgd_jax._data import Arrays, BoundLoss, Constants, Response, fingerprint, replicate
from ccsgd_jax._numerics import as_key
from ccsgd_jax._train._quasi_likelihood import quasi_likelihood
from ccsgd_jax._train._user_loss import Extras
from ccsgd_jax._transform import CorrectionState
from ccsgd_jax.rules import Rule

_AVERAGE = polyak_average(power=2.0)
# The typical gradient norm follows about this many steps, and is trusted after the first few.
_MEMORY, _WARM_UP = 50, 10


class Iterate(NamedTuple):
    """A model: its trained arrays, and the state that its loss carries."""

    weights: optax.Params
    state: chex.ArrayTree


class Progress(NamedTuple):
    """What one step hands to the next.

    Attributes:
        latest: the latest iterate.
        optimizer: the state of the user's optimiser.
        average: the averaged iterates.
        typical_norm: the running mean of the gradient's norm.
        skipped: how many gradients were not finite.
    """

    latest: Iterate
    optimizer: optax.OptState
    average: AverageState
    typical_norm: jax.Array
    skipped: jax.Array


class Gradient(NamedTuple):
    """How a run takes its gradient.

    Attributes:
        growth: the control of a complex correction, or None for a plain gradient.
        share: the share of the error's variance that it corrects, or None for all.
        decay: the weight decay's strength over the number of training rows, or None for none.
        response: the squared error's response for a quasi-likelihood, or else None.
    """

    growth: GrowthControl | None
    share: float | None
    decay: float | None
    response: Response | None


@dataclasses.dataclass(frozen=True)
class Stepper:
    """What the compiled steps depend on. An optimiser is known by its trace, like a loss."""

    loss: BoundLoss
    optimizer: optax.GradientTransformationExtraArgs = dataclasses.field(compare=False)
    rule: Rule | None
    identity: Hashable

    @classmethod
    def of(cls, loss: BoundLoss, optimizer: Any, rule: Rule | None, start: optax.Params) -> Self:
        if not jax.tree.leaves(start):
            raise ValueError("params holds no floating-point array. Write 0.0 for 0, and so on.")
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(f"optimizer must be one such as optax.adam(3e-3); got {optimizer!r}.")
        optimizer = optax.with_extra_args_support(optimizer)

        def first_step(gradient: optax.Updates, weights: optax.Params, value: jax.Array) -> Any:
            state = optimizer.init(weights)
            parts = jax.tree.leaves(state, lambda node: isinstance(node, CorrectionState))
            if any(isinstance(part, CorrectionState) for part in parts):
                raise ValueError(
                    "train applies the correction itself. Leave complex_correction out of the "
                    "optimizer."
                )
            return optimizer.update(gradient, state, weights, value=value)

        trace, shapes = jax.make_jaxpr(first_step, return_shape=True)(start, start, np.float32(0))
        return cls(loss, optimizer, rule, (fingerprint(trace), jax.tree.structure(shapes)))

    def start(self, first: Iterate) -> Progress:
        zeros = jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32)
        progress = Progress(first, self.optimizer.init(first.weights), _AVERAGE.init(first), *zeros)
        return replicate(progress, self.loss.mesh)

    def advance(
        self,
        progress: Progress,
        how: Gradient,
        block: tuple[Arrays, Arrays],
        steps: int,
        constants: Constants,
        key: chex.PRNGKey,
    ) -> Progress:
        """Takes a step on each of the first batches of a `block`, which also has their shifts."""

        def step(index: Any, progress: Progress) -> Progress:
            batch, shifts = jax.tree.map(lambda x: x[index], block)
            return self._step(progress, how, batch, shifts, constants, as_key(key))

        alone = len(block[0][0]) == 1
        progress = step(0, progress) if alone else lax.fori_loop(0, steps, step, progress)
        return replicate(progress, self.loss.mesh)

    def _step(
        self,
        progress: Progress,
        how: Gradient,
        batch: Arrays,
        shifts: Arrays,
        constants: Constants,
        key: chex.PRNGKey,
    ) -> Progress:
        (weights, state), count = progress.latest, progress.average.steps
        key = jax.random.fold_in(key, count)
        constants = constants.carrying(state=state, key=jax.random.key_data(key))

        def real(weights: optax.Params) -> tuple[jax.Array, Extras]:
            if how.response is not None:
                return quasi_likelihood(self.loss, how.response, weights, batch, constants, shifts)
            values, extras = self.loss.outputs(weights, batch, constants, shifts)
            return jnp.mean(values, dtype=jnp.result_type(values, jnp.float32)), extras

        def objective(weights: optax.Params) -> tuple[jax.Array, Extras]:
            if how.growth is None:
                return real(weights)
            value, extras = self._corrected(how, weights, batch, constants, key)
            if shifts:
                # Both aim at the clean gradient, and the deconvolution's is the steadier.
                anchor, extras = real(weights)
                value = (value + anchor) / 2
            return value, extras

        (value, extras), gradient = jax.value_and_grad(objective, has_aux=True)(weights)
        norm = optax.tree.norm(optax.tree.cast(gradient, jnp.float32))
        finite, typical, scale = jnp.isfinite(norm), progress.typical_norm, jnp.float32(1)
        rows = len(batch[0])
        if how.growth is not None and not how.growth.is_open:
            # Rare huge gradients would stall an adaptive optimiser. Those of small batches differ
            # more in size for good reasons, so they get more room.
            limit = typical * (1 + 4 / math.sqrt(rows))
            scale = jnp.where((count >= _WARM_UP) & (limit > 0) & (limit < norm), limit / norm, 1)
            typical += jnp.where(finite, scale * norm - typical, 0) / jnp.minimum(
                count + 1, _MEMORY
            )
        if how.decay is not None:
            gradient = jax.tree.map(
                functools.partial(_decayed, how.decay * rows**0.5), gradient, weights
            )
        gradient = jax.tree.map(lambda g: jnp.where(finite, scale.astype(g.dtype) * g, 0), gradient)
        updates, optimizer = self.optimizer.update(
            gradient, progress.optimizer, weights, value=value.astype(jnp.float32)
        )
        state = jax.tree.map(functools.partial(jnp.where, finite), extras.state, state)
        latest = Iterate(optax.apply_updates(weights, updates), state)
        _, average = _AVERAGE.update(jax.tree.map(lambda _: None, latest), progress.average, latest)
        return Progress(latest, optimizer, average, typical, progress.skipped + ~finite)

    def _corrected(
        self,
        how: Gradient,
        weights: optax.Params,
        batch: Arrays,
        constants: Constants,
        key: chex.PRNGKey,
    ) -> tuple[jax.Array, Extras]:
        laws, inputs, args = self.loss.layout.merge(batch, constants.of_data)
        if how.share is not None:
            laws = [law and law * jnp.sqrt(how.share) for law in laws]
        omega = jax.tree.unflatten(jax.tree.structure(inputs), laws)
        corrected = corrected_loss(
            self.loss.loss_fn, omega, rule=self.rule, growth=how.growth, has_aux=True
        )
        return corrected(self.loss.first_argument(weights, constants), inputs, *args, key=key)


def _decayed(strength: jax.Array, gradient: jax.Array, weight: jax.Array) -> jax.Array:
    """A matrix's gradient, plus a pull to 0 that scales with it, and so ignores all units."""
    if weight.ndim < 2 or jnp.iscomplexobj(weight):
        return gradient
    squares = [jnp.sum(jnp.square(x.astype(jnp.float32))) for x in (gradient, weight)]
    ratio = jnp.where(squares[1] > 0, squares[0] / squares[1] * weight.size, 0)
    return gradient + (strength * jnp.sqrt(ratio)).astype(weight.dtype) * weight
