"""The estimating equations of any loss: the gradient of its complex correction, row by row."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._continuation import GrowthControl
from ccsgd_jax._correction import corrected_loss
from ccsgd_jax._data import replicate
from ccsgd_jax._inference._solver._additivity import Reduction
from ccsgd_jax._inference._solver._chunked import Chunk, Rows
from ccsgd_jax._inference._solver._equations import Evaluation
from ccsgd_jax._inference._solver._objective import Objective, compiled, each_row
from ccsgd_jax.noise import Law

# How many chunks are dispatched before the first result is awaited.
_IN_FLIGHT = 16
# Up to this many scores are kept from the latest evaluation, for the checks and the sandwich.
_KEPT_SCORES = 2**20


@dataclasses.dataclass(frozen=True)
class LossEquations:
    """The corrected score under one rule.

    Attributes:
        rule: how the mean over V is taken.
        size: how many rows a chunk has.
        seed: 0 or 1, for a random rule's draws. They are fixed, so the equations are smooth.
    """

    objective: Objective
    data: Rows
    reduction: Reduction
    rule: Any
    size: int
    seed: int = 0
    _latest: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, compare=False)

    @property
    def rows(self) -> int:
        return self.data.count

    def on(self, data: Rows) -> "LossEquations":
        """The same loss and rule, for other data or other laws."""
        objective = dataclasses.replace(self.objective, skeleton=data.skeleton)
        return dataclasses.replace(self, objective=objective, data=data)

    @np.errstate(all="ignore")  # The solver rejects a step that overflows.
    def evaluate(self, theta: np.ndarray, share: float, basis: np.ndarray) -> Evaluation:
        sums = sum(np.asarray(out[2]) for _, out in self._run(theta, share, basis))
        loss, score, curvature, meat = np.split(sums / self.rows, [1, 2, 2 + len(theta)])
        hessian = curvature @ basis
        return Evaluation(loss[0, 0], score[0], (hessian + hessian.T) / 2, meat)

    def scores(
        self, theta: np.ndarray, basis: np.ndarray, share: float = 1.0, *, alone: bool = False
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """`alone` says that `evaluate` may never be called, so a smaller program is compiled."""
        for numbers, out in self._run(theta, share, basis, hessian=not alone):
            yield self.data.collect(numbers, out[0])

    def losses(self, theta: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """Each row's corrected loss."""
        losses = np.empty(self.rows)
        for numbers, out in self._run(theta, 1.0, basis):
            index, values = self.data.collect(numbers, out[1])
            losses[index] = values
        return losses

    def _run(
        self, theta: np.ndarray, share: float, basis: np.ndarray, hessian: bool = True
    ) -> Iterable[tuple[np.ndarray, Any]]:
        if not hessian or self.rows * len(theta) > _KEPT_SCORES:
            return self._dispatch(theta, share, basis, hessian)
        key = (theta.tobytes(), share, basis.tobytes())
        if key not in self._latest:
            self._latest.clear()
            self._latest[key] = list(self._dispatch(theta, share, basis, hessian))
        return self._latest[key]

    def _dispatch(
        self, theta: np.ndarray, share: float, basis: np.ndarray, hessian: bool
    ) -> Iterator[tuple[np.ndarray, Any]]:
        point, pending = np.vstack([theta, basis.T]), []
        for count, (numbers, chunk) in enumerate(self.data.chunks(self.size)):
            scalars = np.array([np.sqrt(share), 1 - 1 / self.rows, 2 * count + self.seed])
            static = (self.objective, self.reduction, self.rule, hessian)
            pending.append((numbers, _PROGRAM(*static, point, scalars, chunk)))
            if len(pending) > _IN_FLIGHT:
                yield pending.pop(0)
        yield from pending


def batch_loss(objective: Objective, chunk: Chunk) -> tuple[Callable[..., jax.Array], Any, Any]:
    """f(theta, inputs, weights), which gives each row's weighted loss; its omega; its inputs."""
    laws, inputs, args = objective.skeleton.merge(chunk.by_row, chunk.shared)
    leaves, structure = jax.tree.flatten(args)
    varies = objective.skeleton.by_row[len(objective.skeleton.by_row) - len(leaves) :]

    def losses(theta: jax.Array, inputs: Any, weights: jax.Array) -> jax.Array:
        def one(inputs: Any, own: list[jax.Array]) -> jax.Array:
            remaining = iter(own)
            row = [next(remaining) if v else leaf for leaf, v in zip(leaves, varies, strict=True)]
            params = objective.layout.unflatten(theta)
            return jnp.mean(objective.function(params, inputs, *jax.tree.unflatten(structure, row)))

        return weights * each_row(one)(inputs, list(itertools.compress(leaves, varies)))

    return losses, jax.tree.unflatten(jax.tree.structure(inputs), laws), inputs


def _program(
    objective: Objective,
    reduction: Reduction,
    rule: Any,
    hessian: bool,
    point: jax.Array,
    scalars: jax.Array,
    chunk: Chunk,
) -> tuple[jax.Array, ...]:
    """The rows' scores as columns and their losses; with `hessian`, also the stacked sums.

    A row's loss is the derivative of the total by that row's weight. So differentiating the
    gradient along the basis gives the Hessian and every row's score in one pass.
    """
    theta, directions, (scale, surplus, seed) = point[0], point[1:], scalars
    losses, omega, inputs = batch_loss(objective, chunk)
    omega = jax.tree.map(lambda law: scale * law, omega, is_leaf=lambda x: isinstance(x, Law))
    corrected = corrected_loss(losses, omega, rule=rule, growth=GrowthControl.open())
    real = (chunk.numbers >= 0).astype(theta.dtype)

    def total(theta: jax.Array, weights: jax.Array) -> jax.Array:
        value = len(weights) * corrected(theta, inputs, weights, key=seed.astype(jnp.uint32))
        if reduction.penalised:
            excess = objective.excess(theta, chunk.by_row, chunk.shared, reduction.summed)
            value -= surplus * excess * weights.sum()
        return value

    def gradients(theta: jax.Array) -> tuple[jax.Array, ...]:
        return jax.grad(total, (1, 0) if hessian else (1,))(theta, real)

    along = jax.vmap(lambda move: jax.jvp(gradients, (theta,), (move,)), out_axes=(None, 0))
    (values, *_), (scores, *curvature) = along(directions)
    if not hessian:
        return scores, values
    weighted = scores * real
    sums = [jnp.full(len(theta), values @ real), scores @ real, *curvature, weighted @ scores.T]
    return scores, values, replicate(jnp.vstack(sums), objective.mesh)


_PROGRAM = compiled(_program, static_argnums=(0, 1, 2, 3))
