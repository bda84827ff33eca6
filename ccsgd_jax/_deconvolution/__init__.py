"""The law of the true inputs, fitted to noisy ones, and draws from it."""

from ccsgd_jax._deconvolution._api import Deconvolution, deconvolve
