"""A loss traced on one batch: its program, its class and the noise that it sees."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ccsgd_jax._arrays import as_arrays, is_array, is_float
from ccsgd_jax._continuation import (
    Bottleneck,
    Kind,
    Mode,
    Program,
    Rows,
    Trait,
    continuation,
    is_batch_statistic,
    narrowest,
    not_analytic,
)
from ccsgd_jax.noise._base import Component, Law, Unit
from ccsgd_jax.noise._gaussian import NORMAL
from ccsgd_jax.noise._omega import laws_by_leaf
from ccsgd_jax.rules._base import Space

# Factoring the covariance of k linear forms costs k² passes over each row's variables.
_LARGEST_REDUCTION = 4
# Stands for an array among the static leaves of the auxiliary output.
_ARRAY = object()


def _measurements(leaf: Any) -> jax.Array:
    array = jnp.asarray(leaf)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise ValueError(
            "Noisy inputs must be real. Pass the real and imaginary parts as two columns, and "
            "join them with jax.lax.complex inside the loss."
        )
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


@dataclasses.dataclass(frozen=True)
class Source:
    """One component of the noise, and the index of the program's input that it is added to."""

    component: Component
    position: int


class Problem:
    """Traces `loss_fn(params, inputs, *args)`. It refuses what no setting could correct.

    Attributes:
        values: the arrays that the program is called with.
        sources: the components of the noise that reach the loss.
        program: computes the loss.
        statistics: computes BatchNorm's running statistics, if the auxiliary output has any.
        trait: the loss's class; that of a constant if there is no noise.
    """

    _aux_structure: Any

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        laws: Any,
        params: Any,
        inputs: Any,
        args: Sequence[Any],
        has_aux: bool = False,
    ) -> None:
        inputs = as_arrays(inputs)
        leaf_laws = laws_by_leaf(laws, inputs)
        if not any(leaf_laws):
            raise ValueError(
                "omega gives no input any noise. Pass a variance or a law; 0 turns the correction "
                "off."
            )
        structure: Any
        leaves, structure = jax.tree.flatten((inputs, params, as_arrays(tuple(args))))
        components = self._observe(leaves, leaf_laws)
        traced = [index for index, leaf in enumerate(leaves) if is_array(leaf)]
        self.values = [jnp.asarray(leaves[index]) for index in traced]
        sources = [
            Source(component, position)
            for position, index in enumerate(traced)
            for component in components.get(index, ())
        ]

        def flat_loss(*values: jax.Array) -> list[Any]:
            given = dict(zip(traced, values, strict=True))
            x, theta, rest = structure.unflatten(given.get(i, v) for i, v in enumerate(leaves))
            loss, aux = checked_loss(loss_fn(theta, x, *rest), has_aux)
            self._aux_leaves, self._aux_structure = jax.tree.flatten(aux)
            arrays = [leaf for leaf in self._aux_leaves if is_array(leaf)]
            self._aux_leaves = [_ARRAY if is_array(leaf) else leaf for leaf in self._aux_leaves]
            return [loss, *arrays]

        noisy = {source.position for source in sources}
        traits = [
            Trait(rows=0 if x.ndim else Rows.MIXED) if i in noisy else None
            for i, x in enumerate(self.values)
        ]
        whole = continuation(jax.make_jaxpr(flat_loss)(*self.values), traits)
        self.program = Program(whole.inputs, whole.outputs[:1], whole.steps)
        self._aux = Program(whole.inputs, whole.outputs[1:], whole.steps, effects=False)
        statistics = list(filter(is_batch_statistic, self._aux.outputs))
        self.statistics = Program(whole.inputs, statistics, whole.steps, effects=False)
        self.trait = self.program.outputs[0].trait or Trait(degree=0)
        if self.trait.kind == Kind.NOT_ANALYTIC:
            raise not_analytic(self.trait)

        read = Program(whole.inputs, whole.outputs[:1], whole.steps, effects=False).read
        used = {index for index, node in zip(traced, whole.inputs, strict=True) if node in read}
        self.sources = [source for source in sources if traced[source.position] in used]
        if not used & components.keys():
            raise _ignored("noisy `inputs`", "batch")
        first = len(leaf_laws)
        trainable = {first + i for i, leaf in enumerate(jax.tree.leaves(params)) if is_float(leaf)}
        if trainable and not used & trainable:
            raise _ignored("`params`", "model")
        if self.program.outputs[0].trait is None:
            self.sources = []

    @staticmethod
    def _observe(leaves: list[Any], laws: list[Law | None]) -> dict[int, list[Component]]:
        """Replaces each noisy leaf by what the loss sees, and returns its noise."""
        components = {}
        for index, law in enumerate(laws):
            if law is not None:
                readings = _measurements(leaves[index])
                components[index], leaves[index] = law.components(readings), law.observed(readings)
        return components

    def plain_loss(self) -> jax.Array:
        """The mean loss at the observed inputs, uncorrected."""
        return jnp.mean(self.program(Mode(), self.values)[0])

    def aux(self, statistics: Sequence[jax.Array]) -> Any:
        """The loss's auxiliary output at the observed inputs, with these `statistics` in it."""
        given = dict(zip(self.statistics.outputs, statistics, strict=True))
        arrays = map(given.get, self._aux.outputs, self._aux(Mode(), self.values))
        leaves = [next(arrays) if leaf is _ARRAY else leaf for leaf in self._aux_leaves]
        return self._aux_structure.unflatten(leaves)

    @property
    def kind(self) -> Kind:
        return self.trait.kind

    @property
    def degree(self) -> float:
        """The loss's degree in the noisy inputs; infinite unless it is a polynomial."""
        return self.trait.degree if self.kind == Kind.POLYNOMIAL else math.inf

    @functools.cached_property
    def batch_size(self) -> int:
        """The length of the noisy inputs' leading axis if the noise is by row; otherwise 1."""
        sizes = {s.component.shape[0] if s.component.by_row else 1 for s in self.sources}
        return sizes.pop() if len(sizes) == 1 else 1

    @property
    def rows_separate(self) -> bool:
        """Whether the loss is a sum of terms that each see one row's noise."""
        return self.rows == self.batch_size

    @property
    def rows(self) -> int:
        """How many groups the noise falls into: the rows, or the whole batch if they interact."""
        return self.batch_size if self.trait.rows >= Rows.SUMMED else 1

    @property
    def dimension(self) -> int:
        """How many noise variables a row has, after any reduction."""
        return self.space.dimension

    @property
    def device_axes(self) -> frozenset[Any]:
        """The axes of an enclosing `shard_map` along which the noisy inputs are known to differ."""
        types = [jax.typeof(self.values[source.position]) for source in self.sources]
        return frozenset().union(*(kind.manual_axis_type.varying for kind in types))

    def zero_blocks(self) -> list[jax.Array]:
        """A (rows, width) array of variables for each source, on the devices of its rows."""
        blocks = []
        for source in self.sources:
            zeros = jnp.zeros_like(self.values[source.position], self.space.dtype)
            column = zeros.sum(range(self.rows > 1, zeros.ndim)).reshape(self.rows, 1)
            width = math.prod(source.component.shape) // self.rows
            blocks.append(jnp.broadcast_to(column, (self.rows, width)))
        return blocks

    def spread(self, blocks: list[jax.Array]) -> dict[int, jax.Array]:
        """The displacement of each noisy input, by its position, given each source's variables."""
        offsets: dict[int, jax.Array] = {}
        for source, block in zip(self.sources, blocks, strict=False):
            component, position = source.component, source.position
            if (unit := component.unit) != self._acts_as(unit):
                block = block * math.sqrt(unit.moments(2)[2])
            offset = component.spread(block.reshape(component.shape))
            # Adding to zeros gives V the sharding and the device axes of the inputs.
            zeros = jnp.zeros_like(self.values[position])
            offsets[position] = offsets.get(position, zeros) + offset.astype(zeros.dtype)
        return offsets

    def _acts_as(self, unit: Unit) -> Unit:
        """A polynomial of low degree cannot tell a law from a Gaussian of the same variance."""
        if self.degree <= 2 or (self.degree == 3 and unit.moments(3)[3] == 0):
            return NORMAL
        return unit

    @functools.cached_property
    def bottleneck(self) -> Bottleneck | None:
        """The few linear forms through which the loss sees Gaussian noise, if there are few."""
        components = [source.component for source in self.sources]
        if self._why_only_draws or self.statistics.outputs:
            return None
        if any(self._acts_as(c.unit) != NORMAL for c in components):
            return None
        cut = narrowest(self.program, by_row=self.rows > 1)
        variables = sum(math.prod(component.shape) for component in components)
        return (
            cut if 0 < cut.size < variables and cut.size <= _LARGEST_REDUCTION * self.rows else None
        )

    @property
    def _why_only_draws(self) -> str | None:
        if self.trait.rows == Rows.ACROSS_DEVICES:
            return "the loss combines noisy values across devices"
        if not all(source.component.linear for source in self.sources):
            return "V comes from the contrasts of replicates"
        return None

    @functools.cached_property
    def space(self) -> Space:
        """The variables that a rule must average over."""
        sizes = [math.prod(source.component.shape) for source in self.sources]
        units = [self._acts_as(source.component.unit) for source in self.sources]
        blocks = [(unit, size // self.rows) for unit, size in zip(units, sizes, strict=True)]
        if self.bottleneck:
            blocks = [(NORMAL, self.bottleneck.size // self.rows)]
        dtype = jnp.result_type(jnp.float32, *(self.values[s.position] for s in self.sources))
        return Space(
            blocks=tuple(blocks),
            rows=self.rows,
            degree=self.degree,
            dtype=dtype,
            interacting=not self.rows_separate,
            row_width=sum(sizes) // self.batch_size,
            why_only_draws=self._why_only_draws,
        )


def _ignored(argument: str, thing: str) -> ValueError:
    return ValueError(
        f"The loss does not depend on its {argument} argument, so nothing would be corrected. It "
        f"probably closes over the {thing}: write it as loss_fn(params, inputs, *args), and use "
        "those arguments."
    )


def checked_loss(result: Any, has_aux: bool) -> tuple[jax.Array, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise ValueError("With has_aux=True, the loss must return a pair (loss, aux).")
    loss, aux = result if has_aux else (result, None)
    if not (is_array(loss) or isinstance(loss, float)):
        raise ValueError(
            f"The loss must return one array, but returned a {type(loss).__name__}. For a pair "
            "(loss, aux), use corrected_loss(..., has_aux=True)."
        )
    if not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        raise ValueError(f"The loss must be real floating-point, but has type {loss.dtype}.")
    return loss, aux
