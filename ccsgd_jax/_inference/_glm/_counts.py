"""The law of a Poisson count given the sufficient statistic for its true inputs.

With a linear predictor η at the measured inputs, whose error has variance s, and a count y,

    P(k) ∝ exp(k·(η + y·s) − k²·s / 2) / k!
"""

import numpy as np
from scipy.special import gammaln

# Standard deviations to either side of the mode that the sum covers.
_REACH = 6.5
# A wider law is summed at every h-th count. Up to h = SD / 1.6 that changes it by less than 1e-8.
_SD_PER_STRIDE = 1.6
# The table of terms for this many rows stays in the processor's cache.
_BLOCK = 2048
_SPACING = 1 / 32


def cumulants(eta: np.ndarray, s: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mean minus y, the variance, and the third cumulant.

    If rows share s, the mean is a smooth function of η + y·s alone, and the others are its
    derivatives. Then a cubic spline through a short table gives it to about 1e-8.
    """
    position = (eta + y * s) / _SPACING
    first, last = np.floor(position.min()), position.max() + 1.5
    if s.size > 1 or not last - first < len(eta) / 3:
        return _summed(eta, s, y)
    knots = _SPACING * np.arange(first, last)
    mean, variance, _ = _summed(knots, s, np.zeros(1))
    rise, slope = np.diff(mean), _SPACING * variance
    cubic = slope[:-1] + slope[1:] - 2 * rise
    cell = (position - first).astype(np.intp)
    t = position - first - cell
    c0, c1, c2, c3 = (c.take(cell) for c in (mean, slope, rise - slope[:-1] - cubic, cubic))
    c3 *= t
    return (
        c0 - y + t * (c1 + t * (c2 + c3)),
        (c1 + t * (2 * c2 + 3 * c3)) / _SPACING,
        (2 * c2 + 6 * c3) / _SPACING**2,
    )


def _summed(eta: np.ndarray, s: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    """Sums over a window around the mode, at a cost that does not grow with the count."""
    s = np.maximum(s, 1e-30)
    centre = _wright_omega(eta + (y + 0.5) * s + np.log(s)) / s  # The mode, plus a half.
    if not centre.max() < 1e15:
        return (np.full_like(eta, np.nan),) * 3
    poisson_like = 1 / (1 + centre * s)
    sd = np.sqrt(centre * poisson_like)
    stride = np.maximum(np.floor(sd / _SD_PER_STRIDE), 1)
    start = stride * np.floor(np.maximum(centre - _REACH * sd - 1, 0) / stride)
    steps = np.arange(((centre + _REACH * sd + 5 * poisson_like + 2 - start) / stride).max())

    # Rows share few distinct windows, so their factorials are computed once.
    windows, window = np.unique(start + 0.5 / stride, return_inverse=True)
    some_row = np.empty(len(windows), int)
    some_row[window] = np.arange(len(window))
    factorials = gammaln(start[some_row, None] + stride[some_row, None] * steps + 1)
    factorials -= factorials[:, :1].copy()

    powers = steps ** np.arange(4)[:, None]
    exponents = np.column_stack([stride * (eta + (y - start) * s), -0.5 * stride**2 * s])
    sums = np.empty((len(eta), 4))
    for first in range(0, len(eta), _BLOCK):
        block = slice(first, first + _BLOCK)
        terms = exponents[block] @ powers[1:3]
        terms -= factorials.take(window[block], axis=0)
        np.matmul(np.exp(terms, out=terms), powers.T, out=sums[block])
    mean, square, cube = (sums[:, k] / sums[:, 0] for k in (1, 2, 3))
    variance = square - mean * mean
    third = cube - mean * (3 * variance + mean * mean)
    return start - y + stride * mean, stride**2 * variance, stride * stride**2 * third


def _wright_omega(x: np.ndarray) -> np.ndarray:
    """The w with w + log w = x, to 1e-7: two Newton steps, five times as fast as SciPy's."""
    x = np.maximum(x, -700)
    w = np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
    w *= 1 - np.log1p(w) / (2 + w)
    for _ in range(2):
        w *= (1 + x - np.log(w)) / (1 + w)
    return w
