"""From what a user may give as `omega` to one law for each array of inputs."""

import numbers
from typing import Any

import chex
import jax
import numpy as np

from ccsgd_jax._numerics import axes_of, is_key
from ccsgd_jax.noise._columns import Columns
from ccsgd_jax.noise._gaussian import Gaussian
from ccsgd_jax.noise._law import Law
from ccsgd_jax.noise._scales import as_real
from ccsgd_jax.noise._standard import Component


class _Listed(Law):
    """A list of numbers. Only the inputs can tell whether it is an array or a pytree prefix."""

    _children = ("values", "as_array")
    _static = ("why_not_array",)

    def __init__(self, values: Any) -> None:
        self.values = as_real(values, "omega")
        self.as_array: Law | None = None
        self.why_not_array: str | None = None
        try:
            self.as_array = Gaussian(self.values)
        except ValueError as error:
            if isinstance(self.values, np.ndarray) and (self.values < 0).any():
                raise  # It is no prefix either.
            self.why_not_array = str(error)

    def components(self, inputs: jax.Array) -> list[Component]:
        return self.array_law().components(inputs)

    def array_law(self) -> Law:
        if self.as_array is None:
            raise ValueError(self.why_not_array)
        return self.as_array

    def prefix(self) -> list[Law]:
        return [_Listed(entry) if entry.ndim else Gaussian(entry) for entry in self.values]


def as_laws(omega: Any) -> Any:
    """`omega` as a pytree of laws and None: numbers are variances, and matrices covariances."""

    def convert(leaf: Any) -> Law:
        if isinstance(leaf, Law):
            return leaf
        return _Listed(leaf) if type(leaf) in (list, tuple) else Gaussian(leaf)

    return jax.tree.map(
        convert, omega, is_leaf=lambda node: isinstance(node, Law) or bool(_listed_shape(node))
    )


def _listed_shape(node: Any) -> tuple[int, ...] | None:
    """The shape of a number, or of rectangular nested lists of numbers; else None."""
    if isinstance(node, numbers.Number) or getattr(node, "ndim", None) == 0:
        return ()
    shapes = {_listed_shape(child) for child in node} if type(node) in (list, tuple) else set()
    shape = shapes.pop() if len(shapes) == 1 else None
    return None if shape is None else (len(node), *shape)


def laws_by_leaf(laws: Any, inputs: chex.ArrayTree) -> list[Law | None]:
    """The law of each of `jax.tree.leaves(inputs)`, given a prefix made by `as_laws`."""
    sequence = isinstance(inputs, list | tuple)
    if isinstance(laws, _Listed):
        laws = laws.prefix() if sequence and len(inputs) == len(laws.values) else laws.array_law()
    if isinstance(laws, dict) and len(axes := axes_of(inputs)) == 2:
        laws = _by_name(laws, list(axes[1]))
    if laws is None or isinstance(laws, Law):
        return [None if is_key(leaf) else laws for leaf in jax.tree.leaves(inputs)]
    structure: Any
    children, structure = jax.tree.flatten(laws, is_leaf=lambda node: node is not laws)
    if sequence and type(laws) in (list, tuple):
        structure, inputs = jax.tree.structure([0] * len(laws)), list(inputs)
    try:
        subtrees = structure.flatten_up_to(inputs)
    except ValueError:
        raise ValueError(
            f"omega has the structure {structure}, which is not a prefix of the inputs' "
            f"{jax.tree.structure(inputs)}. Mirror the inputs, with None for clean arrays; for "
            "different laws on the columns of one array, use noise.Columns."
        ) from None
    return [law for pair in zip(children, subtrees, strict=True) for law in laws_by_leaf(*pair)]


def _by_name(laws: dict[Any, Any], columns: list[Any]) -> Law:
    """The law of a table, from the laws of some of its columns."""
    if unknown := [name for name in laws if columns.count(name) != 1]:
        raise ValueError(
            f"omega names {unknown[0]!r}, which is not among the columns {columns[:30]} once."
        )
    return Columns([laws.get(name) for name in columns])
