"""Laws of measurement error, and the partners that cancel them."""

from ccsgd_jax.noise._base import Law
from ccsgd_jax.noise._gaussian import Gaussian

__all__ = ["Gaussian", "Law"]
