"""The scales and matrices of laws: their checks, and how they act on variables."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._numerics import as_floats
from ccsgd_jax.noise._standard import Component

Array = np.ndarray | jax.Array


def as_real(value: Any, name: str) -> Array:
    """`value` as finite float64 NumPy or, if it is traced, as floats that are finite or NaN."""
    array: Any
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        if jnp.iscomplexobj(array := jnp.asarray(value)):
            raise ValueError(f"{name} must hold real numbers, but is complex.")
        array = array.astype(jnp.result_type(array, jnp.float32))
    else:
        array = as_floats(value, name)
    if array.size == 0:
        raise ValueError(f"{name} is empty. Use 0 or None for inputs without error.")
    return demand(array, abs(array) < np.inf, f"{name} must be finite, but has NaN or infinity.")


def demand(array: Array, valid: Any, message: str) -> Array:
    """Raises unless all is `valid`. A traced array cannot, so it and its gradient become NaN."""
    if isinstance(array, jax.core.Tracer):
        return array * jnp.where(jnp.all(valid), 1.0, jnp.nan)
    if not np.all(valid):
        raise ValueError(message)
    return array


def as_scale(value: Any, name: str) -> Array:
    """`as_real`, for a quantity that cannot be negative."""
    scale = as_real(value, name)
    return demand(scale, scale >= 0, f"{name} must not be negative. Use 0 where there is no error.")


def square_root(variance: Array) -> Array:
    """The square root, with derivative 0 instead of infinity at 0."""
    if not isinstance(variance, jax.Array):
        return np.asarray(np.sqrt(variance))
    zero = variance == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, variance)))


def check_broadcast(scale: tuple[int, ...], inputs: tuple[int, ...]) -> None:
    """Raises unless the first shape broadcasts to the second."""
    pairs = zip(reversed(scale), reversed(inputs), strict=False)
    if len(scale) > len(inputs) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"omega has scales of shape {scale}, which do not broadcast to inputs of shape "
            f"{inputs}. Give one number, one for each feature (the last axis), or a law whose "
            "scale has one row for each row of this batch, as in noise.Gaussian(std=sd[:, None])."
        )


def noisy_columns(scale: Array) -> tuple[int, ...] | None:
    """The positions on the last axis that have error, or None if all may."""
    if isinstance(scale, jax.core.Tracer):
        return None
    noisy = np.atleast_2d(scale).any(axis=tuple(range(max(scale.ndim - 1, 1))))
    return None if noisy.all() else tuple(np.flatnonzero(noisy).tolist())


def place_columns(values: jax.Array, columns: tuple[int, ...], width: int) -> jax.Array:
    """An array of `width` columns that has `values` in `columns` and zeros in the others."""
    source = np.full(width, len(columns))
    source[list(columns)] = np.arange(len(columns))
    return jnp.take(values, source, axis=-1, mode="fill", fill_value=0)


def scale_columns(matrix: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """`matrix` times the diagonal matrix of `scale`."""
    return matrix * np.atleast_1d(scale)[..., None, :]


def compose(matrix: np.ndarray | None, inner: Array) -> np.ndarray:
    """`matrix @ inner`, where None is the identity."""
    return np.asarray(inner, float) if matrix is None else matrix @ np.asarray(inner, float)


def as_parameter(value: Any, name: str, low: float, high: float, whole: bool = False) -> float:
    """A shape parameter, which is static and lies between `low` and `high` inclusive."""
    number = as_real(value, name)
    if isinstance(number, jax.core.Tracer):
        raise ValueError(
            f"{name} fixes the shape of the law and cannot be traced. Only scales can."
        )
    if number.ndim or not low <= number <= high or (whole and number % 1):
        kind = "a whole number" if whole else "one number"
        raise ValueError(f"{name} must be {kind} from {low:g} to {high:g}, but is {value!r}.")
    return float(number)


def as_table(values: Any, name: str) -> np.ndarray:
    """A static list of numbers that fixes the shape of a law."""
    table = as_real(values, name)
    if not isinstance(table, np.ndarray) or table.ndim != 1:
        raise ValueError(
            f"{name} must be a flat list of numbers, and cannot be traced. To vary the size of "
            "the error, multiply the law by a scale."
        )
    return table


def mix(matrix: Array, part: Component) -> Component:
    """`part`, followed by a matrix of shape (..., d, k) that acts on the last axis."""

    def spread(variables: jax.Array) -> jax.Array:
        mixing = jnp.asarray(matrix, variables.dtype)
        return jnp.einsum("...k,...dk->...d", part.spread(variables), mixing, precision="highest")

    by_row = part.by_row and len(part.shape) > 1
    return dataclasses.replace(part, spread=spread, by_row=by_row, entrywise=False)


def check_matrix(matrix: tuple[int, ...], inputs: tuple[int, ...]) -> None:
    """Raises unless matrices of shape (..., d, k) have a row for each feature of the inputs."""
    if matrix[-2:-1] != inputs[-1:]:
        raise ValueError(
            f"omega is a matrix for {matrix[-2]} features, but the last axis of inputs of shape "
            f"{inputs} has another size. Give it one row for each feature; for errors that "
            "differ by row, use noise.Gaussian(std=...)."
        )
    check_broadcast(matrix[:-1], inputs)
