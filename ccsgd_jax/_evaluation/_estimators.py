"""Ways to score a model on noisy rows. Each gives one term for each group of rows in a chunk."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ccsgd_jax._continuation import GrowthControl
from ccsgd_jax._correction import Batch, estimate
from ccsgd_jax._data import Arrays, BoundLoss, Constants, Response, row_losses
from ccsgd_jax._deconvolution import TrueInputs
from ccsgd_jax.rules import Rule

# The added variances, in units of Ω, and the weights that take a parabola through them to −1.
_LEVELS, _WEIGHTS = np.array([0.5, 1.0]), np.array([-8.0, 3.0])


class Chunk(NamedTuple):
    """A model, and rows with first axes for their groups and for the rows in a group."""

    weights: optax.Params
    groups: Arrays
    constants: Constants
    law: TrueInputs | None
    key: chex.PRNGKey

    def of_all_rows(self, loss: BoundLoss, shifts_of: Callable[[Batch], Arrays]) -> Arrays:
        """`shifts_of` all the rows at once, in groups again."""
        shape = self.groups[0].shape[:2]
        rows = [x.reshape(math.prod(shape), *x.shape[2:]) for x in self.groups]
        shifts = shifts_of(loss.layout.merge(rows, self.constants.of_data))
        return [x.reshape(*shape, *x.shape[1:]) for x in shifts]

    def given_inputs(self, loss: BoundLoss, key: chex.PRNGKey, count: int) -> Arrays:
        """Shifts to several draws of each row's Z given its W alone, on the axis after the rows."""
        law = self.law
        assert law is not None
        return self.of_all_rows(
            loss, lambda rows: law.spread_shifts(key, rows._replace(args=()), count)
        )

    def by_group(self, function: Callable[..., Any], *others: Any) -> Any:
        """Maps `function(batch, constants, *others)`. A loss with a key gets one for each group."""

        def one(key: chex.PRNGKey, batch: Arrays, *others: Any) -> Any:
            return function(batch, self.constants.carrying(key=jax.random.key_data(key)), *others)

        return jax.vmap(one)(self.keys(jax.random.fold_in(self.key, 0)), self.groups, *others)

    def keys(self, key: chex.PRNGKey) -> jax.Array:
        return jax.random.split(key, len(self.groups[0]))

    def plain(self, loss: BoundLoss, shifts: Any = ()) -> jax.Array:
        return self.by_group(functools.partial(loss.plain, self.weights), shifts)

    def mean_over_draws(self, loss: BoundLoss, one: Callable[..., Any], draws: int) -> jax.Array:
        keys = jax.random.split(self.key, draws)
        return jax.lax.map(one, keys, batch_size=draws if loss.convolves else None).mean(0)


@dataclasses.dataclass(frozen=True)
class Plain:
    """The loss at the observed inputs."""

    def __call__(self, loss: BoundLoss, chunk: Chunk) -> jax.Array:
        return chunk.plain(loss)


@dataclasses.dataclass(frozen=True)
class Unbiased:
    """Re ℓ(θ; W + iV)."""

    rule: Rule | None
    growth: GrowthControl | None
    draws: int

    def __call__(self, loss: BoundLoss, chunk: Chunk) -> jax.Array:
        def term(batch: Arrays, constants: Constants, key: chex.PRNGKey) -> jax.Array:
            noisy = loss.noisy(chunk.weights, batch, constants)
            return estimate(noisy, self.rule, self.growth, key).loss.astype(float)

        return chunk.mean_over_draws(
            loss, lambda key: chunk.by_group(term, chunk.keys(key)), self.draws
        )


@dataclasses.dataclass(frozen=True)
class Extrapolated:
    """The even part of ℓ(W + tV) is a function of t², and its value at t² = −1 is Re ℓ(W + iV).

    A parabola gets there from real inputs, so it needs no continuation, and meets no pole.
    """

    draws: int

    def __call__(self, loss: BoundLoss, chunk: Chunk) -> jax.Array:
        def one(key: chex.PRNGKey) -> jax.Array:
            if chunk.law:
                return _parabola(
                    loss,
                    chunk,
                    chunk.of_all_rows(loss, functools.partial(chunk.law.gaussian_errors, key)),
                )
            partners = chunk.by_group(loss.partners, chunk.keys(key))
            return _parabola(loss, chunk, partners)

        return chunk.mean_over_draws(loss, one, self.draws)


@dataclasses.dataclass(frozen=True)
class ExtrapolationBias:
    """The error of `Extrapolated` on rows whose true inputs are known, since they are drawn."""

    draws: int

    def __call__(self, loss: BoundLoss, chunk: Chunk) -> jax.Array:
        def one(key: chex.PRNGKey) -> jax.Array:
            assert chunk.law is not None
            draws = chunk.law.draw_shifts, chunk.law.errors, chunk.law.gaussian_errors
            true, errors, partners = (
                chunk.of_all_rows(loss, functools.partial(draw, jax.random.fold_in(key, number)))
                for number, draw in enumerate(draws)
            )
            observed = jax.tree.map(jnp.add, true, errors)
            return _parabola(loss, chunk, partners, observed) - chunk.plain(loss, true)

        return chunk.mean_over_draws(loss, one, self.draws)


@dataclasses.dataclass(frozen=True)
class MarginalLikelihood:
    """−log E[exp(−ℓ(θ; Z)) | W]. For a classifier's log-loss, it is least at the true model."""

    draws: int

    def __call__(self, loss: BoundLoss, chunk: Chunk) -> jax.Array:
        def term(batch: Arrays, constants: Constants, shifts: Arrays) -> jax.Array:
            at = functools.partial(row_losses, loss, chunk.weights, batch, constants)
            losses: Any = jax.vmap(at, 1)(shifts)
            return math.log(self.draws) - jax.nn.logsumexp(-losses, 0).mean()

        return chunk.by_group(term, chunk.given_inputs(loss, chunk.key, self.draws))


@dataclasses.dataclass(frozen=True)
class MeanPrediction:
    """The squared error of E[f(Z) | W], which is least at the true model."""

    response: Response
    draws: int

    def __call__(self, loss: BoundLoss, chunk: Chunk) -> jax.Array:
        def term(batch: Arrays, constants: Constants, halves: Arrays) -> jax.Array:
            at = functools.partial(self.response.residuals, loss, chunk.weights, batch, constants)
            first, second = jax.vmap(jax.vmap(at, 1))(halves).mean(1)
            own = at([])

            def loss_at(residuals: jax.Array) -> jax.Array:
                moved = self.response.moved(batch, own - residuals)
                return loss.plain(chunk.weights, moved, constants)

            # This is the product of two independent means, in which their errors leave no bias.
            trials = jnp.stack([(first + second) / 2, (first - second) / 2, 0 * own])
            whole, excess, least = jax.vmap(loss_at)(trials)
            return whole - excess + least

        half = functools.partial(chunk.given_inputs, loss, count=self.draws // 2)
        return chunk.by_group(term, jax.vmap(half, out_axes=1)(jax.random.split(chunk.key)))


Estimator = (
    Plain | Unbiased | Extrapolated | ExtrapolationBias | MarginalLikelihood | MeanPrediction
)


def _parabola(loss: BoundLoss, chunk: Chunk, partners: Arrays, origin: Any = None) -> jax.Array:
    def along(t: Any) -> jax.Array:
        shifts = [t.astype(v.dtype) * v for v in partners]
        return chunk.plain(
            loss, shifts if origin is None else jax.tree.map(jnp.add, origin, shifts)
        )

    values = jax.vmap(along)(np.concatenate([[0], np.sqrt(_LEVELS), -np.sqrt(_LEVELS)]))
    return values[0] + jnp.sum((values[1:] - values[:1]) * np.tile(_WEIGHTS / 2, 2)[:, None], 0)
