"""Finds which arrays of a data set, the scales of laws among them, have an entry for each row."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ccsgd_jax._numerics import is_array
from ccsgd_jax.noise import Law, varies_by_row

_BY_ROW, _SHARED = "by row", "shared"


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """The hashable remainder of a pytree. Each slot is _BY_ROW, _SHARED or (a static leaf,)."""

    structure: Any
    slots: tuple[Any, ...]

    @classmethod
    def split(cls, tree: Any, by_row: Sequence[bool]) -> tuple[Self, list[Any], list[Any]]:
        """The skeleton, the leaves that `by_row` marks, and the other arrays."""
        leaves, structure = jax.tree.flatten(tree)
        slots = tuple(
            _BY_ROW if varies else _SHARED if is_array(leaf) else (leaf,)
            for leaf, varies in zip(leaves, by_row, strict=True)
        )
        marked, shared = (
            [leaf for leaf, slot in zip(leaves, slots, strict=True) if slot is kind]
            for kind in (_BY_ROW, _SHARED)
        )
        return cls(structure, slots), marked, shared

    @property
    def by_row(self) -> list[bool]:
        return [slot == _BY_ROW for slot in self.slots]

    def merge(self, by_row: Sequence[Any], shared: Sequence[Any]) -> Any:
        sources = {_BY_ROW: iter(by_row), _SHARED: iter(shared)}
        leaves = [next(sources[slot]) if isinstance(slot, str) else slot[0] for slot in self.slots]
        return jax.tree.unflatten(self.structure, leaves)


def count_rows(inputs: Any) -> int:
    leaves = jax.tree.leaves(inputs)
    if not leaves or not all(is_array(x) and x.ndim and len(x) == len(leaves[0]) for x in leaves):
        raise ValueError(
            "The inputs must be numeric arrays whose first axis counts the rows, but have the "
            f"shapes {[np.shape(x) for x in leaves]}. Pass anything else in `args`."
        )
    return len(leaves[0])


def mark_rows(laws: Sequence[Law | None], inputs: Any, args: Any) -> list[bool]:
    """For each leaf of `(laws, inputs, args)`, whether its first axis counts the rows."""
    leaves, count, by_row = jax.tree.leaves(inputs), count_rows(inputs), []
    for law, leaf in zip(laws, leaves, strict=True):
        if law is not None:
            seen = jax.eval_shape(law.observed, leaf) if law.reads_replicates else leaf
            if seen.shape[:1] != (count,):
                raise ValueError(
                    "The first axis must count the rows. Stack the readings along axis 1."
                )
            law.components(leaf)  # This checks the law's shape.
            by_row += varies_by_row(law, seen.shape)
    by_row += [True] * len(leaves)
    return by_row + [is_array(arg) and arg.shape[:1] == (count,) for arg in jax.tree.leaves(args)]


def mesh_of_rows(mesh: Mesh | None) -> Mesh | None:
    """The same devices on one axis, "rows". The compiler places everything but the rows."""
    return mesh and Mesh(mesh.devices.ravel(), ("rows",), axis_types=(AxisType.Auto,))


def replicate(tree: Any, mesh: Mesh | None) -> Any:
    """Inside a compiled program, make results readable from every process."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))
