"""Taking pytrees apart, and finding a transformation's part in an optimiser's state."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import chex
import jax
import optax

State = TypeVar("State")


def partition(
    tree: chex.ArrayTree, keep: Callable[[Any], bool] | Sequence[bool]
) -> tuple[chex.ArrayTree, chex.ArrayTree]:
    """The leaves that `keep` accepts or marks, and the others. Each has None for the other's."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = list(zip(leaves, map(keep, leaves) if callable(keep) else keep, strict=True))
    return (
        jax.tree.unflatten(structure, [leaf if kept else None for leaf, kept in pairs]),
        jax.tree.unflatten(structure, [None if kept else leaf for leaf, kept in pairs]),
    )


def is_none(node: Any) -> bool:
    return node is None


def combine(*trees: chex.ArrayTree) -> Any:
    """The inverse of `partition`: at each place, the first leaf that is not None."""
    return jax.tree.map(
        lambda *leaves: next((leaf for leaf in leaves if leaf is not None), None),
        *trees,
        is_leaf=is_none,
    )


def find_state(
    state: optax.OptState, kind: type[State] | tuple[type[State], ...], missing_message: str
) -> State:
    """The one node of class `kind` in `state`, however deeply chains and wrappers nest it."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    found = [node for node in nodes if isinstance(node, kind)]
    if not found:
        raise ValueError(missing_message)
    if len(found) > 1:
        raise ValueError(
            f"The optimiser's state holds {len(found)} parts of type {type(found[0]).__name__}, "
            "so it is not clear which one is meant. Pass only the part that you want, such as "
            "state[-1] for the last link of an optax.chain."
        )
    return found[0]


def links_after(state: optax.OptState, part: optax.OptState) -> list[optax.OptState]:
    """The states of the transformations that come after `part` in the chains that enclose it."""

    def holds_part(node: optax.OptState) -> bool:
        return any(leaf is part for leaf in jax.tree.leaves(node, is_leaf=lambda n: n is part))

    later: list[optax.OptState] = []
    while state is not part:
        children = jax.tree.leaves(state, is_leaf=lambda node, root=state: node is not root)  # type: ignore[misc]
        position = [holds_part(child) for child in children].index(True)
        # These are the states of chain and named_chain; other transformations have classes.
        if type(state) in (tuple, OrderedDict):
            later += children[position + 1 :]
        state = children[position]
    return later
