"""Bounds for the mean of a bounded loss over independent rows. Numeric arguments broadcast."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

from ccsgd_jax._numerics import (
    is_opaque,
    require_count,
    require_non_negative,
    require_positive,
    require_probability,
)

Range = tuple[float, float]


def hoeffding_tail(n: ArrayLike, t: ArrayLike, *, loss_range: Range = (0, 1)) -> np.ndarray:
    """P(|empirical risk − risk| ≥ t) ≤ 2·exp(−2nt²), for one model and a loss in [0, 1].

    A corrected loss is unbounded even where the clean loss is bounded, so this does not apply to
    it. Use its standard error on held-out rows.

    Args:
        n: the number of independent rows.
        t: the deviation.
        loss_range: the least and the greatest loss; t is divided by their difference.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> print(f"{ccsgd.bounds.hoeffding_tail(1000, 0.05):.4f}")
        0.0135
    """
    require_count(n=n)
    require_non_negative(t=t)
    return 2 * np.exp(-2 * np.asarray(n, float) * (np.asarray(t, float) / _width(loss_range)) ** 2)


def estimation_error(
    n: ArrayLike, log_size: ArrayLike, delta: ArrayLike, *, loss_range: Range = (0, 1)
) -> np.ndarray:
    """With probability 1 − δ, every h in H has |empirical risk − risk| ≤ √((ln|H| + ln(2/δ))/(2n)).

    H is finite and fixed before the rows are seen. The loss is bounded, so it is not a corrected
    loss.

    Args:
        n: the number of independent rows.
        log_size: ln|H|; see `log_size`.
        delta: the probability that the bound fails.
        loss_range: the least and the greatest loss; their difference multiplies the bound.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> print(f"{ccsgd.bounds.estimation_error(10_000, 20, 0.05):.4f}")
        0.0344
    """
    require_count(n=n)
    return _width(loss_range) * np.sqrt(_complexity(log_size, delta) / np.asarray(n, float))


def erm_excess_risk(
    n: ArrayLike, log_size: ArrayLike, delta: ArrayLike, *, loss_range: Range = (0, 1)
) -> np.ndarray:
    """With probability 1 − δ, the empirical minimiser's risk is within this of the least in H.

    It is twice `estimation_error`, and has the same arguments and assumptions.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> print(f"{ccsgd.bounds.erm_excess_risk(10_000, 20, 0.05):.4f}")
        0.0688
    """
    return 2 * estimation_error(n, log_size, delta, loss_range=loss_range)


def sample_size(
    error: ArrayLike, log_size: ArrayLike, delta: ArrayLike, *, loss_range: Range = (0, 1)
) -> int | np.ndarray:
    """The least n whose `estimation_error` is at most ε: ⌈(ln|H| + ln(2/δ))/(2ε²)⌉.

    Args:
        error: ε. For an excess risk of ε, ask for ε/2.
        log_size: ln|H|; see `log_size`.
        delta: the probability that the bound fails.
        loss_range: the least and the greatest loss; ε is divided by their difference.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> ccsgd.bounds.sample_size(0.05, 20, 0.05)
        4738
    """
    require_positive(error=error)
    n = np.ceil(_complexity(log_size, delta) * (_width(loss_range) / np.asarray(error, float)) ** 2)
    return n if n.ndim else int(n)


def log_size(params: optax.Params, bits: float | None = None) -> float:
    """ln|H| = bits × d × ln 2, for the class of all models with d stored parameters.

    Args:
        params: a pytree of arrays or numbers, or of their shapes from `jax.eval_shape`. Other
            leaves, such as a module's activations and dropout rates, are not counted.
        bits: the bits of each parameter. By default, those of its dtype.

    Examples:
        >>> import ccsgd_jax as ccsgd, jax.numpy as jnp
        >>> print(f"{ccsgd.bounds.log_size({'w': jnp.zeros((3, 3)), 'b': jnp.zeros(1)}):.1f}")
        221.8
    """
    if bits is not None:
        require_positive(bits=bits)
    params = jax.tree.map(
        lambda x: jnp.asarray(x) if type(x) in (int, float) else x, params, is_leaf=is_opaque
    )
    arrays = [x for x in jax.tree.leaves(params) if hasattr(x, "dtype")]
    if not arrays:
        raise ValueError("params holds no arrays or numbers. Pass the model's parameter pytree.")
    return math.log(2) * sum(x.size * (bits or jax.dtypes.itemsize_bits(x.dtype)) for x in arrays)


def _complexity(log_size: ArrayLike, delta: ArrayLike) -> np.ndarray:
    require_non_negative(log_size=log_size)
    require_probability(delta=delta)
    return (np.asarray(log_size, float) + math.log(2) - np.log(np.asarray(delta, float))) / 2


def _width(loss_range: Range) -> float:
    if np.shape(loss_range) != (2,) or not 0 < loss_range[1] - loss_range[0] < math.inf:
        raise ValueError(
            f"loss_range must be finite (least, greatest) losses, but is {loss_range!r}. For an "
            "unbounded loss, such as a corrected one, use the standard error on held-out rows."
        )
    return float(loss_range[1] - loss_range[0])
