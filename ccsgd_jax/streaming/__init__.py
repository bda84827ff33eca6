"""Confidence intervals from one pass of corrected SGD over a stream of independent batches."""

from ccsgd_jax.streaming._intervals import Intervals, intervals
from ccsgd_jax.streaming._optimizers import plug_in, random_scaling

__all__ = ["Intervals", "intervals", "plug_in", "random_scaling"]
