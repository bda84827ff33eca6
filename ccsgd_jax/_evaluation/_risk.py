"""The clean risk, estimated from noisy rows."""

from collections.abc import Callable
from typing import Any

import chex
import numpy as np
import optax

from ccsgd_jax._continuation import GrowthControl, Kind, NotAnalyticError, needs_growth_control
from ccsgd_jax._correction import check_options
from ccsgd_jax._data import BoundLoss, Dataset, bind_loss, in_precision, place
from ccsgd_jax._deconvolution import TrueInputs
from ccsgd_jax._evaluation._estimators import Estimator, Plain, Unbiased
from ccsgd_jax._evaluation._scorer import Risk, Scorer
from ccsgd_jax._numerics import as_key, generator, require_count
from ccsgd_jax.rules import Rule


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
        growth: `GrowthControl()` accepts an approximate estimate, for any loss and any noise. It
            extrapolates from added noise to none, and takes off the bias that this has under the
            law from `deconvolve`. That bias is also added to the standard error, in quadrature.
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
        estimator, exact = _estimator(loss, (weights, batch, constants), rule, growth, int(draws))
        scorer = Scorer(loss, weights, batch, constants, data, as_key(key))
        terms = scorer.terms(estimator or Plain(), weights)
        if not np.isfinite(terms).all():
            raise ValueError(
                f"The loss is not finite at row {np.argmin(np.isfinite(terms)) * scorer.size}"
                f"{' or in its batch' * (scorer.size > 1)}. Check the data and the "
                "parameters for NaN."
            )
        if estimator:
            return Risk.of(terms, exact)
        law = TrueInputs.fit(data, np.arange(data.size), generator(key))
        return scorer.approximate(int(draws), weights, law)[1]


def _estimator(
    loss: BoundLoss, arguments: Any, rule: Rule | None, growth: GrowthControl | None, draws: int
) -> tuple[Estimator | None, bool]:
    """The estimator, or None for the approximate one, and whether it is unbiased."""
    approximates = growth is not None and not growth.is_open
    try:
        noisy = loss.noisy(*arguments)
    except NotAnalyticError:
        if not approximates:
            raise
        return None, False
    if not noisy.sources:
        return Plain(), True
    if approximates and noisy.kind > Kind.POLYNOMIAL:
        return None, False
    if noisy.kind > Kind.EXPONENTIAL and growth is None:
        raise needs_growth_control(noisy.dependence)
    unbiased = not rule or rule.nodes(noisy.space, as_key(0)).unbiased
    return Unbiased(
        rule, None if approximates else growth, draws
    ), unbiased and noisy.kind <= Kind.EXPONENTIAL
