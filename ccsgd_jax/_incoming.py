"""Makes sure that gradients passed to the correction hold nothing that it would drop."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ccsgd_jax._runtime import when_positive


def _fail(gap: float) -> None:
    raise ValueError(
        f"The gradients passed to complex_correction differ by {gap:.2%} from the plain gradient "
        "of the mean of loss_fn. They are replaced by the corrected gradient, so that difference "
        "would be dropped. Put complex_correction first in the chain, with clipping, weight decay, "
        "freezing and MultiSteps after it; put every penalty in loss_fn; and pass updates=None."
    )


def _gap(given: Sequence[jax.Array], plain: Sequence[jax.Array]) -> jax.Array:
    """The largest relative difference in any leaf, or zero if rounding can explain it."""

    def norm(x: jax.Array) -> jax.Array:
        return jnp.linalg.norm(jnp.ravel(x).astype(jnp.promote_types(x.dtype, jnp.float32)))

    whole, gaps = norm(jnp.stack([norm(leaf) for leaf in plain])), []
    for ours, theirs in zip(plain, given, strict=True):
        rounding = float(jnp.finfo(ours.dtype).eps)
        # A leaf whose gradient cancels to nothing holds only the rounding of the others.
        gap = norm(ours - theirs) / (norm(ours) + 0.01 * whole + jnp.finfo(whole.dtype).tiny)
        gaps.append(jnp.where(gap > rounding**0.5, gap, 0))
    return jnp.stack(gaps).max()


def guard_incoming(
    corrected: list[Any], given: list[Any], plain: list[Any], axes: tuple[Hashable, ...]
) -> list[Any]:
    """`corrected`, after a check at run time that `given` is `plain`. None marks a fixed leaf."""
    given = [
        jnp.asarray(theirs) for theirs, ours in zip(given, plain, strict=True) if ours is not None
    ]
    given, plain = lax.stop_gradient((given, jax.tree.leaves(plain)))
    gap = _gap(given, plain)
    if axes:  # The caller may have averaged or summed over devices already.
        gap = jnp.minimum(gap, _gap(given, lax.pmean(plain, axes)))
        gap = jnp.minimum(gap, _gap(given, lax.psum(plain, axes)))
    zero = when_positive(gap, _fail)
    return jax.tree.map(lambda gradient: gradient + zero.astype(gradient.dtype), corrected)
