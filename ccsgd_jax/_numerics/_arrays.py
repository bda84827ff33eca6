"""Tells numeric data from static leaves, and turns ordinary containers of numbers into arrays."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_array(leaf: Any) -> bool:
    """Whether a leaf is numeric data. Other leaves (flags, strings, functions) stay static."""
    return isinstance(leaf, jax.Array) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    )


def is_float(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_opaque(node: Any) -> bool:
    """Whether a node is an array or a module, rather than a plain container."""
    return not isinstance(node, dict | list | tuple)


def as_parameters(params: Any) -> Any:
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


def as_arrays(tree: Any) -> Any:
    """`tree` with pandas objects and lists of numbers as arrays, and NaN for missing values."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) or not (hasattr(leaf, "__array__") or type(leaf) is list):
            return leaf
        if np.ma.is_masked(leaf):
            return leaf.astype(float).filled(np.nan)
        array = np.asarray(leaf)
        # A frame with nullable or mixed numeric columns converts to objects.
        if array.dtype == object and hasattr(leaf, "iloc"):
            return leaf.to_numpy(dtype=float, na_value=np.nan)
        return array

    return jax.tree.map(convert, tree, is_leaf=is_list_of_numbers)
