"""Estimates with standard errors on a finite data set: `fit`, `curve_fit` and `glm`."""

from ccsgd_jax._inference._curve_fit import curve_fit
from ccsgd_jax._inference._equations import FitError
from ccsgd_jax._inference._fit import fit
from ccsgd_jax._inference._glm._glm import glm
from ccsgd_jax._inference._result import FitResult

__all__ = ["FitError", "FitResult", "curve_fit", "fit", "glm"]
