"""How the expectation over V is taken. Leave `rule=None` to have one chosen."""

from ccsgd_jax.rules._base import LARGEST_DEGREE, Node, Nodes, Rule, Space
from ccsgd_jax.rules._choice import choose
from ccsgd_jax.rules._finite import Exact, Gauss
from ccsgd_jax.rules._monte_carlo import MonteCarlo
from ccsgd_jax.rules._spherical_radial import SphericalRadial

__all__ = ["Exact", "Gauss", "MonteCarlo", "Rule", "SphericalRadial"]
