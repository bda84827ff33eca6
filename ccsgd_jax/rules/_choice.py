"""The rule that `rule=None` stands for."""

from ccsgd_jax._continuation import Kind
from ccsgd_jax.rules._base import Rule, Space
from ccsgd_jax.rules._finite import Exact
from ccsgd_jax.rules._monte_carlo import MonteCarlo
from ccsgd_jax.rules._spherical_radial import SphericalRadial

# Multiplications for each row, over all nodes, that are cheap beside a step's fixed costs.
_NEARLY_FREE = 4_000
# The same, up to which a rule may take several nodes to remove most of the simulation variance.
_AFFORDABLE = 50_000
_LARGEST_DIMENSION = 8
_NETWORK_DRAWS = 4
# Draws that stand in for a missing partner vary so much that many exact nodes are cheaper.
_LARGEST_SIGNED_RULE = 500


def choose(space: Space, work: float, oscillates: bool, kind: Kind) -> Rule:
    """An unbiased rule with little variance for its time; `work` is one evaluation of one row."""
    if space.why_only_draws:
        return MonteCarlo(1)
    d = space.dimension
    small = d <= _LARGEST_DIMENSION
    exact = Exact.evaluations(space)
    if exact <= 3 or (exact <= 2 * _LARGEST_DIMENSION + 1 and exact * work <= _AFFORDABLE):
        return Exact()
    if space.why_no_partner and exact <= _LARGEST_SIGNED_RULE:
        return Exact()
    # One draw's outliers are what drives a controlled network astray.
    draws = (
        _NETWORK_DRAWS if kind > Kind.EXPONENTIAL and _NETWORK_DRAWS * work <= _AFFORDABLE else 1
    )
    if not space.is_gaussian:
        free = int(min(16, _NEARLY_FREE // work)) if oscillates and small else 1
        return MonteCarlo(max(draws, free))
    # Sines grow along the imaginary axis, so terms above degree 3 carry much of their variance.
    fifth = SphericalRadial(5)
    if oscillates and d <= 4 and fifth.evaluations(d) * work <= _NEARLY_FREE:
        return fifth
    return SphericalRadial(3) if small and (d + 1) * work <= _AFFORDABLE else MonteCarlo(draws)
