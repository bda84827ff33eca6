"""The laws of SGD's error near a minimum, and of the random-scaling ratio."""

import functools

import numpy as np
from scipy import integrate, optimize, special

from ccsgd_jax.streaming._optimizers import Settings

_NODES = 1500


def linear_response(
    curvatures: np.ndarray, settings: Settings, t: float, averaged: bool
) -> tuple[np.ndarray, np.ndarray]:
    """How the error after t steps depends on the gradient noise and on the start.

    Along an eigenvector of the Hessian the error obeys e_s = (1 − η_s λ) e_{s−1} − η_s ξ_s, so an
    estimate Σ w_s e_s equals b_0 e_0 − Σ η_s b_s ξ_s, with b_s = w_s + (1 − η_{s+1} λ) b_{s+1}.
    As t grows this gives the covariance of the central limit law, at α < 1 and at α = 1 alike.

    Returns:
        K, such that the covariance is K ∘ S in the eigenbasis; and b_0 for each eigenvalue.
    """
    c, gamma, alpha, power, burn_in = settings

    def step(s: np.ndarray) -> np.ndarray:
        return c / (s + gamma) ** alpha

    def weight(s: np.ndarray) -> np.ndarray:
        if not averaged:
            return 1.0 * (s == t)
        total = special.poch(t - burn_in, power + 1) / (power + 1)
        return (s > burn_in) * special.poch(np.maximum(s - burn_in, 1), power) / total

    # b changes quickly only near the start, the burn-in and the end. Between nodes η and w are
    # held constant, which makes the recursion a geometric sum and its cost independent of t.
    offsets = np.append(0, np.round(np.geomspace(1, t, _NODES)))
    nodes = np.concatenate([offsets, burn_in - offsets, burn_in + offsets, t - offsets])
    nodes = np.unique(nodes.clip(0, t))
    gaps, middles = np.diff(nodes), (nodes[1:] + nodes[:-1]) / 2
    rates = step(middles + 0.5)[:, None] * curvatures
    decays = (1 - rates) ** gaps[:, None]
    gains = weight(middles - 0.5)[:, None] * (1 - decays) / rates
    b = np.empty((len(nodes), len(curvatures)))
    b[-1] = weight(nodes[-1])
    for k in reversed(range(len(gaps))):
        b[k] = gains[k] + decays[k] * b[k + 1]

    influence = step(nodes[1:])[:, None] * b[1:]
    steps_per_node = (gaps + np.append(gaps[1:], 1)) / 2
    return influence.T @ (steps_per_node[:, None] * influence), b[0]


@functools.cache
def random_scaling_quantile(level: float) -> float:
    """The x with P(|W(1)| ≤ x·√Q) = level, where Q is the integral of the squared bridge of W.

    Q is independent of W(1), and E exp(−u²Q/2) = √(u / sinh u). With the normal tail written as
    P(|Z| > a) = (2/π) ∫ exp(−a² / (2 sin²φ)) dφ over (0, π/2), one integral is left.
    """

    def transform(angle: float, x: float) -> float:
        u = x / np.sin(angle)
        return np.exp(-u / 2) / np.sqrt(special.exprel(-2 * u))

    def excess(x: float) -> float:
        return 2 / np.pi * integrate.quad(transform, 0, np.pi / 2, args=(x,))[0] - (1 - level)

    return optimize.brentq(excess, 0, 100)
