"""What an error is made of: independent standard variables, spread over the inputs."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import numpy as np
from jax.typing import DTypeLike


class StandardLaw(abc.ABC):
    """A fixed, centred law of one real variable U. Hashable, and never traced."""

    # Whether `mgf` can be evaluated.
    has_mgf = True

    @abc.abstractmethod
    def moments(self, order: int) -> np.ndarray:
        """E U^k for k = 0, ..., order."""

    @abc.abstractmethod
    def sample_partner(
        self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike
    ) -> jax.Array:
        """Independent draws of V, whose characteristic function is 1 / M_U."""

    @abc.abstractmethod
    def partner_rule(self, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        """The ascending nodes and the weights of the Gauss rule for V."""

    def sample(self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        """Independent draws of U."""
        raise ValueError(
            "This law cannot be sampled from what is known of it. To simulate its errors, give "
            "its probabilities to noise.Table."
        )

    def mgf(self, s: np.ndarray) -> np.ndarray:
        """E exp(sU). Where it is finite everywhere, `s` may be complex."""
        raise ValueError("A few moments do not determine an MGF. Use noise.FromMGF or noise.Table.")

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


class Vanishing(NamedTuple):
    """The part of a traced variance that is exactly zero, where its root has no derivative.

    Attributes:
        variance: zeros that carry its derivative. They broadcast against the variables.
        where: 1 at each entry that has vanished, and 0 elsewhere.
        is_matrix: whether the last two axes of `variance` hold a covariance.
    """

    variance: jax.Array
    where: jax.Array
    is_matrix: bool = False


@dataclasses.dataclass(frozen=True)
class Component:
    """One independent summand of the noise on an array: `spread` of i.i.d. `standard` variables.

    Attributes:
        standard: the law of each variable.
        shape: the shape of the array of variables.
        spread: maps that array to one shaped like the observed inputs.
        by_row: whether `spread` maps row r of the variables to row r of the inputs alone.
        linear: whether `spread` is linear. If not, it may only be given draws of the partner.
        entrywise: whether each variable moves one entry of the inputs, which no other one moves.
        vanishing: if given, the variables are 0, and stand for a derivative in their variance.
    """

    standard: StandardLaw
    shape: tuple[int, ...]
    spread: Callable[[jax.Array], jax.Array]
    by_row: bool
    linear: bool = True
    entrywise: bool = False
    vanishing: Vanishing | None = None


# Independent copies of a standard variable, and their coefficients along the last axis.
Term = tuple[StandardLaw, np.ndarray]
