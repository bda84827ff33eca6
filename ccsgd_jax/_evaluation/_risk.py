"""The clean risk, estimated from noisy rows."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ccsgd_jax._continuation import GrowthControl, Kind, needs_growth_control
from ccsgd_jax._correction import check_options, estimate
from ccsgd_jax._data import (
    Additivity,
    Arrays,
    BoundLoss,
    Compiled,
    Constants,
    Dataset,
    bind_loss,
    find_additivity,
    grows_with_copies,
    in_precision,
    place,
    replicate,
)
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
        self,
        loss: BoundLoss,
        weights: optax.Params,
        batch: Arrays,
        constants: Constants,
        key: jax.Array,
    ) -> jax.Array:
        plain = functools.partial(loss.plain, weights, batch, constants)

        def unbiased(key: chex.PRNGKey) -> jax.Array:
            noisy = loss.noisy(weights, batch, constants)
            return estimate(noisy, self.rule, self.growth, key).loss.astype(float)

        def extrapolated(key: chex.PRNGKey) -> jax.Array:
            partners, steps = loss.partners(batch, constants, key), np.sqrt(_LEVELS)
            along = jax.vmap(lambda t: plain([t.astype(v.dtype) * v for v in partners]))
            values = along(np.concatenate([[0], steps, -steps]))
            return values[0] + jnp.sum((values[1:] - values[0]) * np.tile(_WEIGHTS / 2, 2))

        one, keys = unbiased if self.exact else extrapolated, jax.random.split(key, self.draws)
        return jax.lax.map(one, keys, batch_size=self.draws if loss.convolves else None).mean()


def _terms(
    loss: BoundLoss,
    estimator: RiskEstimator | None,
    weights: optax.Params,
    groups: Arrays,
    constants: Constants,
    key: Any,
    number: int,
) -> jax.Array:
    keys = jax.random.split(jax.random.fold_in(as_key(key), number), len(groups[0]))

    def term(batch: Arrays, key: chex.PRNGKey) -> jax.Array:
        if estimator:
            return estimator(loss, weights, batch, constants, key)
        return loss.plain(weights, batch, constants)

    return replicate(jax.vmap(term)(groups, keys), loss.mesh)


class Scorer:
    """Scores models on the same rows and the same draws, so that differences are paired.

    Attributes:
        size: how many rows are scored together: one, or as many as `batch` has if they interact.
    """

    def __init__(
        self,
        loss: BoundLoss,
        weights: optax.Params,
        batch: Arrays,
        constants: Constants,
        data: Dataset,
        key: chex.PRNGKey,
    ) -> None:
        self.loss, self.constants, self.key = loss, constants, key
        self.size, summed, batch = len(batch[0]), False, place(batch, loss.mesh)
        with contextlib.suppress(TypeError, ValueError):  # The loss may take one size of batch.
            found = find_additivity(loss, weights, [batch], constants) or Additivity(holds=False)
            if found.holds and not found.penalised:
                self.size = 1
            else:
                summed = found.summed or grows_with_copies(loss, weights, batch, constants)
        self.divisor, self.count = self.size if summed else 1, math.ceil(data.size / self.size)
        devices = loss.mesh.size if loss.mesh else 1
        # Powers of two, so that data sets of any lengths share a few programs.
        groups = min(2 ** (self.count - 1).bit_length(), _CHUNK_ROWS / self.size)
        width = devices * math.ceil(groups / devices)
        rows = np.arange(math.ceil(self.count / width) * width * self.size) % data.size
        parts = rows.reshape(-1, width, self.size)
        self.chunks = [place(data.take(part), loss.mesh, 0) for part in parts]

    def terms(self, estimator: RiskEstimator | None, weights: optax.Params) -> np.ndarray:
        """One independent estimate of the risk for each group of rows; for None, the plain loss."""
        score = Compiled(_terms, self.loss, estimator)
        parts = [score(weights, x, self.constants, self.key, i) for i, x in enumerate(self.chunks)]
        return np.concatenate(parts, dtype=float)[: self.count] / self.divisor


def clean_risk(
    loss_fn: Callable[..., Any],
    params: optax.Params,
    inputs: chex.ArrayTree,
    args: tuple[Any, ...] = (),
    *,
    omega: Any,
    key: int | chex.PRNGKey = 0,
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
    data = Dataset.read(inputs, args, omega)
    batch = data.take(np.arange(min(int(batch_size), data.size)))
    with in_precision(data.float64):
        loss, weights, constants = bind_loss(loss_fn, params, data, len(batch[0]))
        weights, constants = place((weights, constants), None)
        noisy = loss.noisy(weights, batch, constants)
        if (kind := noisy.kind) > Kind.EXPONENTIAL and growth is None:
            raise needs_growth_control(noisy.dependence)
        unbiased = not (rule and noisy.sources) or rule.nodes(noisy.space, as_key(0)).unbiased
        complex_plane = kind == Kind.POLYNOMIAL or growth is None or growth.is_open
        opened = growth if growth and growth.is_open else None
        estimator = RiskEstimator(complex_plane, rule, opened, int(draws))
        scorer = Scorer(loss, weights, batch, constants, data, as_key(key))
        terms = scorer.terms(estimator if noisy.sources else None, weights)
    if not np.isfinite(terms).all():
        raise ValueError(
            f"The loss is not finite at row {np.argmin(np.isfinite(terms)) * scorer.size}"
            f"{' or in its batch' * (scorer.size > 1)}. Check the data and the parameters for NaN."
        )
    return Risk.of(terms, complex_plane and unbiased and kind <= Kind.EXPONENTIAL)
