"""Which noise variables a loss sees, and how they fall into rows."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from ccsgd_jax._compat import is_named_axis
from ccsgd_jax._continuation import Bottleneck, Kind, RowMixing, narrowest
from ccsgd_jax._correction._tracing import TracedLoss
from ccsgd_jax.noise import NORMAL, StandardLaw
from ccsgd_jax.rules import Space

# Factoring the covariance of k linear forms costs k² passes over each row's variables.
_LARGEST_REDUCTION = 4


def _varying_axes(x: jax.Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


class NoisyLoss(TracedLoss):
    """A traced loss, and the variables that its mean over V must cover."""

    @property
    def kind(self) -> Kind:
        return self.dependence.kind

    @property
    def degree(self) -> float:
        """The loss's degree in the noisy inputs; infinite unless it is a polynomial."""
        return self.dependence.degree if self.kind == Kind.POLYNOMIAL else math.inf

    @property
    def has_frequency_limit(self) -> bool:
        """Whether the loss oscillates, and some partner has exponential tails."""
        rates = [source.component.standard.tail_rate for source in self.sources]
        return self.dependence.oscillates and any(map(math.isfinite, rates))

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
        return self.batch_size if self.dependence.rows >= RowMixing.SUMMED else 1

    @property
    def dimension(self) -> int:
        """How many noise variables a row has, after any reduction."""
        return self.space.dimension

    @property
    def device_axes(self) -> list[Any]:
        """The enclosing named axes along which the noisy inputs may differ."""
        axes = set(jax.sharding.get_abstract_mesh().manual_axes)
        effects: list[Any] = list(filter(is_named_axis, self.jaxpr.effects))
        axes.update(effect.name for effect in effects)
        varying = {a for s in self.sources for a in _varying_axes(self.values[s.position])}
        # An axis index is typed as varying only where JAX tracks such things.
        unsure = {axis for axis in axes if not _varying_axes(jax.lax.axis_index(axis))}
        return sorted(varying | unsure, key=str)

    def moved(self, position: int, shift: jax.Array) -> Self:
        """The same loss, with one of its inputs shifted."""
        other = copy.copy(self)
        other.values = list(self.values)
        other.values[position] += shift.astype(self.values[position].dtype)
        return other

    def without_gradient(self) -> Self:
        """The same loss, as a constant to differentiation."""
        other = copy.copy(self)
        other.values = jax.lax.stop_gradient(self.values)
        return other

    def zero_blocks(self) -> list[jax.Array]:
        """A (rows, width) array of variables for each source, on the devices of its rows."""
        blocks = []
        for source in self.sources:
            zeros = jnp.zeros_like(self.values[source.position], self.space.dtype)
            column = zeros.sum(range(self.rows > 1, zeros.ndim)).reshape(self.rows, 1)
            width = math.prod(source.component.shape) // self.rows
            blocks.append(jnp.broadcast_to(column, (self.rows, width)))
        return blocks

    def spread(self, blocks: Sequence[jax.Array | None]) -> dict[int, jax.Array]:
        """The displacement of each noisy input, by its position, given each source's variables."""
        offsets: dict[int, jax.Array] = {}
        for source, block in zip(self.sources, blocks, strict=False):
            if block is None:
                continue
            component, position = source.component, source.position
            if (standard := component.standard) != self._acts_as(standard):
                block = block * math.sqrt(standard.moments(2)[2])
            offset = component.spread(block.reshape(component.shape))
            # Adding to zeros gives V the sharding and the device axes of the inputs.
            zeros = jnp.zeros_like(self.values[position])
            offsets[position] = offsets.get(position, zeros) + offset.astype(zeros.dtype)
        return offsets

    def _acts_as(self, standard: StandardLaw) -> StandardLaw:
        """A polynomial of low degree cannot tell a law from a Gaussian of the same variance."""
        if self.degree <= 2 or (self.degree == 3 and standard.moments(3)[3] == 0):
            return NORMAL
        return standard

    @functools.cached_property
    def bottleneck(self) -> Bottleneck | None:
        """The few linear forms through which the loss sees Gaussian noise, if there are few."""
        components = [source.component for source in self.sources]
        if self._why_only_draws or self.statistics.outputs:
            return None
        if any(self._acts_as(c.standard) != NORMAL for c in components):
            return None
        cut = narrowest(self.program, by_row=self.rows > 1)
        variables = sum(math.prod(component.shape) for component in components)
        # The factor of several forms' covariance is differentiated as if for a true gradient.
        largest = _LARGEST_REDUCTION if self.dependence.true_gradient else 1
        return cut if 0 < cut.size < variables and cut.size <= largest * self.rows else None

    @property
    def _why_only_draws(self) -> str | None:
        if self.dependence.rows == RowMixing.ACROSS_DEVICES:
            return "the loss combines noisy values across devices"
        if not all(source.component.linear for source in self.sources):
            return "V comes from the contrasts of replicates"
        return None

    @functools.cached_property
    def space(self) -> Space:
        """The variables that a rule must average over."""
        sizes = [math.prod(source.component.shape) for source in self.sources]
        standards = [self._acts_as(source.component.standard) for source in self.sources]
        blocks = [
            (standard, size // self.rows) for standard, size in zip(standards, sizes, strict=True)
        ]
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
