"""Makes sure that nothing which comes before the correction in a chain is dropped."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from ccsgd_jax._compat import is_called_by, is_later_in_chain
from ccsgd_jax._numerics import guard, is_none

_REMEDY = (
    "Put complex_correction first in the chain, with clipping, weight decay, freezing and "
    "MultiSteps after it"
)
# In place of `updates`, asks for a further gradient in a step whose chain is checked already.
SAME_STEP: optax.Updates = [None]


def require_first_in_chain() -> None:
    """Optax passes None through any transformation, so only the call stack shows one upstream."""
    if is_later_in_chain():
        raise ValueError(
            "Another transformation comes before complex_correction. It is given no gradient, "
            f"so its effect would be dropped. {_REMEDY}."
        )


def require_outside(wrapper: Any) -> None:
    """Refuses a wrapper that acts on incoming gradients, which the correction never reads."""
    if is_called_by(wrapper):
        name = f"optax.{wrapper.__name__}"
        raise ValueError(
            f"{name} is wrapped around complex_correction, so it would never see the corrected "
            "gradient. Put complex_correction first, and wrap only what follows: "
            f"optax.chain(complex_correction(...), {name}(optax.adam(...), ...)). Or leave it out "
            "of the chain, and pass the gradient of corrected_loss."
        )


def _fail(gap: float) -> None:
    raise ValueError(
        f"The gradients passed to complex_correction differ by {gap:.2%} from the plain gradient "
        "of the mean of loss_fn. They are replaced by the corrected gradient, so that difference "
        f"would be dropped. {_REMEDY}; put every penalty in loss_fn; and pass updates=None."
    )


def _norm(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(jnp.abs(x).astype(jnp.promote_types(x.real.dtype, jnp.float32)) ** 2))


def guard_incoming(
    corrected: optax.Updates,
    given: optax.Updates,
    plain: optax.Updates,
    rounding: float,
    axes: tuple[Hashable, ...],
) -> optax.Updates:
    """`corrected`, after a check at run time that `given` is `plain`. None marks a fixed leaf."""
    given = jax.tree.map(
        lambda ours, x: None if ours is None else jnp.asarray(x), plain, given, is_leaf=is_none
    )
    given, plain, others = lax.stop_gradient(tuple(map(jax.tree.leaves, (given, plain, corrected))))
    # A gradient that cancels to nothing, as at the naive optimum, holds only rounding.
    floor = 0.01 * sum(map(_norm, [*plain, *others])) + jnp.finfo(jnp.float32).tiny
    tolerance = max(rounding, *(float(jnp.finfo(leaf.dtype).eps) for leaf in plain)) ** 0.5

    def gap_to(plain: list[jax.Array]) -> jax.Array:
        gaps = [_norm(x - y) / (_norm(y) + floor) for x, y in zip(given, plain, strict=True)]
        return jnp.stack(gaps).max()

    gap = gap_to(plain)
    if axes:  # The caller may have averaged or summed over devices already.
        gap = jnp.minimum(gap, gap_to(lax.pmean(plain, axes)))
        gap = jnp.minimum(gap, gap_to(lax.psum(plain, axes)))
    factor = guard(jnp.where(gap > tolerance, gap, 0), _fail)
    return jax.tree.map(lambda gradient: gradient * factor.astype(gradient.dtype), corrected)
