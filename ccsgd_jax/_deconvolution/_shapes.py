"""How an error that is not Gaussian changes the density of what is observed.

Given a row's other entries, one entry is a Gaussian plus its own error. Its density is tabulated
against the Gaussian one of the same variance, for each share of that variance that is the error's.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax.noise import NORMAL, StandardLaw

_SHARES, _POINTS, _HALF_WIDTH = 48, 4096, 32.0
# The least SD of the Gaussian part. It gives a discrete law a density, and a bounded one soft ends.
_BLUR = 0.05
# Below this the Fourier transform holds mostly rounding, and the table stays level.
_LEAST_DENSITY = 1e-10


class Density(NamedTuple):
    """Independent errors of one law.

    Attributes:
        table: by share and by standardised value, the log of the ratio of densities and its slope.
        variances: the variance of this error on each entry.
    """

    table: jax.Array
    variances: jax.Array

    def log_ratio(self, precisions: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The logarithm and its slope, at `values` in SDs of totals that have these precisions."""
        gaussian_sd = jnp.sqrt(jnp.clip(1 - self.variances * precisions, _BLUR**2, 1))
        row = jnp.rint(jnp.log(gaussian_sd) * ((_SHARES - 1) / np.log(_BLUR)))
        column = jnp.clip(jnp.rint((values / _HALF_WIDTH + 1) * (_POINTS / 2)), 0, _POINTS - 1)
        index = (row * _POINTS + column).astype(jnp.int32)
        ratio, slope = (part.at[index].get(mode="clip") for part in self.table)
        return ratio, slope


@functools.lru_cache(maxsize=16)
def shape_table(standard: StandardLaw) -> np.ndarray | None:
    """None if the law is Gaussian, or is known only by its moments."""
    if standard == NORMAL or not standard.has_mgf:
        return None
    step = 2 * _HALF_WIDTH / _POINTS
    values = np.arange(_POINTS) * step - _HALF_WIDTH
    frequencies = 2 * np.pi * np.fft.rfftfreq(_POINTS, step)
    blurs = np.geomspace(1, _BLUR, _SHARES)[:, None]
    scales = np.sqrt((1 - blurs**2) / standard.moments(2)[2])
    with np.errstate(all="ignore"):
        own = np.nan_to_num(standard.mgf(-1j * scales * frequencies))
    transform = own * np.exp(-((blurs * frequencies) ** 2) / 2)
    density = np.fft.fftshift(np.fft.irfft(transform), axes=1) / step
    ratio = np.log(np.maximum(density, _LEAST_DENSITY)) + (values**2 + np.log(2 * np.pi)) / 2
    for row, known in zip(ratio, density > _LEAST_DENSITY, strict=True):
        first, last = np.flatnonzero(known)[[0, -1]]
        row[:first], row[last:] = row[first], row[last]
    ratio[0] = 0
    return np.stack([ratio, np.gradient(ratio, step, axis=1)], dtype=np.float32).reshape(2, -1)
