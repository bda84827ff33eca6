"""The constants of the SGD bounds, estimated from noisy rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from scipy import optimize

from ccsgd_jax._arguments import require_count
from ccsgd_jax._corrected import corrected_loss

_MIN_BATCHES = 30


class GradientNoise(NamedTuple):
    """The constants in E‖G − ∇F‖² ≤ σ² + ρ‖∇F‖². Pass them to a bound as `**noise._asdict()`."""

    sigma2: float
    rho: float


def gradient_bound(
    loss_fn: Callable[..., jax.Array],
    points: Sequence[optax.Params],
    inputs: Any,
    args: tuple = (),
    *,
    omega: Any,
    batch_size: int = 1,
    rule: Any = None,
    key: int | jax.Array = 0,
) -> float:
    """Estimates B, the greatest √E‖G‖² of the corrected gradient G over `points`.

    Each mean of ‖G‖² is raised by two standard errors. It is an estimate, not a guarantee, and
    says nothing of parameters far from the points.

    Args:
        loss_fn: `loss_fn(params, inputs, *args)`, as for `corrected_loss`.
        points: a list of parameter pytrees that span the region SGD will visit.
        inputs: noisy rows, on the first axis. They must fill at least 30 batches.
        args: further arguments, with rows on the first axis too.
        omega: the noise on each batch.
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
    loss = corrected_loss(loss_fn, omega, rule=rule)
    squares, _, _ = _measure(loss, points, (inputs, *args), batch_size, key)
    return float(np.sqrt(_upper_mean(squares).max()))


def gradient_noise(
    loss_fn: Callable[..., jax.Array],
    points: Sequence[optax.Params],
    inputs: Any,
    args: tuple = (),
    *,
    omega: Any,
    batch_size: int = 1,
    rule: Any = None,
    key: int | jax.Array = 0,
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
    loss = corrected_loss(loss_fn, omega, rule=rule)
    _, deviations, mean_squares = _measure(loss, points, (inputs, *args), batch_size, key)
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
    loss: Callable[..., jax.Array],
    points: Sequence[optax.Params],
    rows: tuple,
    batch_size: int,
    key: int | jax.Array,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By point and batch, ‖G‖² and terms whose mean is G's variance; by point, ‖mean G‖²."""
    if not isinstance(points, list | tuple) or not points:
        raise ValueError("points must be a list of parameter pytrees, such as [start, fitted].")
    batches, count = _in_batches(rows, batch_size)
    keys = jax.random.split(
        jax.random.key(key) if isinstance(key, int | np.integer) else key, count
    )

    @jax.jit
    def at(params: optax.Params, batches: tuple, keys: jax.Array) -> tuple[jax.Array, ...]:
        def step(mean: jax.Array, item: tuple) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            seen, batch, key = item
            g = ravel_pytree(jax.grad(loss)(params, *batch, key=key))[0].astype(mean.dtype)
            updated = mean + (g - mean) / seen
            return updated, (g @ g, (g - mean) @ (g - updated) * (count / (count - 1)))

        start = jnp.zeros(optax.tree.size(params))
        mean, terms = jax.lax.scan(step, start, (jnp.arange(1.0, count + 1), batches, keys))
        return *terms, mean @ mean

    results = [at(jax.tree.map(lambda x: x * 1.0, point), batches, keys) for point in points]
    squares, deviations, mean_squares = (np.array(x, float) for x in zip(*results, strict=True))
    if not np.isfinite(squares).all():
        point = np.argwhere(~np.isfinite(squares))[0, 0]
        raise ValueError(
            f"The corrected gradient is not finite at points[{point}]. "
            "Check the rows for NaN, or give points of smaller norm."
        )
    return squares, deviations, mean_squares


def _in_batches(rows: tuple, batch_size: int) -> tuple[tuple, int]:
    require_count(batch_size=batch_size)

    def is_list_of_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(np.isscalar(x) for x in jax.tree.leaves(node))

    rows = jax.tree.map(jnp.asarray, rows, is_leaf=is_list_of_numbers)
    lengths = {x.shape[:1] for x in jax.tree.leaves(rows)}
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            "inputs and args must all have the same rows on their first axis, but their shapes are "
            f"{[x.shape for x in jax.tree.leaves(rows)]}. Let loss_fn close over any constants."
        )
    (length,), size = lengths.pop(), int(batch_size)
    if (count := length // size) < _MIN_BATCHES:
        raise ValueError(
            f"{length} rows make {count} batches of {size}, and the estimate needs {_MIN_BATCHES}. "
            "Give more rows."
        )
    return jax.tree.map(lambda x: x[: count * size].reshape(count, size, *x.shape[1:]), rows), count


def _upper_mean(terms: np.ndarray) -> np.ndarray:
    return terms.mean(axis=1) + 2 * terms.std(axis=1, ddof=1) / np.sqrt(terms.shape[1])
