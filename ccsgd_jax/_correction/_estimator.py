"""The estimator: Re ℓ(θ; W + iV).

We observe W = Z + U, and draw V, independent of both, with E exp(itV) = 1 / E exp(tU). Then

    E exp(t(U + iV)) = 1   for every t,

so every moment of U + iV vanishes. If ℓ is entire in its inputs, its Taylor series about Z
converges everywhere, and the mean of each term but the first is 0:

    E ℓ(θ; Z + U + iV) = ℓ(θ; Z).

The right side is real, so the real part is enough. The same holds for the gradient in θ. Taking
means term by term needs integrability, which is what the classes of losses and `_tails` check.
This is the Monte Carlo corrected score of Novick and Stefanski, for any noise that has a V.
"""

import jax

from ccsgd_jax._correction._chunks import Reading, sum_over
from ccsgd_jax._correction._continued_loss import ContinuedLoss
from ccsgd_jax.rules import Nodes


def mean_over_partner(loss: ContinuedLoss, nodes: Nodes) -> Reading:
    """Σ weight × Re ℓ(θ; W + iV) over a rule's nodes V, and the share of units over the cap."""

    def term(index: jax.Array) -> Reading:
        node = nodes.at(index)
        z = loss.inputs_at(node)  # W + iV
        value = loss.weighted_mean(z, node)  # weight × ℓ(θ; W + iV)
        return value.re, value.over_cap

    return sum_over(nodes.total, term, loss.program)
