"""Parameters as one flat vector in float64, and back."""

import dataclasses
import itertools
import numbers
from typing import Any

import chex
import jax
import numpy as np

from ccsgd_jax._numerics import (
    as_floats,
    combine,
    is_array,
    is_float,
    is_key,
    is_list_of_numbers,
    is_opaque,
    partition,
)

MOST_PARAMETERS = 2000


@dataclasses.dataclass(frozen=True, eq=False)
class FlatParams:
    """A pytree of parameters. `settings` holds its leaves that are not arrays.

    Attributes:
        start: the flat starting values.
        names: a name for each entry.
    """

    arrays: chex.ArrayTree
    settings: Any
    start: np.ndarray
    names: list[str]

    @classmethod
    def of(cls, params: Any) -> "FlatParams":
        """Bare numbers and lists of them are parameters, but a module's dropout rate is not."""

        def convert(node: Any) -> Any:
            if isinstance(node, list | numbers.Number) or hasattr(node, "__array__"):
                return (
                    node
                    if isinstance(node, bool) or is_key(node)
                    else as_floats(node, "The starting values")
                )
            return jax.tree.map(lambda leaf: convert(leaf) if is_array(leaf) else leaf, node)

        def is_leaf(node: Any) -> bool:
            return is_opaque(node) or is_list_of_numbers(node)

        params = jax.tree.map(convert, params, is_leaf=is_leaf)
        arrays, settings = partition(params, is_float)
        start = np.concatenate([np.zeros(0), *map(np.ravel, jax.tree.leaves(arrays))])
        if not (start.size and np.isfinite(start).all()):
            raise ValueError("The starting values must be one or more finite numbers.")
        check_size(start.size, np.inf)
        names = [
            (jax.tree_util.keystr(path, simple=True, separator=".") or "params")
            + (str(list(index)) if index else "")
            for path, leaf in jax.tree.leaves_with_path(arrays)
            for index in np.ndindex(leaf.shape)
        ]
        return cls(arrays, settings, start, names)

    def unflatten(self, flat: Any) -> Any:
        """The pytree whose leaves are slices of `flat`'s first axis. Further axes are kept."""
        leaves, structure = jax.tree.flatten(self.arrays)
        ends = itertools.accumulate(leaf.size for leaf in leaves)
        parts = [
            flat[end - leaf.size : end].reshape(leaf.shape + flat.shape[1:])[()]
            for leaf, end in zip(leaves, ends, strict=True)
        ]
        return combine(jax.tree.unflatten(structure, parts), self.settings)


def check_size(parameters: int, rows: float, subject: str = "The model") -> None:
    if parameters > MOST_PARAMETERS:
        raise ValueError(
            f"{subject} has {parameters:,} parameters, and standard errors are computed for at "
            f"most {MOST_PARAMETERS:,}. For a large model, use ccsgd.train."
        )
    if rows <= parameters:
        raise ValueError(
            f"Estimating {parameters} parameters with standard errors needs more than {parameters} "
            f"rows, but there are {rows}."
        )
