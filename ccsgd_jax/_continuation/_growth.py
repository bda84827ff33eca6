"""Keeps the argument of each nonlinearity close to the real line."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

# The thresholds for an argument that is nonlinear in the inputs, relative to an affine one's.
_NESTED = 0.4
# The penalty's gradient on one entry at twice its threshold, relative to the loss's. Without it a
# network learns to exploit the clamp's bias, and the corrected loss runs to −∞.
_OUTLIER_STRENGTH = 2.0
# The force stops growing at this many thresholds, so that one wild row cannot swamp a batch.
_LARGEST_EXCESS = 8.0


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class GrowthControl:
    """Trades the exactness of the correction for stability, at every nonlinearity.

    Each nonlinearity has a *reach*: how far its argument may leave the real line before it meets
    a pole (π/2 for tanh, π for SiLU) or grows large (π for sin). With b the imaginary argument:

    - b is clamped to `±clamp * reach`;
    - a penalty pushes back each unit whose RMS b is over `cap * reach`, and each b that is over
      `clamp * reach`. Below both it is zero. Where the argument is itself nonlinear in the inputs,
      as after the first layer, b has heavier tails, and both thresholds are 0.4 times as large.

    The penalty enters the gradient alone, in proportion to the loss's own gradient at that row and
    layer. So the scales of the loss and of the inputs do not matter, and the cap adapts: a unit
    goes past it as far as the data's pull on that unit stands out from the gradient's noise.

    The correction also gives way, so that it does no harm where it cannot work:

    - A nonlinearity after the last layer, such as the softmax, is not pushed back, since the model
      may need to be sharp there. V shrinks instead, until that nonlinearity is at its cap.
    - Where the corrected loss is lower than any real inputs could make it, the plain gradient
      replaces a part of the corrected one, or all of it.

    Args:
        cap: the RMS at which the penalty starts, as a share of the reach. It may be traced.
        clamp: the largest argument, as a share of the reach; below 1.
        strength: the penalty's gradient at twice the cap, relative to the loss's. It may be traced.
        gives_way: False applies the whole correction always, and the penalty at every
            nonlinearity. Training can then run away, so watch held-out rows.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> correction = ccsgd.complex_correction(0.16, growth=ccsgd.GrowthControl())
    """

    cap: ArrayLike = 0.35
    clamp: float = 0.7
    strength: ArrayLike = 0.3
    gives_way: bool = True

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
        return cls(cap=math.inf, clamp=math.inf, gives_way=False)

    @property
    def is_open(self) -> bool:
        return math.isinf(self.clamp) and isinstance(self.cap, float) and math.isinf(self.cap)

    def tree_flatten(self) -> tuple[tuple[ArrayLike, ...], tuple[float, bool]]:
        return (() if self.is_open else (self.cap, self.strength)), (self.clamp, self.gives_way)

    @classmethod
    def tree_unflatten(
        cls, static: tuple[float, bool], leaves: tuple[ArrayLike, ...]
    ) -> "GrowthControl":
        clamp, gives_way = static
        return cls(leaves[0], clamp, leaves[1], gives_way) if leaves else cls.open()


def _mean_square(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    if x.ndim <= 2:
        return jnp.mean(x * x, axes, keepdims=True)
    # On images, XLA's fused CPU reduction stores every operand; a product does not.
    shape = [x.shape[axis] for axis in axes]
    weights = jnp.full(shape, 1 / math.prod(shape), x.dtype)
    own = tuple(range(len(axes)))
    if 0 in axes:  # Each order saves a transposition.
        return jnp.expand_dims(jnp.tensordot(weights, x * x, (own, axes)), axes)
    return jnp.expand_dims(jnp.tensordot(x * x, weights, (axes, own)), axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _clamped(
    offset: jax.Array, stiffness: jax.Array, limit: float, outlier: float, units: tuple[int, ...]
) -> jax.Array:
    """The clamp, with the penalty's restoring force in its gradient."""
    return jnp.clip(offset, -limit, limit)


def _clamped_forward(offset: jax.Array, stiffness: jax.Array, limit: float, *_: object) -> tuple:
    return jnp.clip(offset, -limit, limit), (offset, stiffness)


def _clamped_backward(
    limit: float, outlier: float, units: tuple[int, ...], saved: tuple, cotangent: jax.Array
) -> tuple:
    offset, stiffness = saved
    pull = lax.stop_gradient(jnp.sqrt(_mean_square(cotangent, units)))
    excess = jnp.clip(
        offset / outlier - jnp.clip(offset / outlier, -1, 1), -_LARGEST_EXCESS, _LARGEST_EXCESS
    )
    force = pull * (stiffness * offset + _OUTLIER_STRENGTH * excess)
    return jnp.where(jnp.abs(offset) > limit, 0, cotangent) + force, None


_clamped.defvjp(_clamped_forward, _clamped_backward)


def restrain(
    offset: jax.Array,
    reach: float,
    growth: GrowthControl,
    node_size: ArrayLike,
    row_axis: int,
    affine: bool,
) -> tuple[jax.Array, jax.Array]:
    """Applies the penalty and the clamp to `offset`, an argument's imaginary part.

    Returns the clamped offset, and the share of units over the cap.
    """
    # The last axis lists the units, unless it lists the rows.
    units = (offset.ndim - 1,) if offset.ndim - 1 not in (-1, row_axis) else ()
    others = tuple(range(offset.ndim - len(units)))
    inverse_size = lax.rsqrt(_mean_square(lax.stop_gradient(offset), others))
    room = reach * (1 if affine else _NESTED)
    slope = 1 / (jnp.asarray(growth.cap) * room * node_size) - inverse_size
    over = slope > 0
    stiffness = growth.strength * jnp.minimum(slope, _LARGEST_EXCESS * inverse_size)
    stiffness = lax.stop_gradient(jnp.where(over, stiffness, 0)).astype(offset.dtype)
    clamped = _clamped(offset, stiffness, growth.clamp * reach, growth.clamp * room, units)
    return clamped, jnp.mean(over, dtype=jnp.float32)


def clamp_only(
    offset: jax.Array, reach: float, growth: GrowthControl, node_size: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Applies the clamp alone. Also returns the RMS of `offset` in caps if that is over 1, or 0."""
    size = jnp.sqrt(jnp.mean(jnp.square(lax.stop_gradient(offset))))
    caps = lax.stop_gradient(size / (jnp.asarray(growth.cap) * reach * node_size))
    limit = growth.clamp * reach
    return jnp.clip(offset, -limit, limit), jnp.where(caps > 1, caps, 0).astype(jnp.float32)
