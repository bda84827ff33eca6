"""Puts the columns of further data frames in the order of those that are trained on."""

from typing import Any

import jax

from ccsgd_jax._numerics import is_list_of_numbers


def columns_of(tree: Any) -> dict[Any, list[Any]]:
    """The columns of each data frame in `tree`, by its path."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_list_of_numbers)
    return {path: list(leaf.columns) for path, leaf in leaves if hasattr(leaf, "columns")}


def in_columns(tree: Any, columns: dict[Any, list[Any]], what: str) -> Any:
    """`tree`, with its data frames matched by name to `columns`."""

    def match(path: Any, leaf: Any) -> Any:
        wanted, own = columns.get(path), list(getattr(leaf, "columns", ()))
        if not wanted or not own or own == wanted:
            return leaf
        if set(own) != set(wanted) or not len(own) == len(wanted) == len(set(own)):
            raise ValueError(
                f"The columns of {what} are {own[:30]}, but the training data's are {wanted[:30]}. "
                "Give both the same names, or pass arrays, which are read by position."
            )
        return leaf[wanted]

    return jax.tree.map_with_path(match, tree, is_leaf=is_list_of_numbers) if columns else tree
