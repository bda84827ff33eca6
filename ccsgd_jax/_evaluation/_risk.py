"""The clean risk, estimated from noisy rows."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._continuation import GrowthControl, Kind, needs_growth_control
from ccsgd_jax._correction import check_options, estimate
from ccsgd_jax._data import Arrays, BoundLoss, Constants, Dataset, make_task, read_table, replicate
from ccsgd_jax._numerics import as_key, require_count
from ccsgd_jax.rules import Rule

_CHUNK_ROWS = 512
# The added variances, in units of Ω, and the weights that take a parabola through them to −1.
_LEVELS, _WEIGHTS = np.array([0.5, 1.0]), np.array([-8.0, 3.0])


class Risk(NamedTuple):
    """An estimate of the mean loss on clean inputs.

    Attributes:
        value: the estimate.
        standard_error: its standard deviation over data sets and draws of V.
        exact: whether it is unbiased.
    """

    value: float
    standard_error: float
    exact: bool

    @classmethod
    def of(cls, terms: np.ndarray, exact: bool = True) -> "Risk":
        """The mean of independent terms."""
        if not np.isfinite(terms).all():
            return cls(math.nan, math.nan, exact)
        error = terms.std(ddof=1) / math.sqrt(len(terms)) if len(terms) > 1 else math.inf
        return cls(float(terms.mean()), float(error), exact)

    def __str__(self) -> str:
        return f"{self.value:.4g} ± {self.standard_error:.2g}" + " (approximate)" * (not self.exact)


@dataclasses.dataclass(frozen=True)
class RiskEstimator:
    """Estimates one batch's clean loss.

    A network that was trained without control has poles close to the real line, and one trained
    with control may have learnt the clamp's bias. So an approximate estimate keeps to real inputs.
    The even part of ℓ(W + tV) is a function of t², and its value at t² = −1 is Re ℓ(W + iV).
    """

    exact: bool
    rule: Rule | None = None
    growth: GrowthControl | None = None
    draws: int = 1

    def __call__(
        self, task: BoundLoss, weights: Any, batch: Arrays, constants: Constants, key: jax.Array
    ) -> jax.Array:
        loss = functools.partial(task.plain_loss, weights, batch, constants)

        def unbiased(key: jax.Array) -> jax.Array:
            problem = task.problem(weights, batch, constants)
            return estimate(problem, self.rule, self.growth, key).loss.astype(float)

        def extrapolated(key: jax.Array) -> jax.Array:
            partners, steps = task.partners(batch, constants, key), np.sqrt(_LEVELS)
            along = jax.vmap(lambda t: loss([t.astype(v.dtype) * v for v in partners]))
            values = along(np.concatenate([[0], steps, -steps]))
            return values[0] + jnp.sum((values[1:] - values[0]) * np.tile(_WEIGHTS / 2, 2))

        one, keys = unbiased if self.exact else extrapolated, jax.random.split(key, self.draws)
        return jax.lax.map(one, keys, batch_size=self.draws if task.convolves else None).mean()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _terms(
    task: BoundLoss,
    estimator: RiskEstimator | None,
    weights: Any,
    groups: Arrays,
    constants: Constants,
    key: Any,
    number: int,
) -> jax.Array:
    keys = jax.random.split(jax.random.fold_in(as_key(key), number), len(groups[0]))

    def term(batch: Arrays, key: jax.Array) -> jax.Array:
        if estimator:
            return estimator(task, weights, batch, constants, key)
        return task.plain_loss(weights, batch, constants)

    return replicate(jax.vmap(term)(groups, keys), task.mesh)


@functools.partial(jax.jit, static_argnums=0)
def _is_mean_or_sum(
    task: BoundLoss, weights: Any, batch: Arrays, constants: Constants
) -> jax.Array:
    """Whether the batch's loss is the mean or the sum of the losses of its rows alone."""
    alone = jax.vmap(lambda row: task.plain_loss(weights, [x[None] for x in row], constants))(batch)
    together = task.plain_loss(weights, batch, constants)
    gap = jnp.minimum(abs(together - alone.mean()), abs(together / len(alone) - alone.mean()))
    narrow = any(x.dtype.itemsize == 2 for x in jax.tree.leaves((weights, batch)))
    return replicate(gap <= (3e-2 if narrow else 1e-3) * abs(alone).mean(), task.mesh)


@functools.partial(jax.jit, static_argnums=0)
def _adds_rows(task: BoundLoss, weights: Any, batch: Arrays, constants: Constants) -> jax.Array:
    """Whether each further copy of the batch adds the same amount to the loss."""
    once, twice, thrice = (
        task.plain_loss(weights, [jnp.concatenate([x] * copies) for x in batch], constants)
        for copies in (1, 2, 3)
    )
    narrow = any(x.dtype.itemsize == 2 for x in jax.tree.leaves((weights, batch)))
    added, rounding = abs(twice - once), (3e-2 if narrow else 1e-5) * abs(once)
    return replicate((added > rounding) & (abs(thrice - 2 * twice + once) < added / 10), task.mesh)


class Group(NamedTuple):
    """How many rows are scored together, and whether their loss is a sum."""

    size: int
    summed: bool = False


def find_group(task: BoundLoss, weights: Any, batch: Arrays, constants: Constants) -> Group:
    """One row if rows can be scored alone, and otherwise as many as `batch` has."""
    arguments, size = (task, weights, task.place(batch), constants), len(batch[0])
    try:
        return (
            Group(1) if _is_mean_or_sum(*arguments) else Group(size, bool(_adds_rows(*arguments)))
        )
    except (TypeError, ValueError):  # The loss is written for one size of batch.
        return Group(size)


class Scorer:
    """Scores models on the same rows and the same draws, so that differences are paired."""

    def __init__(
        self, task: BoundLoss, constants: Constants, table: Dataset, group: Group, key: jax.Array
    ) -> None:
        self.task, self.constants, self.key = task, constants, key
        size, self.divisor = group.size, group.size if group.summed else 1
        self.count = math.ceil(table.size / size)
        devices = task.mesh.size if task.mesh else 1
        width = devices * math.ceil(min(self.count, _CHUNK_ROWS / size) / devices)
        rows = np.arange(math.ceil(self.count / width) * width * size) % table.size
        self.chunks = [task.place(table.take(part), 0) for part in rows.reshape(-1, width, size)]

    def terms(self, estimator: RiskEstimator | None, weights: Any) -> np.ndarray:
        """One independent estimate of the risk for each group of rows; for None, the plain loss."""
        parts = [
            _terms(self.task, estimator, weights, chunk, self.constants, self.key, number)
            for number, chunk in enumerate(self.chunks)
        ]
        return np.concatenate(parts, dtype=float)[: self.count] / self.divisor


def clean_risk(
    loss_fn: Callable[..., Any],
    params: Any,
    inputs: Any,
    args: tuple[Any, ...] = (),
    *,
    omega: Any,
    key: Any = 0,
    rule: Rule | None = None,
    growth: GrowthControl | None = None,
    draws: int = 8,
    batch_size: int = 32,
) -> Risk:
    """Estimates E ℓ(θ; Z), the risk on clean inputs, from noisy rows that were not trained on.

    It is the mean of Re ℓ(θ; W + iV) over the rows, with that mean's standard error.

    Args:
        loss_fn: `loss_fn(params, inputs, *args)`, which returns a value for each row, or their
            mean or sum. The risk is that of one row, so a penalty that is added to a sum is shared
            among `batch_size` rows. A loss that accepts only one size of batch is taken as a mean.
        params: the model.
        inputs: the noisy held-out rows, on the first axis of each array.
        args: further arguments. Arrays with one entry for each row are split with the rows.
        omega: the error on `inputs`, in any form that `corrected_loss` takes.
        key: a seed or a JAX key, for V.
        rule: how the mean over V is taken. By default an unbiased rule is chosen.
        growth: `GrowthControl()` accepts an approximate estimate, which needs no cap: a parabola
            in t² through ℓ(θ; W ± tV) at t² = 0, ½ and 1, read at t² = −1.
            `GrowthControl.open()` gives the complex estimate, whatever the loss's poles.
        draws: how many times the rule is applied to each row.
        batch_size: how many rows are scored together, if they interact (as under BatchNorm).

    Returns:
        A named tuple `(value, standard_error, exact)`.

    Raises:
        NotAnalyticError: if the loss cannot be corrected as asked.

    Examples:
        >>> import numpy as np
        >>> import ccsgd_jax as ccsgd
        >>> z, u = np.random.default_rng(0).normal(size=(2, 10_000))
        >>> def loss_fn(slope, x, y):
        ...     return (slope * x - y) ** 2
        >>> risk = ccsgd.clean_risk(loss_fn, 2.0, z + u, (2 * z,), omega=1.0)
        >>> print(f"{risk.value:.2f} ± {risk.standard_error:.2f}")  # clean: 0, noisy: 4
        -0.05 ± 0.06
    """
    check_options(rule, growth)
    require_count(draws=draws, batch_size=batch_size)
    table = read_table(inputs, args, omega)
    batch = table.take(np.arange(min(int(batch_size), table.size)))
    task, weights, constants = make_task(loss_fn, params, table, batch, None)
    kind, unbiased = Kind.POLYNOMIAL, True
    if task.is_noisy:
        problem = task.problem(weights, batch, constants)
        if (kind := problem.kind) > Kind.EXPONENTIAL and growth is None:
            raise needs_growth_control(problem.dependence)
        unbiased = not (rule and problem.sources) or rule.nodes(problem.space, as_key(0)).unbiased
    complex_plane = kind == Kind.POLYNOMIAL or growth is None or growth.is_open
    opened = growth if growth and growth.is_open else None
    estimator = RiskEstimator(complex_plane, rule, opened, int(draws))
    group = find_group(task, weights, batch, constants)
    terms = Scorer(task, constants, table, group, as_key(key)).terms(
        estimator if task.is_noisy else None, weights
    )
    if not np.isfinite(terms).all():
        raise ValueError(
            f"The loss is not finite at row {np.argmin(np.isfinite(terms)) * group.size}"
            f"{' or in its batch' * (group.size > 1)}. Check the data and the parameters for NaN."
        )
    return Risk.of(terms, complex_plane and unbiased and kind <= Kind.EXPONENTIAL)
