"""Finite-sample bounds for SGD and for empirical risk minimisation.

The SGD bounds need an unbiased gradient. The exact corrected gradient of a fresh batch is one, for
the clean risk F. The Hoeffding bounds need a bounded loss, which a corrected loss is not.
"""

from ccsgd_jax.bounds._estimates import GradientNoise, gradient_bound, gradient_noise
from ccsgd_jax.bounds._hoeffding import (
    erm_excess_risk,
    estimation_error,
    hoeffding_tail,
    log_size,
    sample_size,
)
from ccsgd_jax.bounds._sgd import (
    nonconvex_gradient,
    sgd_gap,
    smooth_convex_gap,
    strongly_convex_error,
)

__all__ = [
    "GradientNoise",
    "erm_excess_risk",
    "estimation_error",
    "gradient_bound",
    "gradient_noise",
    "hoeffding_tail",
    "log_size",
    "nonconvex_gradient",
    "sample_size",
    "sgd_gap",
    "smooth_convex_gap",
    "strongly_convex_error",
]
