"""What the rest of the package needs to know about an error law."""

import abc
import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import DTypeLike


class Unit(abc.ABC):
    """A fixed, centred law of one real variable U. Hashable, and never traced."""

    @abc.abstractmethod
    def moments(self, order: int) -> np.ndarray:
        """E U^k for k = 0, ..., order."""

    @abc.abstractmethod
    def sample_partner(self, key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        """Independent draws of V, whose characteristic function is 1 / M_U."""

    @abc.abstractmethod
    def partner_rule(self, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        """The ascending nodes and the weights of the Gauss rule for V."""

    @property
    def why_no_partner(self) -> str | None:
        """The reason that V does not exist, as a clause for an error message; else None."""
        return None

    @property
    def tail_rate(self) -> float:
        """E exp(sV) is finite exactly when |s| is below this."""
        return math.inf

    def inverse_moments(self, order: int) -> np.ndarray:
        """The moments of a formal X that makes those of U + X vanish. X = iV if V exists."""
        moments, inverse = self.moments(order), [1.0]
        for n in range(1, order + 1):
            inverse.append(-sum(math.comb(n, k) * moments[n - k] * inverse[k] for k in range(n)))
        return np.array(inverse)


@dataclasses.dataclass(frozen=True)
class Component:
    """One independent summand of the noise on an array: `spread` of i.i.d. `unit` variables.

    Attributes:
        unit: the law of each variable.
        shape: the shape of the array of variables.
        spread: maps that array to one shaped like the observed inputs.
        by_row: whether `spread` maps row r of the variables to row r of the inputs alone.
        linear: whether `spread` is linear. If not, it may only be given draws of the partner.
    """

    unit: Unit
    shape: tuple[int, ...]
    spread: Callable[[jax.Array], jax.Array]
    by_row: bool
    linear: bool = True


class Law(abc.ABC):
    """The law of the error on one array of inputs. Every law is a pytree."""

    @abc.abstractmethod
    def components(self, inputs: jax.Array) -> list[Component]:
        """The independent summands of the error on `inputs`, whose shape is checked here.

        Columns known to be free of error get no variables, so the list may be empty.
        """

    def observed(self, inputs: jax.Array) -> jax.Array:
        """What the loss sees."""
        return inputs
