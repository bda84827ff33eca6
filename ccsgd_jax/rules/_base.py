"""What a rule is given, and what it returns."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax.noise import NORMAL, StandardLaw

LARGEST_DEGREE = 16


@dataclasses.dataclass(frozen=True)
class Space:
    """The variables that a loss is averaged over: a (rows, width) array for each block.

    Attributes:
        blocks: the law and the width of each block.
        rows: how many groups of variables enter the loss additively; 1 if the rows interact.
        degree: the loss's degree if it is a polynomial; otherwise infinite.
        dtype: the variables' type.
        interacting: whether a batch of several rows had to be taken as one.
        row_width: how many variables one row of the inputs has.
        why_only_draws: the reason, if any, that weighted or shared nodes would be wrong.
    """

    blocks: tuple[tuple[StandardLaw, int], ...]
    rows: int
    degree: float
    dtype: Any
    interacting: bool
    row_width: int
    why_only_draws: str | None = None

    @property
    def dimension(self) -> int:
        return sum(width for _, width in self.blocks)

    @property
    def is_gaussian(self) -> bool:
        return all(standard == NORMAL for standard, _ in self.blocks)

    @property
    def why_no_partner(self) -> str | None:
        return next(filter(None, (standard.why_no_partner for standard, _ in self.blocks)), None)

    def split(self, variables: jax.Array) -> list[jax.Array]:
        """A (dimension,) or (rows, dimension) array as one array for each block."""
        variables = jnp.broadcast_to(variables, (self.rows, self.dimension))
        return jnp.split(variables, np.cumsum([width for _, width in self.blocks])[:-1], axis=1)


class Node(NamedTuple):
    """One point at which the loss is evaluated.

    Attributes:
        imaginary: the variables of V, by block.
        weight: a scalar, or one weight for each row. Weights sum to 1 over the nodes.
        real: a real displacement, by block, for laws whose partner is only formal.
        size: the RMS of `imaginary`, relative to that of a plain draw.
    """

    imaginary: list[jax.Array]
    weight: jax.Array | float
    real: Sequence[jax.Array | None] | None = None
    size: jax.Array | float = 1.0


class Nodes(NamedTuple):
    """A rule's nodes, made on demand so that they need not all be in memory.

    Attributes:
        total: how many there are.
        at: node number i.
        unbiased: whether the weighted sum has exactly the right mean.
        random: whether it depends on the key.
    """

    total: int
    at: Callable[[jax.Array], Node]
    unbiased: bool = True
    random: bool = True


class Rule(abc.ABC):
    """A way to take the expectation over V. Rules are hashable, and static under jit."""

    @abc.abstractmethod
    def nodes(self, space: Space, key: chex.PRNGKey) -> Nodes:
        """The nodes for one evaluation."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)
