"""The law of the true inputs, fitted to noisy ones, and draws from it."""

from ccsgd_jax._deconvolution._api import Deconvolution, deconvolve
from ccsgd_jax._deconvolution._sample import NotDeconvolvable
from ccsgd_jax._deconvolution._true_inputs import TrueInputs
