"""The law of the partner V, from its characteristic function 1 / M_U."""

import math
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Mgf = Callable[[np.ndarray], np.ndarray]

# In units of the standard deviation, M_U(s) ≥ cosh s and V's tails fall at least as fast as
# exp(−π|v|/2). So one grid serves every law, with truncation and aliasing below 1e-18.
_PERIOD, _MAX_FREQUENCY, _POINTS = 128.0, 45.0, 2**16
_MAX_LOGIT, _KNOTS = 24.0, 4096


def invert(mgf: Mgf, std: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A grid of v ≥ 0, with the inverse Fourier transform of 1 / M_U and its integral past v."""
    step = 2 * math.pi / _PERIOD
    k = np.arange(1, _MAX_FREQUENCY / step)
    with np.errstate(all="ignore"):
        transform = np.nan_to_num(1 / mgf(k * step / std).real)
    cosines = np.fft.rfft(np.r_[0.5, transform], _POINTS).real
    sines = -np.fft.rfft(np.r_[0, transform / k], _POINTS).imag
    fraction = np.arange(len(cosines)) / _POINTS
    return fraction * _PERIOD * std, cosines * 2 / (_PERIOD * std), 0.5 - fraction - sines / math.pi


def first_trough(mgf: Mgf, std: float) -> tuple[float, float]:
    """The first t > 0 at which φ_U(t) = M_U(it) reaches zero or stops falling, and φ_U there."""
    grid = np.linspace(0.25, 36, 4096) / std
    for _ in range(5):
        with np.errstate(all="ignore"):
            values = mgf(1j * grid).real
        stops = np.flatnonzero((values[:-1] <= 0) | (values[1:] > values[:-1]))
        if not stops.size and grid[-1] > 2 * grid[0]:
            return math.inf, 0.0
        at = stops[0] if stops.size else len(grid) - 1
        trough, value = grid[at], values[at]
        grid = np.linspace(grid[max(at - 1, 0)], grid[min(at + 1, len(grid) - 1)], len(grid))
    return float(trough), max(float(value), 0.0)


def quantile_table(mgf: Mgf, std: float) -> np.ndarray:
    """V's upper quantiles at equally spaced log-odds, in which they are nearly linear."""
    grid, _, tail = invert(mgf, std)
    end = int(np.argmax(tail < math.exp(-_MAX_LOGIT))) + 1
    logits = np.log1p(-tail[:end]) - np.log(tail[:end])
    return np.interp(np.linspace(0, _MAX_LOGIT, _KNOTS + 1), logits, grid[:end])


def look_up(table: np.ndarray, logits: jax.Array) -> jax.Array:
    """The quantiles at these log-odds. The last segment of the table extends to infinity."""
    position = abs(logits) * (_KNOTS / _MAX_LOGIT)
    index = jnp.minimum(position.astype(jnp.int32), _KNOTS - 1)
    start, rise = (
        jnp.asarray(column, logits.dtype).at[index].get(mode="promise_in_bounds")
        for column in (table[:-1], np.diff(table))
    )
    return jnp.copysign(start + (position - index.astype(logits.dtype)) * rise, logits)


def open_uniform(key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Uniform draws on (0, 1), never at an end, and exactly symmetric about ½."""
    draws = jax.random.uniform(key, shape, dtype)
    return draws + jnp.finfo(draws.dtype).eps / 2


def logit(probability: jax.Array) -> jax.Array:
    """The log-odds, by a single logarithm."""
    return jnp.log(probability / (1 - probability))
