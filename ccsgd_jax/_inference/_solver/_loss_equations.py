"""The estimating equations of any loss: the gradient of its complex correction, row by row."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh

from ccsgd_jax._compat import by_value
from ccsgd_jax._continuation import GrowthControl
from ccsgd_jax._correction import Batch, NoisyLoss, estimate
from ccsgd_jax._data import (
    Additivity,
    Arrays,
    BoundLoss,
    Compiled,
    Constants,
    Dataset,
    bind_loss,
    chunks,
    each_row,
    on_copies,
    on_mesh,
    penalty,
    place,
    real_rows,
    replicate,
)
from ccsgd_jax._inference._solver._equations import Evaluation
from ccsgd_jax._inference._solver._parameters import FlatParams, check_size
from ccsgd_jax._numerics import as_key
from ccsgd_jax.rules import Rule

# How many chunks are dispatched before the first result is awaited.
_IN_FLIGHT = 16
# Up to this many scores are kept from the latest evaluation, for the checks and the sandwich.
_KEPT_SCORES = 2**20


class ScoreMixing:
    """Turns scores ψ with a lopsided Jacobian J into Jᵀ Cov(ψ)⁻¹ ψ, which is like a gradient.

    That changes neither the root nor the sandwich. The matrix is that of the naive fit.
    """

    matrix: np.ndarray | None = None

    def applied(self, here: Evaluation, share: float, basis: np.ndarray) -> Evaluation:
        if share == 0 and here.finite:
            size = np.sqrt(abs(np.outer(*[np.diag(here.jacobian)] * 2)))
            self.matrix = None
            if (abs(here.jacobian - here.jacobian.T) > 1e-3 * size).any():
                spread = here.meat + np.diag(1e-12 * np.diag(here.meat) + 1e-300)
                mixing = np.linalg.solve(spread, here.jacobian)
                self.matrix = basis @ mixing @ np.linalg.inv(basis)
        mix = functools.partial(self.of_rows, basis=basis)
        return Evaluation(None, mix(here.score), mix(here.jacobian.T).T, mix(mix(here.meat).T))

    def of_rows(self, scores: np.ndarray, basis: np.ndarray) -> np.ndarray:
        return (
            scores if self.matrix is None else scores @ np.linalg.solve(basis, self.matrix @ basis)
        )


@dataclasses.dataclass(frozen=True)
class LossEquations:
    """The corrected score under one rule.

    Attributes:
        rule: how the mean over V is taken.
        size: how many rows a chunk has.
        mixing: shared by all the rules of one fit.
        seed: 0 or 1, for a random rule's draws. They are fixed, so the equations are smooth.
    """

    loss: BoundLoss
    data: Dataset
    additivity: Additivity
    rule: Rule
    size: int
    mixing: ScoreMixing
    seed: int = 0
    _latest: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, compare=False)
    # A result keeps its programs, so that its path never runs the user's code again.
    _programs: dict[bool, Any] = dataclasses.field(default_factory=dict, init=False, compare=False)

    @property
    def rows(self) -> int:
        return self.data.size

    def on(self, data: Dataset) -> "LossEquations":
        """The same loss and rule, for other data or other laws."""
        loss = dataclasses.replace(self.loss, layout=data.layout)
        return dataclasses.replace(self, loss=loss, data=data)

    @np.errstate(all="ignore")  # The solver rejects a step that overflows.
    def evaluate(self, theta: np.ndarray, share: float, basis: np.ndarray) -> Evaluation:
        sums = sum(np.asarray(out[2]) for _, out in self._run(theta, share, basis))
        loss, score, curvature, meat = np.split(sums / self.rows, [1, 2, 2 + len(theta)])
        jacobian = (curvature @ basis).T
        if not self.loss.true_gradient:  # Then the scores are the gradient of no loss.
            return self.mixing.applied(Evaluation(None, score[0], jacobian, meat), share, basis)
        return Evaluation(loss[0, 0], score[0], (jacobian + jacobian.T) / 2, meat)

    def scores(
        self, theta: np.ndarray, basis: np.ndarray, share: float = 1.0, *, alone: bool = False
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """`alone` says that `evaluate` may never be called, so a smaller program is compiled."""
        for numbers, out in self._run(theta, share, basis, hessian=not alone):
            index, scores = real_rows(numbers, out[0], self.loss.mesh)
            yield index, self.mixing.of_rows(scores, basis)

    def losses(self, theta: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """Each row's corrected loss."""
        losses = np.empty(self.rows)
        for numbers, out in self._run(theta, 1.0, basis):
            index, values = real_rows(numbers, out[1], self.loss.mesh)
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
        static, mesh = (self.loss, self.additivity, self.rule, hessian), self.loss.mesh
        program = self._programs.setdefault(hessian, Compiled(_on_chunk, *static, small=True))
        point, pending = np.vstack([theta, basis.T]), []
        for count, (numbers, chunk) in enumerate(chunks(self.data, self.size, mesh)):
            scalars = np.array([np.sqrt(share), 1 - 1 / self.rows, 2 * count + self.seed])
            with jax.enable_x64(True), on_mesh(mesh):
                real = place(numbers >= 0, mesh, 0) if mesh else numbers >= 0
                arguments = point, scalars, real, chunk, self.data.shared
                pending.append((numbers, program.executable(self.size, *arguments)(*arguments)))
            if len(pending) > _IN_FLIGHT:
                yield pending.pop(0)
        yield from pending


def bind_flat(
    loss_fn: Callable[..., Any],
    params: FlatParams,
    data: Dataset,
    mesh: Mesh | None = None,
    inner: Any = None,
) -> BoundLoss:
    """The loss as a function of flat parameters. `inner` is the user's function inside it."""
    check_size(len(params.start), data.size)

    def flat_loss(theta: jax.Array, *arguments: Any) -> jax.Array:
        return loss_fn(params.unflatten(theta), *arguments)

    return bind_loss(flat_loss, params.start, data, 1, mesh, inner or loss_fn)[0]


def row_by_row(
    loss: BoundLoss, theta: jax.Array, chunk: Arrays, shared: Arrays, weights: jax.Array, scale: Any
) -> NoisyLoss:
    """Each row's loss, taken alone and times its weight, under the noise times `scale`."""
    laws, inputs, _ = loss.layout.merge(chunk, shared)

    def losses(theta: jax.Array, inputs: Any, weights: jax.Array) -> jax.Array:
        def one(inputs: Any, row: Arrays) -> jax.Array:
            return jnp.mean(loss.loss_fn(theta, inputs, *loss.layout.merge(row, shared).args))

        return weights * each_row(one)(inputs, chunk)

    return NoisyLoss(
        losses, theta, Batch([law and scale * law for law in laws], inputs, (weights,))
    )


def _on_chunk(
    loss: BoundLoss,
    additivity: Additivity,
    rule: Rule,
    hessian: bool,
    point: jax.Array,
    scalars: jax.Array,
    real: jax.Array,
    chunk: Arrays,
    shared: Arrays,
) -> tuple[jax.Array, ...]:
    """The rows' scores as columns and their losses; with `hessian`, also the stacked sums.

    A row's loss is the derivative of the total by that row's weight. So differentiating the
    gradient along the basis gives the Hessian and every row's score in one pass.
    """
    theta, directions, (scale, surplus, seed) = point[0], point[1:], scalars
    real, key = real.astype(theta.dtype), as_key(seed.astype(jnp.uint32))

    def total(theta: jax.Array, weights: jax.Array) -> jax.Array:
        noisy = row_by_row(loss, theta, chunk, shared, weights, scale)
        value = len(weights) * estimate(noisy, rule, GrowthControl.open(), key).loss
        if additivity.penalised:
            first, constants = [x[:1] for x in chunk], Constants(None, shared)
            once, twice = on_copies(lambda rows: loss.plain(theta, rows, constants), first, 2)
            value -= surplus * penalty(once, twice, additivity.summed) * weights.sum()
        return value

    def gradients(theta: jax.Array) -> tuple[jax.Array, ...]:
        return jax.grad(total, (1, 0) if hessian else (1,))(theta, real)

    if loss.true_gradient:
        along = jax.vmap(lambda move: jax.jvp(gradients, (theta,), (move,)), out_axes=(None, 0))
        (values, *_), (scores, *curvature) = along(directions)
    else:
        values, scores, *curvature = _under_own_rules(total, theta, real, directions)
    if not hessian:
        return scores, values
    weighted = scores * real
    sums = [jnp.full(len(theta), values @ real), scores @ real, *curvature, weighted @ scores.T]
    return scores, values, replicate(jnp.vstack(sums), loss.mesh)


def _under_own_rules(
    total: Callable[..., jax.Array], theta: jax.Array, real: jax.Array, directions: jax.Array
) -> tuple[jax.Array, ...]:
    """The user's derivative rules define the scores, but not the derivatives of the scores."""
    gradient = jaxpr_as_fun(by_value(jax.make_jaxpr(jax.grad(total, (0, 1)))(theta, real)))
    values: jax.Array
    _, pull_back, values = jax.vjp(lambda w: tuple(gradient(theta, w)), real, has_aux=True)
    try:
        along = jax.vmap(lambda move: jax.jvp(lambda t: gradient(t, real)[0], (theta,), (move,))[1])
        return values, jax.vmap(pull_back)(directions)[0], along(directions)
    except (ValueError, NotImplementedError) as error:
        raise ValueError(
            "Standard errors need the derivative of the loss's custom derivative, which JAX cannot "
            f"take ({error}). Write the function and its rule with jax.numpy, or use ccsgd.train."
        ) from error
