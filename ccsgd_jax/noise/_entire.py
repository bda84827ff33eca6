"""Standard laws with a known MGF, from which everything about their partner follows."""

import abc
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import NoReturn

import chex
import jax
import numpy as np
from jax.typing import DTypeLike

from ccsgd_jax.noise._fourier import first_trough, logit, look_up, open_uniform, quantile_table
from ccsgd_jax.noise._series import gauss_rule, partner_recurrence
from ccsgd_jax.noise._standard import StandardLaw


class EntireLaw(StandardLaw):
    """A law that has a partner if it is admissible. Subclasses give moments and the MGF."""

    # Whether the moments are free of rounding.
    exact = True

    @abc.abstractmethod
    def exact_moments(self, order: int) -> list[Fraction]:
        """E U^k for k = 0, ..., order."""

    def moments(self, order: int) -> np.ndarray:
        return np.array(self.exact_moments(order), float)

    @property
    def obstacle(self) -> str | None:
        """Why the criteria of admissibility do not even apply, if they do not."""
        return None

    @property
    def std(self) -> float:
        """The standard deviation of U, and of V."""
        return math.sqrt(self.moments(2)[2])

    def recurrence(self, size: int) -> np.ndarray:
        """`partner_recurrence` as far as the Hankel matrix of this size."""
        return partner_recurrence(self.exact_moments(2 * size - 2))

    def partner_quantile(self, probability: jax.Array) -> jax.Array:
        """The inverse of V's distribution function."""
        return look_up(self._quantiles, logit(probability))

    def sample_partner(
        self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike
    ) -> jax.Array:
        if self.why_no_partner:
            refuse_partner(self)
        return self.partner_quantile(open_uniform(key, shape, dtype))

    def partner_rule(self, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        if self.why_no_partner:
            refuse_partner(self)
        points, weights = _partner_rule(self, nodes)
        return points.copy(), weights.copy()

    @property
    def tail_rate(self) -> float:
        return math.inf if self.why_no_partner else self.trough[0]

    @functools.cached_property
    def trough(self) -> tuple[float, float]:
        """`first_trough` of φ_U. If V exists, it is where E exp(tV) = 1 / φ_U(t) ends."""
        return first_trough(self.mgf, self.std)

    @functools.cached_property
    def _quantiles(self) -> np.ndarray:
        return quantile_table(self.mgf, self.std)


def refuse_partner(standard: StandardLaw) -> NoReturn:
    """Raises with the reason that `standard` has no partner."""
    raise ValueError(
        f"This law has no partner V: {standard.why_no_partner}. It can still correct a loss "
        "that is a polynomial in the inputs, which needs only moments."
    )


def even_moments(order: int, moment: Callable[[int], Fraction | int]) -> list[Fraction]:
    """The moments of a symmetric law, given a formula for those of even order."""
    return [Fraction(0 if k % 2 else moment(k)) for k in range(order + 1)]


@functools.lru_cache(maxsize=1024)
def _partner_rule(standard: EntireLaw, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    if nodes < 1:
        raise ValueError(f"A Gauss rule needs at least one node, but got {nodes}.")
    betas = standard.recurrence(nodes)
    if (betas <= 0).any():
        raise ValueError(
            f"This law is known precisely enough for a Gauss rule of {len(betas)} nodes, not "
            f"{nodes}. Use fewer, or rules.MonteCarlo."
        )
    return gauss_rule(betas)
