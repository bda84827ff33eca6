"""An examination of one loss on one batch."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._continuation import GrowthControl, Kind, NotAnalyticError, locate
from ccsgd_jax._correction import NoisyLoss, check_options, default_rule, estimate
from ccsgd_jax._data import Skeleton, count_rows, mark_rows
from ccsgd_jax._numerics import as_arrays, as_key, as_parameters, is_float
from ccsgd_jax.noise import as_laws, laws_by_leaf, matched
from ccsgd_jax.rules import Rule

_DRAWS, _LARGEST_SAMPLE = 64, 512
# A batch whose rows interact is cut into this many smaller ones.
_GROUPS = 8
_CLASSES = {
    Kind.EXPONENTIAL: "exponential type",
    Kind.FAST_GROWTH: "faster growth",
    Kind.SINGULAR: "singular",
}


@dataclasses.dataclass(frozen=True)
class Report:
    """What `check` found.

    Attributes:
        loss_class: the loss's class as a function of the noisy inputs.
        exact: whether it can be corrected exactly.
        reason: the operation that decided the class, or why the loss is refused.
        rule: the rule that was measured.
        recommended_rule: the rule that `rule=None` chooses.
        observation_variance: the variance over rows of one row's gradient with V averaged out,
            summed over the parameters. NaN if the batch could not be taken apart.
        simulation_variance: the variance that the rule's randomness adds to it.
        tail_index: Hill's estimate for the size of one row's gradient. At 2 or below, the
            variance may be infinite.
    """

    loss_class: str
    exact: bool
    reason: str = ""
    rule: Rule | None = None
    recommended_rule: Rule | None = None
    observation_variance: float = math.nan
    simulation_variance: float = math.nan
    tail_index: float = math.nan

    def __str__(self) -> str:
        if self.rule is None:
            return f"class: {self.loss_class}\n{self.reason}"
        verdict = "exact" if self.exact else f"needs growth control, since it {self.reason}"
        total = self.observation_variance + self.simulation_variance
        share = f" ({self.simulation_variance / total:.1%} of the total)" if total > 0 else ""
        observation = f"{self.observation_variance:.4g}"
        if math.isnan(self.observation_variance):
            observation = "unknown; pass several rows, with every per-row array in args"
        warning = " (heavy tails, or too few rows to tell)" if self.tail_index <= 2 else ""
        lines = {
            "class": f"{self.loss_class}; {verdict}",
            "rule": self.rule,
            "observation variance": observation,
            "simulation variance": f"{self.simulation_variance:.4g}{share}",
            "tail index": f"{self.tail_index:.3g}{warning}",
            "recommended rule": self.recommended_rule,
        }
        return "\n".join(f"{name + ':':22}{value}" for name, value in lines.items())


def check(
    loss_fn: Callable[..., Any],
    params: Any,
    inputs: Any,
    args: Sequence[Any] = (),
    *,
    omega: Any,
    rule: Rule | None = None,
    growth: GrowthControl | None = None,
    key: Any = 0,
) -> Report:
    """Prints and returns a loss's class, and how much its corrected gradient varies at `params`.

    It draws 64 gradients for each of up to 512 rows. A loss that is refused gets a report with the
    reason. One that needs growth control is measured without any, unless `growth` is given.

    Args:
        loss_fn: `loss_fn(params, inputs, *args)`.
        params: where to take the gradient.
        inputs: a batch of noisy inputs, with the rows on the first axis.
        args: the loss's further arguments.
        omega: the error on `inputs`, as for `complex_correction`.
        rule: the rule to measure; by default, the recommended one.
        growth: a `GrowthControl` to measure with.
        key: a seed or a JAX key.

    Examples:
        >>> import numpy as np
        >>> import ccsgd_jax as ccsgd
        >>> w = np.linspace(-1, 1, 100)
        >>> _ = ccsgd.check(lambda t, x: (t * x) ** 2, 1.0, w, omega=0.25)  # doctest: +ELLIPSIS
        class:                polynomial of degree 2; exact
        ...
        recommended rule:     Exact()
    """
    check_options(rule, growth)
    params = as_parameters(params)
    laws = as_laws(matched(omega, inputs))
    inputs, args = as_arrays(inputs), as_arrays(tuple(args))
    loss_class = "not analytic"
    try:
        problem = NoisyLoss(loss_fn, laws, params, inputs, args)
        loss_class = _CLASSES.get(problem.kind, f"polynomial of degree {problem.degree:g}")
        exact, culprit = problem.kind <= Kind.EXPONENTIAL, problem.dependence.culprit
        recommended = default_rule(problem)
        options = rule or recommended, growth or (None if exact else GrowthControl.open())
        data = laws_by_leaf(laws, inputs), inputs, args
        figures = _measure(problem, loss_fn, params, data, options, as_key(key))
        reason = f"applies {locate(culprit)}" if culprit else ""
        report = Report(loss_class, exact, reason, options[0], recommended, *figures)
    except NotAnalyticError as error:
        report = Report(loss_class, exact=False, reason=str(error))
    print(report)
    return report


def _measure(
    whole: NoisyLoss,
    loss_fn: Callable[..., Any],
    params: Any,
    data: tuple[Any, Any, Any],
    options: tuple[Rule, GrowthControl | None],
    key: jax.Array,
) -> tuple[float, float, float]:
    """The observation variance, the simulation variance and the tail index."""
    laws, inputs, args = data
    rows = count_rows(inputs)
    pairs = zip(laws, jax.tree.leaves(inputs), strict=True)
    laws = [law and law.for_data(leaf) for law, leaf in pairs]
    skeleton, by_row, shared = Skeleton.split((laws, inputs, args), mark_rows(laws, inputs, args))
    marks = [is_float(leaf) for leaf in jax.tree.leaves(params)]
    model, trainable, fixed = Skeleton.split(params, marks)

    dtype = jnp.result_type(jnp.float32, *trainable)

    def problem_of(trainable: list[Any], group: list[Any]) -> NoisyLoss:
        laws, inputs, args = skeleton.merge(group, shared)
        laws = jax.tree.unflatten(jax.tree.structure(inputs), laws)
        return NoisyLoss(loss_fn, laws, model.merge(trainable, fixed), inputs, args)

    def groups_of(size: int) -> list[jax.Array]:
        return [jnp.reshape(x[: rows - rows % size], (-1, size, *x.shape[1:])) for x in by_row]

    size = 1 if whole.rows_separate else min(rows, max(rows // _GROUPS, 2))
    if whole.rows_separate:
        parts = jax.jit(jax.vmap(lambda row: problem_of(trainable, row).plain_loss()))(groups_of(1))
        # Otherwise the loss holds per-row arrays of its own, which cannot be taken apart.
        totals = np.array([parts.mean(), parts.sum()], float)
        if not np.isclose(totals, float(whole.plain_loss()), rtol=1e-2).any():
            size = rows

    def gradient(group: list[Any], key: jax.Array) -> jax.Array:
        found = jax.grad(lambda theta: estimate(problem_of(theta, group), *options, key).loss)
        return jnp.concatenate([leaf.ravel().astype(dtype) for leaf in found(trainable)])

    def add_group(sums: Any, group_and_key: Any) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        group, key = group_and_key
        draws = jax.vmap(gradient, (None, 0))(group, jax.random.split(key, _DRAWS))
        count, mean, squares = sums
        step = draws.mean(0) - mean
        sums = count + 1, mean + step / (count + 1), squares + step @ step * count / (count + 1)
        return sums, (draws.var(0, ddof=1).sum(), jnp.linalg.norm(draws, axis=1))

    groups = [x[: max(_LARGEST_SAMPLE // size, _GROUPS)] for x in groups_of(size)]
    zero, count = jnp.zeros((), dtype), len(groups[0])
    start = zero, jnp.zeros(sum(leaf.size for leaf in trainable), dtype), zero
    (*_, squares), (variances, sizes) = jax.lax.scan(
        add_group, start, (groups, jax.random.split(key, count))
    )
    simulation = float(variances.mean())
    between = max(float(squares) / (count - 1) - simulation / _DRAWS, 0) if count > 1 else math.nan
    return size * between, size * simulation, _hill(np.asarray(sizes, float))


def _hill(sizes: np.ndarray) -> float:
    """Hill's estimate from the largest √n of the rows' largest draws, which share their tail."""
    ordered = np.sort(sizes.max(1))[::-1]
    count = math.isqrt(len(ordered))
    if not np.isfinite(ordered[0]):
        return 0.0
    if count >= len(ordered) or not ordered[0] > ordered[count] > 0:
        return math.inf
    return float(1 / np.log(ordered[:count] / ordered[count]).mean())
