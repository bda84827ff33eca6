"""Losses that keep the correction exact.

Each is built from sums, products and exponentials of the prediction, so it is entire and of at
most exponential growth; the usual log-loss has poles and is not. Each is convex, and its expected
value is least at the true mean, log-mean or log-odds. Each returns one value per row.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ccsgd_jax._numerics import require

__all__ = ["binary_exponential", "gamma", "multiclass_exponential", "poisson", "squared_error"]


def squared_error(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """(η − y)², for regression. Its expected value is least at η = E y.

    Args:
        predictions: the predicted means η.
        targets: the responses y.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> print(ccsgd.losses.squared_error([1.0, 2.0], [1, 5]))
        [0. 9.]
    """
    eta, y = _paired(predictions, targets)
    return (eta - y) ** 2


def poisson(log_means: ArrayLike, counts: ArrayLike) -> jax.Array:
    """exp(η) − yη, for counts. Its expected value is least at η = ln E y.

    It is the Poisson negative log-likelihood, less a term free of η.

    Args:
        log_means: the predicted logarithms η of the mean, with any log-exposure added.
        counts: the responses y, which need not be whole numbers.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> print(ccsgd.losses.poisson([0.0, 0.0], [0, 3]))
        [1. 1.]
    """
    eta, y = _paired(log_means, counts)
    return jnp.exp(eta) - y * eta


def gamma(log_means: ArrayLike, targets: ArrayLike) -> jax.Array:
    """y·exp(−η) + η, for positive responses. Its expected value is least at η = ln E y.

    It is the gamma negative log-likelihood, up to a factor and a term free of η.

    Args:
        log_means: the predicted logarithms η of the mean.
        targets: the responses y.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> print(ccsgd.losses.gamma([0.0, 0.0], [0.5, 2.0]))
        [0.5 2. ]
    """
    eta, y = _paired(log_means, targets)
    return y * jnp.exp(-eta) + eta


def binary_exponential(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """y·exp(−η/2) + (1 − y)·exp(η/2), for two classes.

    Its expected value is least at the log-odds η = ln(p/(1 − p)), so `jax.nn.sigmoid(η)`
    estimates p, as it does after logistic regression.

    Args:
        logits: the predicted log-odds η.
        labels: 0 or 1, or probabilities. Any other value is refused, or gives NaN if it is traced.

    Examples:
        >>> import ccsgd_jax as ccsgd, numpy as np
        >>> print(ccsgd.losses.binary_exponential(np.log([4.0, 4.0]), [1, 0]))
        [0.5 2. ]
    """
    require("labels", labels, _in_unit_interval, "0 or 1, or probabilities")
    eta, y = _paired(logits, labels)
    y = jnp.where(_in_unit_interval(y), y, jnp.nan)
    return _weighted_exp(y, -eta / 2) + _weighted_exp(1 - y, eta / 2)


def multiclass_exponential(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Σ_{k ≠ y} exp((η_k − η_y)/2), for any number of classes.

    Its expected value is least where η_j − η_k = ln(p_j/p_k) for every pair of classes, so
    `jax.nn.softmax(η)` estimates p. For two classes it is `binary_exponential` of η_1 − η_0.

    Args:
        logits: the predicted scores η, with the classes on the last axis.
        labels: class numbers from 0, without that axis; or one-hot rows or probabilities, with
            it. Any other value is refused, or gives NaN if it is traced.

    Examples:
        >>> import ccsgd_jax as ccsgd, numpy as np
        >>> print(ccsgd.losses.multiclass_exponential(np.log([[4.0, 1.0, 1.0]] * 2), [0, 1]))
        [1. 3.]
    """
    eta = _floating(logits)
    y = _class_weights(labels, eta.shape).astype(eta.dtype)
    # The double sum over pairs of classes factorises. Measuring from η_y avoids overflow.
    half_margins = (eta - jnp.sum(y * _where_weighted(y, eta), axis=-1, keepdims=True)) / 2
    falling, rising = _weighted_exp(y, -half_margins).sum(axis=-1), jnp.exp(half_margins)
    # For a one-hot row this is exactly 0; taken apart, it cannot round a small loss away.
    own = falling * jnp.sum(y * _where_weighted(y, rising), axis=-1) - y.sum(axis=-1)
    return falling * jnp.sum((1 - y) * rising, axis=-1) + own


def _class_weights(labels: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    y = _floating(labels)
    if shape and y.shape == shape:
        require("labels", labels, _in_unit_interval, "one-hot rows or probabilities")
        return jnp.where(_in_unit_interval(y), y, jnp.nan)
    if not shape or y.shape != shape[:-1]:
        raise ValueError(
            f"The logits have shape {shape} and the labels {y.shape}. Put the classes on the last "
            "axis of the logits, and give one class number or one one-hot row for each row."
        )
    classes = np.arange(shape[-1])
    require("labels", labels, lambda y: np.isin(y, classes), f"class numbers below {shape[-1]}")
    one_hot = y[..., None] == jax.lax.broadcasted_iota(y.dtype, shape, len(shape) - 1)
    return jnp.where(one_hot.any(axis=-1, keepdims=True), one_hot.astype(y.dtype), jnp.nan)


def _weighted_exp(weight: jax.Array, x: jax.Array) -> jax.Array:
    """weight·exp(x), which is 0 where the weight is, even if exp(x) would overflow."""
    return weight * jnp.exp(_where_weighted(weight, x))


def _where_weighted(weight: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(weight != 0, x, 0)


def _in_unit_interval(y: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
    return (y >= 0) & (y <= 1)


def _floating(values: ArrayLike) -> jax.Array:
    array = jnp.asarray(values)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)


def _paired(predictions: ArrayLike, targets: ArrayLike) -> tuple[jax.Array, jax.Array]:
    eta, y = _floating(predictions), _floating(targets)
    if eta.shape != y.shape and eta.size > 1 and y.size > 1:
        raise ValueError(
            f"The predictions have shape {eta.shape} and the responses {y.shape}, so they do not "
            "pair off row by row. Give them one shape; a model with a single output usually needs "
            "predictions.squeeze(-1)."
        )
    return eta, y
