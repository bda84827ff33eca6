"""The corrected loss: which rule it takes, and when it is refused."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax

from ccsgd_jax._continuation import (
    GrowthControl,
    Kind,
    NotAnalyticError,
    locate,
    needs_growth_control,
)
from ccsgd_jax._correction._batch import read_batch
from ccsgd_jax._correction._chunks import Reading
from ccsgd_jax._correction._continued_loss import ContinuedLoss
from ccsgd_jax._correction._estimator import mean_over_partner
from ccsgd_jax._correction._noisy_loss import NoisyLoss
from ccsgd_jax._correction._tails import check_tails
from ccsgd_jax._correction._zero_variance import derivative_at_zero
from ccsgd_jax._numerics import as_key
from ccsgd_jax.noise import as_laws
from ccsgd_jax.rules import LARGEST_DEGREE, MonteCarlo, Rule, choose


class Estimate(NamedTuple):
    """A corrected loss, and what is known about it.

    Attributes:
        loss: the mean over rows.
        exact: whether its gradient is unbiased for the clean one.
        controlled: the largest share of a nonlinearity's units that is over the cap.
        heavy_tailed: whether its variance is infinite.
    """

    loss: jax.Array
    exact: bool
    controlled: jax.Array | float = 0.0
    heavy_tailed: jax.Array | bool = False


def corrected_loss(
    loss_fn: Callable[..., Any],
    omega: Any,
    *,
    rule: Rule | None = None,
    growth: GrowthControl | None = None,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """An unbiased estimate of the clean-input loss, Re ℓ(θ; W + iV), as a function.

    Use it wherever a loss is differentiated or compared: `jax.grad`, Flax's `TrainState`, L-BFGS,
    line searches, SAM and validation.

    Args:
        loss_fn: `loss_fn(params, inputs, *args)`, in ordinary real JAX. It returns a scalar for
            the batch, or one value for each row.
        omega: the error on `inputs`: a variance, a vector of variances or a covariance matrix
            over the last axis, a law from `ccsgd.noise`, or a pytree prefix of these with `None`
            for clean leaves.
        rule: how the mean over V is taken. By default an unbiased rule is chosen.
        growth: a `GrowthControl`, to accept an approximate correction.
        has_aux: whether `loss_fn` returns `(loss, aux)`. `aux` is evaluated at the observed
            inputs and need not be analytic. BatchNorm's running statistics in it are corrected.

    Returns:
        `f(params, inputs, *args, key)`, which returns the mean over rows (and `aux`). `key` is a
        seed or a JAX key, and should be new at each step.

    Raises:
        NotAnalyticError: when `f` is traced, if the loss cannot be corrected as asked.

    Examples:
        >>> import jax.numpy as jnp
        >>> import ccsgd_jax as ccsgd
        >>> loss = ccsgd.corrected_loss(lambda slope, x: (slope * x) ** 2, 0.25)
        >>> print(loss(2.0, jnp.array([1.0]), key=0))  # 2² (1² − 0.25)
        3.0
    """
    check_options(rule, growth)
    laws = as_laws(omega)

    def corrected(params: optax.Params, inputs: chex.ArrayTree, *args: Any, key: Any) -> Any:
        traced = NoisyLoss(loss_fn, params, read_batch(laws, inputs, args), has_aux)
        key = as_key(key)
        for axis in traced.device_axes:
            key = jax.random.fold_in(key, lax.axis_index(axis))
        loss = estimate(traced, rule, growth, key).loss
        statistics = []
        if traced.statistics.outputs:
            node = MonteCarlo(1).nodes(traced.space, key).at(jnp.zeros((), jnp.int32))
            statistics = ContinuedLoss(traced, growth).statistics(node)
        return (loss, traced.aux(statistics)) if has_aux else loss

    return corrected


def check_options(rule: Any, growth: Any) -> None:
    if not isinstance(rule, Rule | None):
        raise TypeError(f"rule must be None or a rule such as rules.MonteCarlo(4); got {rule!r}.")
    if not isinstance(growth, GrowthControl | None):
        raise TypeError(f"growth must be None or an instance, GrowthControl(); got {growth!r}.")


def default_rule(traced: NoisyLoss) -> Rule:
    """The rule that `rule=None` stands for."""
    narrow = any(traced.values[source.position].dtype.itemsize < 4 for source in traced.sources)
    if narrow or not traced.sources:
        return MonteCarlo(1)  # Signed weights would magnify the rounding of 16-bit types.
    program = traced.bottleneck.tail if traced.bottleneck else traced.program
    return choose(
        traced.space,
        max(program.work / traced.rows, 1),
        traced.dependence.oscillates,
        traced.kind,
    )


@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def estimate(
    traced: NoisyLoss, rule: Rule | None, growth: GrowthControl | None, key: jax.Array
) -> Estimate:
    """Evaluates the corrected loss, or refuses to."""
    if not traced.sources:
        return Estimate(traced.plain_loss(), exact=True)
    _require_partner(traced)
    exact = traced.kind <= Kind.EXPONENTIAL
    if growth is None and not exact:
        raise needs_growth_control(traced.dependence)
    nodes = (rule or default_rule(traced)).nodes(traced.space, key)

    def mean(traced: NoisyLoss) -> Reading:
        return mean_over_partner(ContinuedLoss(traced, growth, nodes.total), nodes)

    loss, controlled = mean(traced)
    heavy_tailed: Any = False
    for source in traced.vanishing:
        loss += derivative_at_zero(traced, source, lambda moved: mean(moved)[0], loss, key)
    if exact and growth is None and (watched := check_tails(traced, nodes.random)):
        loss, heavy_tailed = loss * watched[0], watched[1]
    loss = loss.astype(traced.program.outputs[0].aval.dtype)
    return Estimate(loss, exact and nodes.unbiased and growth is None, controlled, heavy_tailed)


def _require_partner(traced: NoisyLoss) -> None:
    reason, culprit = traced.space.why_no_partner, traced.dependence.culprit
    if reason and traced.degree > LARGEST_DEGREE:
        found = f"applies {locate(culprit)}" if culprit else "has a higher or an unbounded degree."
        raise NotAnalyticError(
            f"This noise has no partner V: {reason}. Its moments correct only losses that are "
            f"polynomials of degree up to {LARGEST_DEGREE} in the inputs, but the loss {found}\n"
            "Use a polynomial model with squared error."
        )
