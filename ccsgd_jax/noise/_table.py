"""A user's law, from its table of probabilities."""

import dataclasses
import decimal
import functools
from fractions import Fraction
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ccsgd_jax._numerics import axes_of, labels_of
from ccsgd_jax.noise._admissibility import CustomLaw
from ccsgd_jax.noise._independent import Independent
from ccsgd_jax.noise._partnerless import ASYMMETRIC, check_centred
from ccsgd_jax.noise._scales import as_table

# Tables that are this close to symmetric were meant to be, and were rounded to single precision.
_ROUNDING = 1e-6
_MAX_VALUES = 10_000


@dataclasses.dataclass(frozen=True)
class _TableLaw(CustomLaw):
    values: tuple[float, ...]
    chances: tuple[float, ...]
    symmetric: bool

    @property
    def obstacle(self) -> str | None:
        return None if self.symmetric else ASYMMETRIC

    def exact_moments(self, order: int) -> list[Fraction]:
        return list(_table_moments(self, order))

    def mgf(self, s: np.ndarray) -> np.ndarray:
        terms = (p * np.exp(s * u) for u, p in zip(self.values, self.chances, strict=True))
        return sum(terms, np.zeros(()))

    def sample(self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        values, chances = jnp.array(self.values, dtype), jnp.array(self.chances, dtype)
        return jax.random.choice(key, values, shape, p=chances)


@functools.lru_cache
def _table_moments(standard: _TableLaw, order: int) -> list[Fraction]:
    with decimal.localcontext(decimal.Context(prec=40 + 2 * order)):
        values = [decimal.Decimal(value) for value in standard.values]
        terms, sums = [decimal.Decimal(chance) for chance in standard.chances], []
        for k in range(order + 1):
            sums.append(Fraction(0 if k == 1 or (k % 2 and standard.symmetric) else sum(terms)))
            terms = [term * value for term, value in zip(terms, values, strict=True)]
    return [total / sums[0] for total in sums]


class Table(Independent):
    """Error that takes finitely many values. `admissibility` says whether it has a partner.

    Without one (if it is skewed, say) it corrects polynomial losses only.

    Args:
        values: at most 10,000 distinct errors, whose mean is zero.
        probabilities: one for each value. They are equal by default.

    Examples:
        >>> from ccsgd_jax import noise
        >>> law = noise.Table([-2, -1, 0, 1, 2], [0.15, 0.22, 0.26, 0.22, 0.15])
        >>> verdict = noise.admissibility(law)
        >>> verdict.admissible, verdict.numerical
        (True, True)
    """

    def __init__(self, values: Any, probabilities: Any = None) -> None:
        points = as_table(values, "values")
        chances = np.full(len(points), 1 / len(points))
        if probabilities is not None:
            chances = as_table(probabilities, "probabilities")
            chances = labels_of([values]).match(chances, axes_of(probabilities), "probabilities")
        if chances.shape != points.shape or chances.min() < 0 or abs(chances.sum() - 1) > 1e-5:
            raise ValueError(
                f"Give {len(points)} non-negative probabilities that sum to 1, one for each "
                f"value. There are {len(chances)}, from {chances.min():g} up, and they sum to "
                f"{chances.sum():g}."
            )
        points, merged = np.unique(points[chances > 0], return_inverse=True)
        chances = np.bincount(merged, chances[chances > 0]) / chances.sum()
        if len(points) > _MAX_VALUES:
            raise ValueError(
                f"The table has {len(points):,} distinct values, and the limit is "
                f"{_MAX_VALUES:,}. Round them, or use noise.Moments or noise.FromMGF."
            )
        std = float(np.sqrt(chances @ points**2))
        check_centred(chances @ points, std)
        points = (points - chances @ points) / (std or 1)
        symmetric = np.allclose(points, -points[::-1], _ROUNDING, _ROUNDING) and np.allclose(
            chances, chances[::-1], _ROUNDING, 0
        )
        if symmetric:
            points, chances = (points - points[::-1]) / 2, (chances + chances[::-1]) / 2
        standard = _TableLaw(tuple(points.tolist()), tuple(chances.tolist()), symmetric)
        super().__init__(standard, std, "values")
