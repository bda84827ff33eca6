"""From the arrays, lists, tables and pytrees that users pass to float64 NumPy, and back."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ccsgd_jax._numerics import is_array, is_list_of_numbers, is_opaque


def in_float64(tree: Any, *, parameters: bool = False) -> Any:
    """`tree` with its numeric lists, tables and arrays as NumPy arrays, and floats as float64.

    Integers stay integers unless they are `parameters`. A module's own numbers, such as a dropout
    rate, are no parameters.
    """

    def convert(node: Any) -> Any:
        if isinstance(node, bool) or (isinstance(node, int) and not parameters):
            return node
        if isinstance(node, jax.Array) and (
            not node.is_fully_addressable or jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key)
        ):
            return node
        if not (isinstance(node, list | numbers.Number) or hasattr(node, "__array__")):
            return jax.tree.map(lambda leaf: convert(leaf) if is_array(leaf) else leaf, node)
        array = np.asarray(node)
        if array.dtype.kind in "biu" and not (parameters or np.ma.is_masked(node)):
            return array
        return as_floats(node, "Every array")

    return jax.tree.map(convert, tree, is_leaf=lambda n: is_opaque(n) or is_list_of_numbers(n))


def as_floats(values: Any, name: str) -> np.ndarray:
    """`values` in float64, with NaN for the missing values of pandas and of masked arrays."""
    try:
        if np.iscomplexobj(values) or np.asarray(values).dtype.kind in "SUmM":
            raise TypeError(f"it has the type {np.asarray(values).dtype}")
        if hasattr(values, "iloc"):
            return values.to_numpy(dtype=np.float64, na_value=np.nan)
        if np.ma.isMaskedArray(values):
            return np.ma.filled(values.astype(np.float64), np.nan)
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold real numbers, but: {error}") from None


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each array of a parameter pytree lies in one flat vector.

    `fixed` holds the leaves that are not arrays, such as the activations of an Equinox module.
    """

    structure: Any
    shapes: tuple[tuple[int, ...] | None, ...]
    fixed: tuple[Any, ...]

    def unflatten(self, flat: Any) -> Any:
        """The pytree whose leaves are slices of `flat`'s first axis. Further axes are kept."""
        leaves, start = [], 0
        for shape, fixed in zip(self.shapes, self.fixed, strict=True):
            stop = start + (0 if shape is None else math.prod(shape))
            leaves.append(
                fixed if shape is None else flat[start:stop].reshape(shape + flat.shape[1:])[()]
            )
            start = stop
        return jax.tree.unflatten(self.structure, leaves)


def flatten(params: Any) -> tuple[np.ndarray, Layout, list[str]]:
    """The flat vector, its layout, and a name for each entry."""
    named, structure = jax.tree.flatten_with_path(in_float64(params, parameters=True))
    arrays = [(path, np.asarray(leaf)) for path, leaf in named if is_array(leaf)]
    flat = np.concatenate([np.zeros(0), *(leaf.ravel() for _, leaf in arrays)])
    if not (flat.size and np.isfinite(flat).all()):
        raise ValueError("The starting values must be one or more finite numbers.")
    names = [
        (jax.tree_util.keystr(path, simple=True, separator=".") or "params")
        + (str(list(index)) if index else "")
        for path, leaf in arrays
        for index in np.ndindex(leaf.shape)
    ]
    shapes = tuple(leaf.shape if is_array(leaf) else None for _, leaf in named)
    fixed = tuple(None if is_array(leaf) else leaf for _, leaf in named)
    return flat, Layout(structure, shapes, fixed), names


def identity_of(function: Callable[..., Any]) -> Any:
    """What a function is known by. A lambda in a loop is a new object with the same code."""
    return function.__code__ if inspect.isfunction(function) else type(function)
