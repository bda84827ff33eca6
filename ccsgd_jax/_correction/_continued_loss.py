"""A loss at complex inputs, put through its linear forms where it has few."""

from typing import Any

import jax
import jax.numpy as jnp

from ccsgd_jax._continuation import GrowthControl, Mode, Pair
from ccsgd_jax._correction._noisy_loss import NoisyLoss
from ccsgd_jax._correction._reduction import reduce_noise
from ccsgd_jax.rules import Node


class ContinuedLoss:
    """Evaluates `loss` at the nodes of a rule that has `total` of them.

    With a `share`, V shrinks so that only that share of the error's variance is corrected.

    Attributes:
        program: what each node is put through.
    """

    def __init__(
        self,
        loss: NoisyLoss,
        growth: GrowthControl | None,
        total: int = 1,
        share: jax.Array | None = None,
    ) -> None:
        self.loss, self.total, self.program, self._share = loss, total, loss.program, share
        self.growth = None if growth is None or growth.is_open else growth
        if cut := loss.bottleneck:
            self.program = cut.tail
            self._forms = reduce_noise(cut, loss.values, loss.spread, loss.zero_blocks())
        needs_plain = self.program.needs_plain or loss.statistics.needs_plain
        self._carries_plain = bool(self.growth) and needs_plain

    def inputs_at(self, node: Node) -> list[Any]:
        """The program's operands: the observed values, moved by this node's V."""
        loss = self.loss

        def paired(x: jax.Array, real: Any, imaginary: Any) -> Pair:
            if self._share is not None:
                imaginary = imaginary * jnp.sqrt(self._share).astype(imaginary.dtype)
            return Pair(
                x if real is None else x + real, imaginary, x if self._carries_plain else None
            )

        if loss.bottleneck:
            observed, to_forms = self._forms
            forms = zip(observed, to_forms(node.imaginary[0]), strict=True)
            return [*loss.values, *(paired(x, None, v) for x, v in forms)]
        real, imaginary = loss.spread(node.real or []), loss.spread(node.imaginary)
        return [
            paired(x, real.get(i), imaginary[i]) if i in imaginary else x
            for i, x in enumerate(loss.values)
        ]

    def weighted_mean(self, operands: list[Any], node: Node) -> Pair:
        """The mean over rows, times the node's weight, which may differ by row."""
        weight, row_weights = jnp.asarray(node.weight), None
        if self.loss.space.rows > 1 and weight.ndim:
            weight, row_weights = jnp.asarray(1 / self.total), weight * self.total
        pushes = not (self.growth and self.growth.gives_way)
        mode = Mode(self.growth, node.size, row_weights, self._carries_plain, pushes=pushes)
        (value,) = self.program(mode, operands)
        if self.loss.dependence.rows >= 0:
            value = mode.weigh(value, self.loss.dependence.rows)
        dtype = jnp.promote_types(value.re.dtype, jnp.float32)
        re, im = (jnp.sum(weight) * jnp.mean(part, dtype=dtype) for part in value[:2])
        over_cap = jnp.zeros_like(re, jnp.float32) if value.over_cap is None else value.over_cap
        return Pair(re, im, over_cap=over_cap)

    def statistics(self, node: Node) -> list[jax.Array]:
        """BatchNorm's statistics at one draw: the model is trained with those of clean inputs."""
        mode = Mode(self.growth, carries_plain=self._carries_plain)
        return [pair.re for pair in self.loss.statistics(mode, self.inputs_at(node))]
