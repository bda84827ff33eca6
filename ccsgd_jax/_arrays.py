"""Tells numeric data from static leaves, and turns ordinary containers of numbers into arrays."""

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


def as_arrays(tree: Any) -> Any:
    """`tree` with pandas objects and (nested) lists of numbers as arrays."""

    def is_numbers(node: Any) -> bool:
        return (
            type(node) is list
            and bool(node)
            and all(isinstance(item, int | float | np.number) or is_numbers(item) for item in node)
        )

    def convert(leaf: Any) -> Any:
        wrapped = hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array)
        if not (wrapped or type(leaf) is list):
            return leaf
        if np.ma.is_masked(leaf):
            return leaf.astype(float).filled(np.nan)
        array = np.asarray(leaf)
        # A frame with columns of several numeric types converts to objects.
        return array.astype(float) if array.dtype == object and hasattr(leaf, "to_numpy") else array

    return jax.tree.map(convert, tree, is_leaf=is_numbers)
