"""Keeps the argument of each nonlinearity close to the real line."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class GrowthControl:
    """Trades the exactness of the correction for stability, at every nonlinearity.

    Each nonlinearity has a *reach*: how far its argument may leave the real line before it meets
    a pole (π/2 for tanh, π for SiLU) or grows large (π for sin). With b the imaginary argument:

    - a unit whose RMS b exceeds `cap * reach` is pushed back by a penalty, which is zero below
      the cap. It enters the gradient alone, and is proportional to the loss's own gradient at
      that layer, so the scales of the loss and of the inputs do not matter;
    - b is clamped to `±clamp * reach`.

    Args:
        cap: the RMS at which the penalty starts, as a share of the reach. It may be traced.
        clamp: the largest argument, as a share of the reach; below 1.
        strength: the penalty's gradient at twice the cap, relative to the loss's.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> correction = ccsgd.complex_correction(0.16, growth=ccsgd.GrowthControl())
    """

    cap: ArrayLike = 0.15
    clamp: float = 0.7
    strength: ArrayLike = 1.0

    def __post_init__(self) -> None:
        for name in ("cap", "clamp", "strength"):
            value = getattr(self, name)
            if isinstance(value, int | float) and not value > 0:
                raise ValueError(f"GrowthControl's {name} must be positive; got {value}.")
        if self.clamp >= 1 and not self.is_open:
            raise ValueError(
                f"A clamp of {self.clamp} lets arguments reach a pole. Use a value below 1, or "
                "GrowthControl.open() for no control at all."
            )

    @classmethod
    def open(cls) -> "GrowthControl":
        """No penalty and no clamp: the textbook method, with no promise that it converges."""
        return cls(cap=math.inf, clamp=math.inf)

    @property
    def is_open(self) -> bool:
        return math.isinf(self.clamp) and isinstance(self.cap, float) and math.isinf(self.cap)

    def tree_flatten(self) -> tuple[tuple[ArrayLike, ...], float]:
        return (() if self.is_open else (self.cap, self.strength)), self.clamp

    @classmethod
    def tree_unflatten(cls, clamp: float, leaves: tuple[ArrayLike, ...]) -> "GrowthControl":
        return cls(leaves[0], clamp, leaves[1]) if leaves else cls.open()


@jax.custom_vjp
def _penalised(
    anchor: jax.Array, offset: jax.Array, stiffness: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The identity, with a restoring force on `offset` in its gradient."""
    return anchor, offset


def _penalised_forward(anchor: jax.Array, offset: jax.Array, stiffness: jax.Array) -> tuple:
    return (anchor, offset), (offset, stiffness)


def _penalised_backward(saved: tuple, cotangents: tuple) -> tuple:
    offset, stiffness = saved
    on_anchor, on_offset = cotangents
    pull = lax.stop_gradient(jnp.sqrt(jnp.mean(on_anchor**2 + on_offset**2)))
    return on_anchor, on_offset + pull * stiffness * offset, None


_penalised.defvjp(_penalised_forward, _penalised_backward)


def restrain(
    anchor: jax.Array,
    offset: jax.Array,
    reach: float,
    growth: GrowthControl,
    node_size: ArrayLike,
    row_axis: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Applies the penalty and the clamp to `offset`, the part of an argument that V causes.

    Returns the anchor (the argument's other part), the offset, and the share of units over the cap.
    """
    # The last axis lists the units, unless it lists the rows.
    axes = tuple({*range(offset.ndim - 1), *([row_axis] if row_axis >= 0 else [])})
    size = jnp.sqrt(jnp.mean(lax.stop_gradient(offset) ** 2, axes, keepdims=True))
    cap = (jnp.asarray(growth.cap) * reach * node_size).astype(offset.dtype)
    over = size > cap
    stiffness = jnp.where(over, growth.strength * (1 / cap - 1 / size), 0).astype(offset.dtype)
    anchor, offset = _penalised(anchor, offset, lax.stop_gradient(stiffness))
    limit = growth.clamp * reach
    clamped = jnp.where(jnp.abs(offset) > limit, jnp.copysign(limit, offset), offset)
    return anchor, clamped, jnp.mean(over, dtype=jnp.float32)
