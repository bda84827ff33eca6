"""Train on noisy inputs and get the model that clean inputs would have given."""

from ccsgd_jax import bounds, losses, noise, rules, schedules, streaming
from ccsgd_jax._averaging import averaged_params, polyak_average, step_weighted_average
from ccsgd_jax._continuation import GrowthControl, NotAnalyticError
from ccsgd_jax._correction import HeavyTailWarning, RunawayWarning, corrected_loss
from ccsgd_jax._deconvolution import Deconvolution, deconvolve
from ccsgd_jax._evaluation import Report, Risk, check, clean_risk
from ccsgd_jax._inference import FitError, FitResult, curve_fit, fit, glm
from ccsgd_jax._train import TrainResult, train
from ccsgd_jax._transform import complex_correction, diagnostics

__all__ = [
    "Deconvolution",
    "FitError",
    "FitResult",
    "GrowthControl",
    "HeavyTailWarning",
    "NotAnalyticError",
    "Report",
    "Risk",
    "RunawayWarning",
    "TrainResult",
    "averaged_params",
    "bounds",
    "check",
    "clean_risk",
    "complex_correction",
    "corrected_loss",
    "curve_fit",
    "deconvolve",
    "diagnostics",
    "fit",
    "glm",
    "losses",
    "noise",
    "polyak_average",
    "rules",
    "schedules",
    "step_weighted_average",
    "streaming",
    "train",
]
