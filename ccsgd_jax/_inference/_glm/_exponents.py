"""How noise on a design spreads the linear predictor: s(β) = 2 log E exp(β·U).

For Gaussian noise that is the variance βᵀΩβ. Each closed-form score needs only s, half its
gradient and half its Hessian. They are sums over e of `factors[e]`, which may differ by row, times
a part that does not.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ccsgd_jax.noise import StandardLaw


class Spread(NamedTuple):
    """The parts of s, (E,); of half its gradient, (E, p); and half its Hessian, given weights."""

    value: np.ndarray
    pull: np.ndarray
    curvature: Callable[[np.ndarray], np.ndarray]


class Covariances(NamedTuple):
    """Row i has the covariance Σₑ factors[e, i] · Aₑ.

    A₀ is `shared`, and has the factor 1. Each further Aₑ stands for one entry that differs by
    row: it is 1 at that one of `entries`, plus its own transpose.
    """

    shared: np.ndarray
    entries: np.ndarray
    factors: np.ndarray

    def spread(self, theta: np.ndarray, share: float) -> Spread:
        products, each = np.zeros((len(self.entries), len(theta))), np.arange(len(self.entries))
        for first, second in (self.entries.T, self.entries.T[::-1]):
            products[each, first] += theta[second]
        pull = share * np.vstack([self.shared @ theta, products])

        def curvature(weights: np.ndarray) -> np.ndarray:
            half = np.zeros_like(self.shared)
            np.add.at(half, tuple(self.entries.T), weights[1:])
            return share * (weights[0] * self.shared + half + half.T)

        return Spread(pull @ theta, pull, curvature)


class Sources(NamedTuple):
    """Every row's error is a sum of `loadings @ ε`, for independent symmetric variables ε.

    A loss made of exp(±rate·η) is corrected by M(rate·β), so s = 2 log M(rate·β) / rate².
    """

    loadings: list[tuple[StandardLaw, np.ndarray]]
    rate: float
    factors: np.ndarray = np.ones((1, 1))

    def spread(self, theta: np.ndarray, share: float) -> Spread:
        value, pull, hessian = 0.0, np.zeros(len(theta)), np.zeros((len(theta),) * 2)
        for standard, loadings in self.loadings:
            loadings = np.sqrt(share) * loadings
            level, slope, bend = _cumulant_function(standard, self.rate * theta @ loadings)
            value += 2 * level.sum() / self.rate**2
            pull += loadings @ slope / self.rate
            hessian += (loadings * bend) @ loadings.T
        return Spread(np.array([value]), pull[None], lambda weights: weights[0] * hessian)


def _cumulant_function(standard: StandardLaw, points: np.ndarray) -> tuple[np.ndarray, ...]:
    """log M and its two derivatives. M is entire, so its values on a circle give its series."""
    radius = 0.05 / np.sqrt(standard.moments(2)[2])
    circle = radius * np.exp(2j * np.pi * np.arange(12) / 12)
    series = np.fft.fft(standard.mgf(points[:, None] + circle), norm="forward").real
    slope = series[:, 1] / series[:, 0] / radius
    return np.log(series[:, 0]), slope, 2 * series[:, 2] / series[:, 0] / radius**2 - slope**2
