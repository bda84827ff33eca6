"""Families, and their scores in closed form when noise enters the predictor linearly.

Every score then has the form a·x + b·Ωβ, where x is a row of the design, Ω is the covariance of
its error, and a and b depend only on the response y, on η = x·β and on s = βᵀΩβ. The
corrected scores also hold for other laws, with s and Ωβ as `_exponents` defines them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from ccsgd_jax._inference._glm._counts import cumulants
from ccsgd_jax.losses import binary_exponential, gamma, poisson, squared_error


class Score(NamedTuple):
    """a and b, and their derivatives by η and by s."""

    a: Any
    a_eta: Any
    a_s: Any
    b: Any
    b_eta: Any
    b_s: Any


ScoreFn = Callable[[np.ndarray, np.ndarray, np.ndarray], Score]


@dataclasses.dataclass(frozen=True)
class Family:
    """A response's law and link.

    Attributes:
        responses: the values that y may take, in words, and `limits` their range.
        ordinary: (η, y) to the usual loss and its two derivatives by η.
        entire: a loss without poles that has the same population minimum, and its name.
        corrected: the complex correction of that loss.
        conditional: the conditional score of Stefanski and Carroll.
        uncorrected: like `ordinary`, for an entire loss that is not the usual one.
        rate: the entire loss is made of exp(±rate·η).
    """

    link: Callable[[Any], Any]
    mean: Callable[[Any], Any]
    responses: str
    limits: tuple[float, float]
    ordinary: Callable[[np.ndarray, np.ndarray], tuple[Any, Any, Any]]
    entire: Callable[..., Any]
    entire_name: str
    corrected: ScoreFn
    conditional: ScoreFn | None = None
    uncorrected: Callable[[np.ndarray, np.ndarray], tuple[Any, Any, Any]] | None = None
    rate: float = 1.0


def _squared(eta: np.ndarray, y: np.ndarray) -> tuple[Any, Any, Any]:
    residual = eta - y
    return 0.5 * residual**2, residual, 1.0


def _corrected_squared(eta: np.ndarray, s: np.ndarray, y: np.ndarray) -> Score:
    """From ½(y − η)² − ½s."""
    return Score(eta - y, 1.0, 0.0, -1.0, 0.0, 0.0)


def _log_loss(eta: np.ndarray, y: np.ndarray) -> tuple[Any, Any, Any]:
    odds = np.exp(-np.abs(eta))
    rarer = odds / (1 + odds)
    surprise = (eta > 0) - y
    slope = surprise + np.where(eta > 0, -rarer, rarer)
    return np.log1p(odds) + surprise * eta, slope, rarer * (1 - rarer)


def _exponential(eta: np.ndarray, y: np.ndarray) -> tuple[Any, Any, Any]:
    one, zero = y * np.exp(-eta / 2), (1 - y) * np.exp(eta / 2)
    return one + zero, (zero - one) / 2, (one + zero) / 4


def _corrected_exponential(eta: np.ndarray, s: np.ndarray, y: np.ndarray) -> Score:
    """From (y·exp(−η/2) + (1 − y)·exp(η/2))·exp(−s/8)."""
    _, slope, curvature = (part * np.exp(-s / 8) for part in _exponential(eta, y))
    return Score(slope, curvature, -slope / 8, -curvature, -slope / 4, curvature / 8)


def _conditional_logistic(eta: np.ndarray, s: np.ndarray, y: np.ndarray) -> Score:
    """(H(η ± s/2) − y)(x ± Ωβ/2), with + for y = 1. A proportion mixes the two outcomes."""
    miss, false_alarm = 1 / (1 + np.exp(eta + s / 2)), 1 / (1 + np.exp(s / 2 - eta))
    one, zero = y * miss, (1 - y) * false_alarm
    one_eta, zero_eta = one * (1 - miss), zero * (1 - false_alarm)
    total, half_gap = one_eta + zero_eta, (one_eta - zero_eta) / 2
    return Score(zero - one, total, half_gap, -(one + zero) / 2, half_gap, total / 4)


def _poisson(eta: np.ndarray, y: np.ndarray) -> tuple[Any, Any, Any]:
    mean = np.exp(eta)
    return mean - y * eta, mean - y, mean


def _corrected_poisson(eta: np.ndarray, s: np.ndarray, y: np.ndarray) -> Score:
    """From exp(η − s/2) − yη."""
    mean = np.exp(eta - s / 2)
    return Score(mean - y, mean, -mean / 2, -mean, -mean, mean / 2)


def _conditional_poisson(eta: np.ndarray, s: np.ndarray, y: np.ndarray) -> Score:
    """r·(x − r·Ωβ), where r = E(Y | Δ) − y and Δ = x + y·Ωβ. The second factor is E(x | Δ)."""
    r, variance, third = cumulants(eta, s, y)
    r_s = -variance * r - third / 2
    return Score(r, variance, r_s, -r * r, -2 * r * variance, -2 * r * r_s)


def _gamma(eta: np.ndarray, y: np.ndarray) -> tuple[Any, Any, Any]:
    ratio = y * np.exp(-eta)
    return ratio + eta, 1 - ratio, ratio


def _corrected_gamma(eta: np.ndarray, s: np.ndarray, y: np.ndarray) -> Score:
    """From y·exp(−η − s/2) + η."""
    ratio = y * np.exp(-eta - s / 2)
    return Score(1 - ratio, ratio, ratio / 2, -ratio, ratio, ratio / 2)


FAMILIES = {
    "gaussian": Family(
        np.asarray,
        np.asarray,
        "finite",
        (-np.inf, np.inf),
        _squared,
        squared_error,
        "squared error",
        _corrected_squared,
    ),
    "binomial": Family(
        special.logit,
        special.expit,
        "0, 1 or a proportion (with the number of trials as weights=)",
        (0, 1),
        _log_loss,
        binary_exponential,
        "the exponential loss for log-odds",
        _corrected_exponential,
        _conditional_logistic,
        _exponential,
        rate=0.5,
    ),
    "poisson": Family(
        np.log,
        np.exp,
        "0 or more",
        (0, np.inf),
        _poisson,
        poisson,
        "the Poisson loss",
        _corrected_poisson,
        _conditional_poisson,
    ),
    "gamma": Family(
        np.log,
        np.exp,
        "positive",
        (np.nextafter(0, 1), np.inf),
        _gamma,
        gamma,
        "the gamma loss",
        _corrected_gamma,
    ),
}
