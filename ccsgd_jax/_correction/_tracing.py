"""A loss traced on one batch, and the noise that reaches it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ccsgd_jax._continuation import (
    Dependence,
    Kind,
    Mode,
    Program,
    RowMixing,
    as_written,
    continuation,
    is_batch_statistic,
    not_analytic,
)
from ccsgd_jax._correction._batch import Batch, call_loss
from ccsgd_jax._correction._lost_state import refuse_changed_arguments, refuse_dropped_updates
from ccsgd_jax._numerics import is_array, is_float, is_opaque
from ccsgd_jax.noise import Component

# Stands for an array among the static leaves of the auxiliary output.
_ARRAY = object()


@dataclasses.dataclass(frozen=True)
class Source:
    """One component of the noise, and the index of the program's input that it is added to."""

    component: Component
    position: int


class TracedLoss:
    """Traces `loss_fn(params, inputs, *args)`. It refuses what no setting could correct.

    Attributes:
        values: the arrays that the programs are called with.
        sources: the components of the noise that reach the loss.
        vanishing: those that stand for a traced variance where it is zero.
        jaxpr: the loss and its auxiliary arrays, as they were written.
        program: computes the loss.
        statistics: computes BatchNorm's running statistics, if the auxiliary output has any.
        dependence: the loss's class; that of a constant if there is no noise.
    """

    _aux_structure: Any

    def __init__(
        self, loss_fn: Callable[..., Any], params: optax.Params, batch: Batch, has_aux: bool = False
    ) -> None:
        noisy = zip(batch.laws, jax.tree.leaves(batch.inputs), strict=True)
        components = {i: law.components(x) for i, (law, x) in enumerate(noisy) if law}
        inputs = batch.observed()
        structure: Any
        leaves, structure = jax.tree.flatten((inputs, params, batch.args))
        first, last = len(jax.tree.leaves(inputs)), len(jax.tree.leaves((inputs, params)))
        # NumPy arguments stay concrete, as in a plain call: they may be sizes, masks or powers.
        traced = [
            i
            for i, x in enumerate(leaves)
            if (is_array(x) if i < last else isinstance(x, jax.Array))
        ]
        self.values = [jnp.asarray(leaves[index]) for index in traced]

        def flat_loss(*values: jax.Array) -> list[Any]:
            given = dict(zip(traced, values, strict=True))
            before = [given.get(index, leaf) for index, leaf in enumerate(leaves)]
            x, theta, rest = structure.unflatten(before)
            modules = jax.tree.leaves((theta, rest), is_leaf=is_opaque)
            loss, aux = call_loss(loss_fn, theta, x, rest, has_aux)
            returned, self._aux_structure = jax.tree.flatten(aux)
            refuse_changed_arguments(jax.tree.leaves(modules), [*before, *returned])
            self._aux_leaves = [_ARRAY if is_array(leaf) else leaf for leaf in returned]
            return [loss, *filter(is_array, returned)]

        self.jaxpr = jax.make_jaxpr(flat_loss)(*self.values)
        refuse_dropped_updates(self.jaxpr)
        dependences = [
            Dependence(rows=0 if x.ndim else RowMixing.MIXED) if components.get(index) else None
            for index, x in zip(traced, self.values, strict=True)
        ]
        whole = continuation(self.jaxpr, dependences)
        loss, *aux = whole.outputs
        self.program, self.dependence = (
            whole.only([loss], effects=True),
            loss.dependence or Dependence(degree=0),
        )
        self._is_statistic = list(map(is_batch_statistic, aux))
        self.statistics = whole.only(list(filter(is_batch_statistic, aux)))
        if self.dependence.kind == Kind.NOT_ANALYTIC:
            raise not_analytic(self.dependence)

        read = whole.only([loss]).read
        used = {index for index, node in zip(traced, whole.inputs, strict=True) if node in read}
        if components and not used & components.keys():
            raise _ignored("noisy `inputs`", "batch")
        trainable = {index for index in range(first, last) if is_float(leaves[index])}
        if trainable and not used & trainable:
            raise _ignored("`params`", "model")
        sources = [
            Source(component, position)
            for position, index in enumerate(traced)
            for component in components.get(index, ())
            if index in used and loss.dependence
        ]
        self.sources = [source for source in sources if not source.component.vanishing]
        self.vanishing = [source for source in sources if source.component.vanishing]

    @functools.cached_property
    def _as_written(self) -> Program:
        return as_written(self.jaxpr)

    def plain_loss(self) -> jax.Array:
        """The mean loss at the observed inputs, uncorrected."""
        program = self._as_written.only(self._as_written.outputs[:1], effects=not self.sources)
        return jnp.mean(program(Mode(), self.values)[0])

    def aux(self, statistics: Sequence[jax.Array]) -> Any:
        """The loss's auxiliary output at the observed inputs, with these `statistics` in it."""
        observed = self._as_written.only(self._as_written.outputs[1:])(Mode(), self.values)
        given = iter(statistics)
        arrays = (
            next(given) if s else x for s, x in zip(self._is_statistic, observed, strict=True)
        )
        leaves = [next(arrays) if leaf is _ARRAY else leaf for leaf in self._aux_leaves]
        return self._aux_structure.unflatten(leaves)


def _ignored(argument: str, thing: str) -> ValueError:
    return ValueError(
        f"The loss does not depend on its {argument} argument, so nothing would be corrected. It "
        f"probably closes over the {thing}: write it as loss_fn(params, inputs, *args), and use "
        "those arguments."
    )
