"""What noisy rows say about a loss at given parameters: its risk and its gradient's variance."""

from ccsgd_jax._evaluation._check import Report, check
from ccsgd_jax._evaluation._estimators import (
    Chunk,
    Estimator,
    Extrapolated,
    MarginalLikelihood,
    MeanPrediction,
    Plain,
    Unbiased,
)
from ccsgd_jax._evaluation._gradient_variance import gradient_spread
from ccsgd_jax._evaluation._risk import clean_risk
from ccsgd_jax._evaluation._scorer import Risk, Scorer
