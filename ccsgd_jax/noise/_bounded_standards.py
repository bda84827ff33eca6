"""Classical laws on [−1, 1]. Each has a partner because φ_U has only real zeros."""

import dataclasses
import math
from fractions import Fraction

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ccsgd_jax.noise._entire import EntireLaw, even_moments
from ccsgd_jax.noise._fourier import logit, open_uniform
from ccsgd_jax.noise._series import from_cumulants, to_cumulants


def _sinhc(s: np.ndarray) -> np.ndarray:
    nonzero = np.where(s == 0, 1, s)
    return np.where(s == 0, 1, np.sinh(nonzero) / nonzero)


def _quarter_sine(x: jax.Array) -> jax.Array:
    """sin(πx/2) on [0, 1] to rounding error. XLA's own sine costs more than a normal draw."""
    terms = 11 if x.dtype == jnp.float64 else 7
    total = jnp.zeros_like(x)
    for k in reversed(range(1, 2 * terms, 2)):
        total = (math.pi / 2) ** k / math.factorial(k) - x * x * total
    return x * total


@dataclasses.dataclass(frozen=True)
class StandardUniform(EntireLaw):
    def exact_moments(self, order: int) -> list[Fraction]:
        return even_moments(order, lambda k: Fraction(1, k + 1))

    def mgf(self, s: np.ndarray) -> np.ndarray:
        return _sinhc(s)

    def sample(self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -1, 1)

    def partner_quantile(self, probability: jax.Array) -> jax.Array:
        return logit(probability) / math.pi

    @property
    def tail_rate(self) -> float:
        return math.pi


@dataclasses.dataclass(frozen=True)
class StandardTriangular(EntireLaw):
    def exact_moments(self, order: int) -> list[Fraction]:
        return even_moments(order, lambda k: Fraction(2, (k + 1) * (k + 2)))

    def mgf(self, s: np.ndarray) -> np.ndarray:
        return _sinhc(s / 2) ** 2

    def sample(self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return jnp.subtract(*jax.random.uniform(key, (2, *shape), dtype))

    def sample_partner(
        self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike
    ) -> jax.Array:
        u, v = (open_uniform(k, shape, dtype) for k in (key, jax.random.fold_in(key, 2**31)))
        return jnp.log(u * v / ((1 - u) * (1 - v))) / (2 * math.pi)

    @property
    def tail_rate(self) -> float:
        return 2 * math.pi


@dataclasses.dataclass(frozen=True)
class StandardSigns(EntireLaw):
    """The mean of `trials` random signs."""

    trials: int

    def exact_moments(self, order: int) -> list[Fraction]:
        cumulants = to_cumulants(even_moments(order, lambda k: 1))
        return from_cumulants([c * self.trials / self.trials**k for k, c in enumerate(cumulants)])

    def mgf(self, s: np.ndarray) -> np.ndarray:
        return np.cosh(s / self.trials) ** self.trials

    def sample(self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        if self.trials == 1:
            return jax.random.rademacher(key, shape, dtype)
        return jax.random.binomial(key, self.trials, 0.5, shape, dtype) * 2 / self.trials - 1

    def partner_quantile(self, probability: jax.Array) -> jax.Array:
        if self.trials > 1:
            return super().partner_quantile(probability)
        return jnp.log(_quarter_sine(probability) / _quarter_sine(1 - probability)) * (2 / math.pi)

    @property
    def tail_rate(self) -> float:
        return self.trials * math.pi / 2


@dataclasses.dataclass(frozen=True)
class StandardLevels(EntireLaw):
    """Equally likely, equally spaced levels: a wide uniform less one as wide as their spacing."""

    levels: int

    def exact_moments(self, order: int) -> list[Fraction]:
        n, cumulants = self.levels, to_cumulants(StandardUniform().exact_moments(order))
        return from_cumulants([c * (n**k - 1) / (n - 1) ** k for k, c in enumerate(cumulants)])

    def mgf(self, s: np.ndarray) -> np.ndarray:
        half_step = s / (self.levels - 1)
        return _sinhc(self.levels * half_step) / _sinhc(half_step)

    def sample(self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        level = jax.random.randint(key, shape, 0, self.levels).astype(dtype)
        return level * 2 / (self.levels - 1) - 1

    @property
    def tail_rate(self) -> float:
        return math.pi * (self.levels - 1) / self.levels


@dataclasses.dataclass(frozen=True)
class StandardThreePoint(EntireLaw):
    """0 with probability `p_zero`, else ±1. Past ½, φ_U has no real zero at all."""

    p_zero: float

    def exact_moments(self, order: int) -> list[Fraction]:
        return even_moments(order, lambda k: 1 - Fraction(self.p_zero) if k else 1)

    def mgf(self, s: np.ndarray) -> np.ndarray:
        return self.p_zero + (1 - self.p_zero) * np.cosh(s)

    def sample(self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        draws = jax.random.uniform(key, shape, dtype, -1, 1)
        return jnp.sign(draws) * (abs(draws) >= self.p_zero)

    @property
    def why_no_partner(self) -> str | None:
        if self.p_zero <= 0.5:
            return None
        return (
            f"a three-point law with P(0) = {self.p_zero:g}, above 1/2, makes the inverse "
            "Fourier transform of 1 / M_U negative in places"
        )

    @property
    def tail_rate(self) -> float:
        return math.inf if self.why_no_partner else math.acos(self.p_zero / (self.p_zero - 1))


@dataclasses.dataclass(frozen=True)
class StandardBeta(EntireLaw):
    """Density proportional to (1 − u²)^(alpha − 1). φ_U is a Bessel function."""

    alpha: float

    def exact_moments(self, order: int) -> list[Fraction]:
        twice = 2 * Fraction(self.alpha)
        return even_moments(order, lambda k: math.prod(j / (twice + j) for j in range(1, k, 2)))

    def mgf(self, s: np.ndarray) -> np.ndarray:
        from scipy.special import hyp0f1  # Slow to import, and rarely needed.

        return hyp0f1(self.alpha + 0.5, s**2 / 4)

    def sample(self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return 2 * jax.random.beta(key, self.alpha, self.alpha, shape, dtype) - 1
