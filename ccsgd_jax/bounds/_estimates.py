"""The constants of the SGD bounds, estimated from noisy rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
import optax
from scipy import optimize

from ccsgd_jax._correction import check_options
from ccsgd_jax._data import Arrays, Compiled, Dataset, bind_loss, in_precision
from ccsgd_jax._evaluation import gradient_spread
from ccsgd_jax._numerics import as_array, as_key, as_parameters, is_float, require_count

_MIN_BATCHES = 30


class GradientNoise(NamedTuple):
    """The constants in E‖G − ∇F‖² ≤ σ² + ρ‖∇F‖². Pass them to a bound as `**noise._asdict()`."""

    sigma2: float
    rho: float


def gradient_bound(
    loss_fn: Callable[..., jax.Array],
    points: Sequence[optax.Params],
    inputs: chex.ArrayTree,
    args: tuple = (),
    *,
    omega: Any,
    batch_size: int = 1,
    rule: Any = None,
    key: int | chex.PRNGKey = 0,
) -> float:
    """Estimates B, the greatest √E‖G‖² of the corrected gradient G over `points`.

    Each mean of ‖G‖² is raised by two standard errors. It is an estimate, not a guarantee, and
    says nothing of parameters far from the points.

    Args:
        loss_fn: `loss_fn(params, inputs, *args)`, as for `corrected_loss`.
        points: a list of parameter pytrees that span the region SGD will visit.
        inputs: noisy rows, on the first axis. They must fill at least 30 batches.
        args: further arguments. Arrays with as many rows as `inputs` are split into batches too.
        omega: the noise on `inputs`.
        batch_size: the rows that SGD will use for one gradient.
        rule: the rule that SGD will use.
        key: a seed or a key for the rule's draws.

    Examples:
        >>> import ccsgd_jax as ccsgd, numpy as np
        >>> w = np.random.default_rng(0).normal(size=(5000, 1))
        >>> loss_fn = lambda theta, w: (theta - w[:, 0]) ** 2 / 2  # E‖G‖² = θ² + 1
        >>> print(f"{ccsgd.bounds.gradient_bound(loss_fn, [0.0, 3.0], w, omega=0.5):.1f}")
        3.2
    """
    squares, _, _ = _measure(
        loss_fn, points, Dataset.read(inputs, args, omega), batch_size, rule, key
    )
    return float(np.sqrt(_upper_mean(squares).max()))


def gradient_noise(
    loss_fn: Callable[..., jax.Array],
    points: Sequence[optax.Params],
    inputs: chex.ArrayTree,
    args: tuple = (),
    *,
    omega: Any,
    batch_size: int = 1,
    rule: Any = None,
    key: int | chex.PRNGKey = 0,
) -> GradientNoise:
    """Estimates (σ², ρ) in E‖G − ∇F‖² ≤ σ² + ρ‖∇F‖², for the corrected gradient G.

    Each point gives a variance, raised by two standard errors, and a ‖∇F‖². Of the lines above
    all those pairs, it returns the one whose heights are least in proportion to the variances.
    Give points both near the minimum and far from it. The arguments are those of `gradient_bound`.

    Examples:
        >>> import ccsgd_jax as ccsgd, numpy as np
        >>> w = np.random.default_rng(0).normal(size=(5000, 1))
        >>> loss_fn = lambda theta, w: (theta - w[:, 0]) ** 2 / 2  # the variance is 1 everywhere
        >>> noise = ccsgd.bounds.gradient_noise(loss_fn, [0.0, 3.0], w, omega=0.5)
        >>> print(f"{noise.sigma2:.1f} {noise.rho:.1f}")
        1.0 0.0
    """
    data = Dataset.read(inputs, args, omega)
    _, deviations, mean_squares = _measure(loss_fn, points, data, batch_size, rule, key)
    if len(points) < 2:
        raise ValueError(
            "One point cannot tell σ² from ρ. Give points near and far from the minimum."
        )
    variances = _upper_mean(deviations)
    signals = np.maximum(mean_squares - deviations.mean(axis=1) / deviations.shape[1], 0)
    noisy = variances > 0
    if not noisy.any():
        return GradientNoise(0.0, 0.0)
    heights = np.stack([np.ones_like(signals), signals], axis=1)[noisy] / variances[noisy, None]
    units = np.maximum(heights.max(axis=0), np.finfo(float).tiny)
    heights /= units
    line = optimize.linprog(heights.sum(axis=0), A_ub=-heights, b_ub=-np.ones(len(heights))).x
    return GradientNoise(*map(float, line / units))


def _measure(
    loss_fn: Callable[..., jax.Array],
    points: Sequence[optax.Params],
    data: Dataset,
    batch_size: int,
    rule: Any,
    key: int | jax.Array,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By point and batch, ‖G‖² and terms whose mean is G's variance; by point, ‖mean G‖²."""
    if not isinstance(points, list | tuple) or not points:
        raise ValueError("points must be a list of parameter pytrees, such as [start, fitted].")
    check_options(rule, None)
    batches = _in_batches(data, batch_size)
    results = []
    with in_precision(data.float64):
        for point in points:
            loss, weights, constants = bind_loss(loss_fn, _as_point(point), data, int(batch_size))
            measure = Compiled(gradient_spread, loss, (rule, None), 1)
            results.append(measure(weights, batches, constants, as_key(key)))
    norms, _, deviations, mean_squares = (np.array(x, float) for x in zip(*results, strict=True))
    squares = norms[..., 0] ** 2
    if not np.isfinite(squares).all():
        point = np.argwhere(~np.isfinite(squares))[0, 0]
        raise ValueError(
            f"The corrected gradient is not finite at points[{point}]. "
            "Check the rows for NaN, or give points of smaller norm."
        )
    return squares, deviations, mean_squares


def _as_point(point: optax.Params) -> optax.Params:
    """A point written in whole numbers, as floats. Beside floats, integers are fixed leaves."""
    if any(map(is_float, jax.tree.leaves(jax.tree.map(as_array, as_parameters(point))))):
        return point
    return jax.tree.map(lambda x: x * 1.0, point)


def _in_batches(data: Dataset, batch_size: int) -> Arrays:
    require_count(batch_size=batch_size)
    size = int(batch_size)
    if (count := data.size // size) < _MIN_BATCHES:
        raise ValueError(
            f"{data.size} rows make {count} batches of {size}, and the estimate needs "
            f"{_MIN_BATCHES}. Give more rows."
        )
    # Neighbours in a sorted table are alike, and the rows of SGD's batches are not.
    order = np.random.default_rng(0).permutation(data.size)
    return data.take(order[: count * size].reshape(count, size))


def _upper_mean(terms: np.ndarray) -> np.ndarray:
    return terms.mean(axis=1) + 2 * terms.std(axis=1, ddof=1) / np.sqrt(terms.shape[1])
