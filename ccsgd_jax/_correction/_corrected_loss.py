"""The corrected loss: which rule it takes, and when it is refused."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax

from ccsgd_jax._continuation import (
    BY_DECONVOLUTION,
    GrowthControl,
    Kind,
    Mode,
    NotAnalyticError,
    locate,
    needs_growth_control,
)
from ccsgd_jax._correction._batch import read_batch
from ccsgd_jax._correction._chunks import Reading
from ccsgd_jax._correction._continued_loss import ContinuedLoss
from ccsgd_jax._correction._estimator import mean_over_partner
from ccsgd_jax._correction._giving_way import (
    History,
    can_fall_without_limit,
    share_above_floor,
    share_within_cap,
)
from ccsgd_jax._correction._keyword import accepts_key_by_position
from ccsgd_jax._correction._noisy_loss import NoisyLoss
from ccsgd_jax._correction._tails import check_tails
from ccsgd_jax._correction._zero_variance import derivative_at_zero
from ccsgd_jax._numerics import as_key
from ccsgd_jax.noise import as_laws
from ccsgd_jax.rules import LARGEST_DEGREE, MonteCarlo, Rule, choose

# Folded into the key for the trial draw. No rule has this many nodes.
_TRIAL = 2**31 - 2


class Estimate(NamedTuple):
    """A corrected loss, and what is known about it.

    Attributes:
        loss: the mean over rows.
        exact: whether its gradient is unbiased for the clean one.
        controlled: positive if some nonlinearity is over its cap.
        heavy_tailed: whether its variance is infinite.
        variance_share: the share of the error's variance that is corrected, if V may shrink.
        weight: the weight in `loss` of the corrected loss; the plain loss has the rest.
        unblended: that corrected loss, if the weight may be under 1.
    """

    loss: jax.Array
    exact: bool
    controlled: jax.Array | float = 0.0
    heavy_tailed: jax.Array | bool = False
    variance_share: jax.Array | None = None
    weight: jax.Array | float = 1.0
    unblended: jax.Array | None = None

    @property
    def applied(self) -> jax.Array | float:
        """How much of the correction `loss` has."""
        return self.weight * (1.0 if self.variance_share is None else self.variance_share)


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

    @accepts_key_by_position
    def corrected(params: optax.Params, inputs: chex.ArrayTree, *args: Any, key: Any) -> Any:
        traced = NoisyLoss(loss_fn, params, read_batch(laws, inputs, args), has_aux)
        key = as_key(key)
        for axis in traced.device_axes:
            key = jax.random.fold_in(key, lax.axis_index(axis))
        result = estimate(traced, rule, growth, key)
        statistics = []
        if traced.statistics.outputs:
            node = MonteCarlo(1).nodes(traced.space, key).at(jnp.zeros((), jnp.int32))
            statistics = ContinuedLoss(traced, growth, 1, result.variance_share).statistics(node)
            if result.unblended is not None:
                pairs = zip(statistics, traced.statistics(Mode(), traced.values), strict=True)
                statistics = [_blend(result.weight, *pair) for pair in pairs]
        return (result.loss, traced.aux(statistics)) if has_aux else result.loss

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
    traced: NoisyLoss,
    rule: Rule | None,
    growth: GrowthControl | None,
    key: jax.Array,
    history: History | None = None,
) -> Estimate:
    """Evaluates the corrected loss, or refuses to."""
    if not traced.sources:
        return Estimate(traced.plain_loss(), exact=True)
    _require_partner(traced)
    exact = traced.kind <= Kind.EXPONENTIAL
    if growth is None and not exact:
        raise needs_growth_control(traced.dependence)
    nodes = (rule or default_rule(traced)).nodes(traced.space, key)
    gives_way, share = False, None
    if growth is not None and growth.gives_way and not growth.is_open:
        gives_way, share = True, share_within_cap(traced, growth, jax.random.fold_in(key, _TRIAL))

    def mean(traced: NoisyLoss) -> Reading:
        return mean_over_partner(ContinuedLoss(traced, growth, nodes.total, share), nodes)

    loss, controlled = mean(traced)
    heavy_tailed: Any = False
    for source in traced.vanishing:
        loss += derivative_at_zero(traced, source, lambda moved: mean(moved)[0], loss, key)
    if exact and growth is None and (watched := check_tails(traced, nodes.random)):
        loss, heavy_tailed = loss * watched[0], watched[1]
    if share is not None:
        controlled = jnp.maximum(controlled, 1 - share)
    weight: Any = 1.0
    unblended = None
    if gives_way and can_fall_without_limit(traced):
        unblended, plain = loss, traced.plain_loss()
        weight = share_above_floor(traced, unblended, plain, history)
        loss = _blend(weight, unblended, plain)
    loss = loss.astype(traced.program.outputs[0].aval.dtype)
    exact = exact and nodes.unbiased and growth is None
    return Estimate(loss, exact, controlled, heavy_tailed, share, weight, unblended)


@jax.numpy_dtype_promotion("standard")
def _blend(weight: Any, corrected: jax.Array, plain: jax.Array) -> jax.Array:
    return (weight * corrected + (1 - weight) * plain).astype(corrected.dtype)


def _require_partner(traced: NoisyLoss) -> None:
    reason, culprit = traced.space.why_no_partner, traced.dependence.culprit
    if reason and traced.degree > LARGEST_DEGREE:
        found = f"applies {locate(culprit)}" if culprit else "has a higher or an unbounded degree."
        raise NotAnalyticError(
            f"This noise has no partner V: {reason}. Its moments correct only losses that are "
            f"polynomials of degree up to {LARGEST_DEGREE} in the inputs, but the loss {found}\n"
            f"Use a polynomial model with squared error. {BY_DECONVOLUTION}"
        )
