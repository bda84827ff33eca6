"""Gaussian noise as a loss sees it: k correlated linear forms for each row."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from ccsgd_jax._continuation import Bottleneck, Mode

# A standard deviation added to every form. It keeps a square root twice differentiable at θ = 0,
# and its square is near the smallest number that the type holds.
_FLOOR = {"float32": 1e-17, "float64": 1e-100}


def reduce_noise(
    cut: Bottleneck,
    values: Sequence[jax.Array],
    spread: Callable[[list[jax.Array]], dict[int, jax.Array]],
    blocks: list[jax.Array],
) -> tuple[list[jax.Array], Callable[[jax.Array], list[jax.Array]]]:
    """The forms at the observed inputs, and the map from (rows, k) normal variables to their V.

    `spread` maps arrays like `blocks`, each (rows, width), to the V of each noisy input.
    """
    rows, dtype, nodes = len(blocks[0]), blocks[0].dtype, cut.head.outputs
    axes = [node.dependence.rows if node.dependence and rows > 1 else None for node in nodes]
    widths = [node.size // rows for node in nodes]

    def as_forms(table: jax.Array) -> list[jax.Array]:
        forms, start = [], 0
        for form, axis, width in zip(observed, axes, widths, strict=True):
            shape, part = form.shape, table[:, start : start + width]
            if axis is not None:
                part = jnp.moveaxis(part.reshape(rows, *shape[:axis], *shape[axis + 1 :]), 0, axis)
            forms.append(jnp.zeros_like(form) + part.reshape(shape).astype(form.dtype))
            start += width
        return forms

    def head(noisy: dict[int, jax.Array]) -> list[jax.Array]:
        return cut.head(Mode(), [noisy.get(index, value) for index, value in enumerate(values)])

    offsets, to_blocks = jax.vjp(spread, blocks)
    observed, to_inputs = jax.vjp(head, {index: values[index] for index in offsets})
    k, slopes = sum(widths), []
    for one in jnp.eye(k, dtype=dtype) if k > 1 else [1.0]:
        slopes.append(to_blocks(*to_inputs(as_forms(jnp.full((rows, k), one, dtype))))[0])
    if k == 1:  # Flat arrays: XLA's CPU reductions are slow over a last axis of length 1.
        variance = sum(jnp.sum(block * block, 1) for block in slopes[0])
        sd = jnp.sqrt(variance + _FLOOR[dtype.name] ** 2)
        return observed, lambda variables: as_forms((sd * variables[:, 0])[:, None])
    factor = _square_root(slopes)
    return observed, lambda variables: as_forms(jnp.sum(factor * variables[:, None, :], -1))


def _square_root(slopes: list[list[jax.Array]]) -> jax.Array:
    """A (rows, k, k) factor L with L Lᵀ = J Jᵀ, given each row of J by block."""
    k, dtype = len(slopes), slopes[0][0].dtype
    floor = _FLOOR[dtype.name]
    rest = jnp.stack([jnp.concatenate(blocks, 1) for blocks in slopes], 1)
    floors = jnp.zeros_like(rest[..., :1]) + floor * jnp.eye(k, dtype=dtype)
    rest, columns = jnp.concatenate([rest, floors], 2), []
    # Gram-Schmidt, longest first: a short pivot would magnify the gradient of the longer forms.
    for _ in range(k):
        pivot = jax.nn.one_hot(jnp.argmax(jnp.sum(rest * rest, 2), 1), k, dtype=dtype)
        longest = jnp.sum(pivot[:, :, None] * rest, 1, keepdims=True)
        direction = longest / jnp.sqrt(jnp.sum(longest * longest, 2, keepdims=True))
        columns.append(jnp.sum(rest * direction, 2))
        rest = (rest - columns[-1][:, :, None] * direction) * (1 - pivot[:, :, None])
    return jnp.stack(columns, 2)
