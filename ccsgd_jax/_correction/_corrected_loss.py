"""The corrected loss: where a noise law, a continuation and a rule meet."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ccsgd_jax._continuation import (
    GrowthControl,
    Kind,
    Mode,
    NotAnalyticError,
    Pair,
    Program,
    locate,
    needs_growth_control,
)
from ccsgd_jax._correction._chunks import sum_over
from ccsgd_jax._correction._noisy_loss import NoisyLoss
from ccsgd_jax._correction._reduction import reduce_noise
from ccsgd_jax._correction._tails import check_tails
from ccsgd_jax._numerics import as_key
from ccsgd_jax.noise import as_laws, matched
from ccsgd_jax.rules import LARGEST_DEGREE, MonteCarlo, Node, Rule, choose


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

    def corrected(params: Any, inputs: Any, *args: Any, key: Any) -> Any:
        ordered = matched(omega, inputs)
        noise = laws if ordered is omega else as_laws(ordered)
        problem = NoisyLoss(loss_fn, noise, params, inputs, args, has_aux)
        key = as_key(key)
        for axis in problem.device_axes:
            key = jax.random.fold_in(key, lax.axis_index(axis))
        loss = estimate(problem, rule, growth, key).loss
        return (loss, problem.aux(_clean_statistics(problem, growth, key))) if has_aux else loss

    return corrected


def check_options(rule: Any, growth: Any) -> None:
    if not isinstance(rule, Rule | None):
        raise TypeError(f"rule must be None or a rule such as rules.MonteCarlo(4); got {rule!r}.")
    if not isinstance(growth, GrowthControl | None):
        raise TypeError(f"growth must be None or an instance, GrowthControl(); got {growth!r}.")


def default_rule(problem: NoisyLoss) -> Rule:
    """The rule that `rule=None` stands for."""
    narrow = any(problem.values[source.position].dtype.itemsize < 4 for source in problem.sources)
    if narrow or not problem.sources:
        return MonteCarlo(1)  # Signed weights would magnify the rounding of 16-bit types.
    program = problem.bottleneck.tail if problem.bottleneck else problem.program
    return choose(
        problem.space,
        max(program.work / problem.rows, 1),
        problem.dependence.oscillates,
        problem.kind,
    )


@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def estimate(
    problem: NoisyLoss, rule: Rule | None, growth: GrowthControl | None, key: jax.Array
) -> Estimate:
    """Evaluates the corrected loss, or refuses to."""
    if not problem.sources:
        return Estimate(problem.plain_loss(), exact=True)
    _require_partner(problem)
    exact = problem.kind <= Kind.EXPONENTIAL
    if growth is None and not exact:
        raise needs_growth_control(problem.dependence)
    control = _acting(growth)
    nodes = (rule or default_rule(problem)).nodes(problem.space, key)
    program, operands_at = _displacement(problem)
    output, per_row = program.outputs[0], problem.space.rows > 1

    def evaluate(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        node = nodes.at(index)
        weight, row_weights = jnp.asarray(node.weight), None
        if per_row and weight.ndim:
            weight, row_weights = jnp.asarray(1 / nodes.total), weight * nodes.total
        mode = Mode(control, node.size, row_weights, bool(control) and program.needs_plain)
        (loss,) = program(mode, operands_at(node, mode))
        if problem.dependence.rows >= 0:
            loss = mode.weigh(loss, problem.dependence.rows)
        mean = jnp.sum(weight) * jnp.mean(
            loss.re, dtype=jnp.promote_types(loss.re.dtype, jnp.float32)
        )
        return mean, jnp.zeros_like(mean, jnp.float32) if loss.gauge is None else loss.gauge

    loss, controlled = sum_over(nodes.total, evaluate, program)
    result = Estimate(loss, exact and nodes.unbiased and growth is None, controlled)
    if exact and growth is None and (watched := check_tails(problem, nodes.random, key)):
        # A factor, unlike a term, stays in the gradient.
        result = result._replace(loss=loss * (1 + watched[0]), heavy_tailed=watched[1])
    return result._replace(loss=result.loss.astype(output.aval.dtype))


def _acting(growth: GrowthControl | None) -> GrowthControl | None:
    return None if growth is None or growth.is_open else growth


def _clean_statistics(
    problem: NoisyLoss, growth: GrowthControl | None, key: jax.Array
) -> list[jax.Array]:
    """BatchNorm's statistics at one draw: the model is trained with those of clean inputs."""
    if not problem.statistics.outputs:
        return []
    node = MonteCarlo(1).nodes(problem.space, key).at(jnp.zeros((), jnp.int32))
    mode = Mode(_acting(growth), carries_plain=problem.statistics.needs_plain)
    return [pair.re for pair in problem.statistics(mode, _displacement(problem)[1](node, mode))]


def _require_partner(problem: NoisyLoss) -> None:
    reason, culprit = problem.space.why_no_partner, problem.dependence.culprit
    if reason and problem.degree > LARGEST_DEGREE:
        found = f"applies {locate(culprit)}" if culprit else "has a higher or an unbounded degree."
        raise NotAnalyticError(
            f"This noise has no partner V: {reason}. Its moments correct only losses that are "
            f"polynomials of degree up to {LARGEST_DEGREE} in the inputs, but the loss {found}\n"
            "Use a polynomial model with squared error."
        )


def _displacement(problem: NoisyLoss) -> tuple[Program, Callable[[Node, Mode], list[Any]]]:
    """The program that each node is put through, and its operands at a node."""
    values = problem.values

    def paired(x: jax.Array, real: Any, imaginary: Any, mode: Mode) -> Pair:
        return Pair(x if real is None else x + real, imaginary, x if mode.carries_plain else None)

    if cut := problem.bottleneck:
        observed, to_forms = reduce_noise(cut, values, problem.spread, problem.zero_blocks())

        def forms_at(node: Node, mode: Mode) -> list[Any]:
            forms = zip(observed, to_forms(node.imaginary[0]), strict=True)
            return [*values, *(paired(x, None, v, mode) for x, v in forms)]

        return cut.tail, forms_at

    def inputs_at(node: Node, mode: Mode) -> list[Any]:
        real, imaginary = problem.spread(node.real or []), problem.spread(node.imaginary)
        return [
            paired(x, real.get(i), imaginary[i], mode) if i in imaginary else x
            for i, x in enumerate(values)
        ]

    return problem.program, inputs_at
