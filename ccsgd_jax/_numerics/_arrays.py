"""Tells numeric data from static leaves, and turns ordinary containers of numbers into arrays."""

import contextlib
import numbers
from decimal import Decimal
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np


def is_array(leaf: Any) -> bool:
    """Whether a leaf is numeric data. Other leaves (flags, strings, functions) stay static."""
    return isinstance(leaf, jax.Array) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUTmM"
    )


def is_float(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_opaque(node: Any) -> bool:
    """Whether a node is an array or a module, rather than a plain container."""
    return not isinstance(node, dict | list | tuple)


def as_parameters(params: chex.ArrayTree) -> chex.ArrayTree:
    """`params` with bare floats as arrays. A module's floats (a dropout rate) stay fixed."""
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, float | np.floating) else x,
        params,
        is_leaf=is_opaque,
    )


def is_list_of_numbers(node: Any) -> bool:
    first = node
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if not (isinstance(node, list) and isinstance(first, numbers.Number)):
        return False
    try:
        return np.asarray(node).dtype.kind in "biuf"
    except (TypeError, ValueError):  # A ragged list, such as [bias, weights], is a pytree.
        return False


def as_array(value: Any) -> Any:
    """A list, a table or a masked array as a NumPy array, with NaN for its missing values.

    Integers stay integers, and text stays text. What is no container is returned as it is.
    """
    if isinstance(value, jax.Array) or not (hasattr(value, "__array__") or type(value) is list):
        return value
    if np.ma.is_masked(value):
        return value.astype(float).filled(np.nan)
    array = np.asarray(value)
    # Nullable, decimal and mixed numeric columns convert to objects.
    if array.dtype == object and not any(isinstance(cell, str | bytes) for cell in array.flat):
        cells = np.where(value.isna(), np.nan, array) if hasattr(value, "isna") else array
        with contextlib.suppress(TypeError, ValueError):
            return cells.astype(float)
    return array


def as_floats(values: Any, name: str) -> np.ndarray:
    """A float64 copy of real numbers in any container."""
    try:
        array = np.asarray(as_array(list(values) if type(values) is tuple else values))
        if array.dtype.kind in "cOSUTmM" and not isinstance(values, numbers.Real | Decimal):
            raise TypeError(f"it holds {array.dtype} values, such as {array.ravel()[:1].tolist()}")
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold real numbers, in rows of one length: {error}") from None


def in_float64(leaf: Any, copy: bool = False) -> Any:
    """A leaf, in double precision if it is a real floating-point NumPy array."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    is_real = jnp.issubdtype(leaf.dtype, jnp.floating) if is_array(leaf) else False
    # A new view, since JAX remembers in which precision it has read an array object.
    return leaf.astype(np.float64 if is_real else leaf.dtype, copy=copy).view()


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
