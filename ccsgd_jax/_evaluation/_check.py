"""An examination of one loss on one batch."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import numpy as np
import optax

from ccsgd_jax._continuation import GrowthControl, Kind, NotAnalyticError, locate
from ccsgd_jax._correction import NoisyLoss, check_options, default_rule
from ccsgd_jax._data import BoundLoss, Constants, Dataset, bind_loss, find_additivity, in_precision
from ccsgd_jax._evaluation._gradient_variance import GradientSpread, gradient_spread
from ccsgd_jax._numerics import as_key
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
    params: optax.Params,
    inputs: chex.ArrayTree,
    args: Sequence[Any] = (),
    *,
    omega: Any,
    rule: Rule | None = None,
    growth: GrowthControl | None = None,
    key: int | chex.PRNGKey = 0,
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
    data = Dataset.read(inputs, args, omega, concrete=True)
    loss_class = "not analytic"
    with in_precision(data.float64):
        loss, weights, constants = bind_loss(loss_fn, params, data, data.size)
        try:
            whole = loss.noisy(weights, data.by_row, constants)
            loss_class = _CLASSES.get(whole.kind, f"polynomial of degree {whole.degree:g}")
            exact, culprit = whole.kind <= Kind.EXPONENTIAL, whole.dependence.culprit
            recommended = default_rule(whole)
            options = rule or recommended, growth or (None if exact else GrowthControl.open())
            size = _rows_together(whole, loss, weights, data, constants)
            count = min(data.size // size, max(_LARGEST_SAMPLE // size, _GROUPS))
            groups = data.take(np.arange(count * size).reshape(count, size))
            measure = jax.jit(functools.partial(gradient_spread, loss, options, _DRAWS))
            figures = _figures(measure(weights, groups, constants, as_key(key)), size)
            reason = f"applies {locate(culprit)}" if culprit else ""
            report = Report(loss_class, exact, reason, options[0], recommended, *figures)
        except NotAnalyticError as error:
            report = Report(loss_class, exact=False, reason=str(error))
    print(report)
    return report


def _rows_together(
    whole: NoisyLoss, loss: BoundLoss, weights: optax.Params, data: Dataset, constants: Constants
) -> int:
    if whole.sources and not whole.rows_separate:
        return min(data.size, max(data.size // _GROUPS, 2))
    with contextlib.suppress(TypeError, ValueError):
        if (found := find_additivity(loss, weights, [data.by_row], constants)) and found.holds:
            return 1
    return data.size  # The loss holds per-row arrays of its own, which cannot be taken apart.


def _figures(spread: GradientSpread, size: int) -> tuple[float, float, float]:
    """One row's observation variance and simulation variance, and the tail index."""
    simulation = float(spread.within.mean()) * _DRAWS / (_DRAWS - 1)
    observation = float(np.maximum(spread.between.mean() - simulation / _DRAWS, 0))
    return size * observation, size * simulation, _hill(np.asarray(spread.norms, float))


def _hill(sizes: np.ndarray) -> float:
    """Hill's estimate from the largest √n of the rows' largest draws, which share their tail."""
    ordered = np.sort(sizes.max(1))[::-1]
    count = math.isqrt(len(ordered))
    if not np.isfinite(ordered[0]):
        return 0.0
    if count >= len(ordered) or not ordered[0] > ordered[count] > 0:
        return math.inf
    return float(1 / np.log(ordered[:count] / ordered[count]).mean())
