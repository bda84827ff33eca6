"""Estimates with standard errors on a finite data set: `fit`, `curve_fit` and `glm`."""

from ccsgd_jax._inference._curve import curve_fit
from ccsgd_jax._inference._fit import fit
from ccsgd_jax._inference._glm import glm
from ccsgd_jax._inference._result import FitResult
from ccsgd_jax._inference._solver import FitError
