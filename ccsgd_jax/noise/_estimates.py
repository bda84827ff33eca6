"""Estimating Gaussian noise from replicates, a validation sample or a reliability."""

from typing import Any, NamedTuple

import chex
import numpy as np

from ccsgd_jax._numerics import Labels, as_floats, axes_of, column_order
from ccsgd_jax.noise._gaussian import Gaussian
from ccsgd_jax.noise._scales import as_real, check_broadcast


def readings_axis(axis: int, shape: tuple[int, ...]) -> int:
    """`axis` counted from 0, after checking that it holds at least two readings."""
    if not -len(shape) <= axis < len(shape) or shape[axis] < 2:
        raise ValueError(
            f"Replicates need at least 2 readings along axis {axis}, but the inputs have shape "
            f"{shape}. Stack the readings along that axis, with NaN for missing ones."
        )
    return axis % len(shape)


def _as_data(values: Any, name: str) -> np.ndarray:
    if np.isinf(data := as_floats(values, name)).any():
        raise ValueError(f"{name} has infinite entries. Mark missing values with NaN.")
    return data


class Pooled(NamedTuple):
    """The scatter within groups, such as the readings of each row, taken together.

    Attributes:
        residuals: (groups, members, features): each value less its group's mean; 0 if unused.
        freedom: (groups, 1 or features): one less than the number of members that are used.
    """

    residuals: np.ndarray
    freedom: np.ndarray

    @classmethod
    def of(cls, groups: np.ndarray, diagonal: bool = False) -> "Pooled":
        """NaN marks what is missing. Unless only variances are wanted, so is a member with any."""
        present = ~np.isnan(groups)
        if not diagonal:  # Pairwise estimates can be indefinite.
            present = present.all(axis=-1, keepdims=True)
        counts = np.maximum(present.sum(axis=1, keepdims=True), 1)
        # Taking out one member first leaves a constant feature with a variance of exactly zero.
        origin = np.take_along_axis(groups, present.argmax(axis=1, keepdims=True), axis=1)
        values = np.where(present, groups - origin, 0)
        return cls(
            (values - values.sum(axis=1, keepdims=True) / counts) * present, counts[:, 0] - 1
        )

    @property
    def scaled(self) -> np.ndarray:
        """A tall matrix S, such that SᵀS is the covariance."""
        return self.residuals.reshape(-1, self.residuals.shape[-1]) / np.sqrt(self.freedom.sum(0))

    @property
    def root(self) -> np.ndarray:
        """F with F Fᵀ the covariance. Unlike the covariance, it is no larger than the data."""
        return np.transpose(np.linalg.qr(self.scaled, mode="r"))

    @property
    def covariance(self) -> np.ndarray:
        return (scaled := self.scaled).T @ scaled

    @property
    def variances(self) -> np.ndarray:
        return (self.residuals**2).sum(axis=(0, 1)) / self.freedom.sum(axis=0)


def _pooled(groups: np.ndarray, diagonal: bool, needs: str) -> np.ndarray:
    """The covariance within groups, for an array of shape (groups, members[, features])."""
    if groups.ndim == 2:
        return _pooled(groups[..., None], True, needs)[0]
    pooled = Pooled.of(groups, diagonal)
    if not pooled.freedom.sum(axis=0).all():
        raise ValueError(f"There is too little to estimate a variance from: give {needs}.")
    return pooled.variances if diagonal else pooled.covariance


def estimate_from_replicates(readings: Any, axis: int = 1, *, diagonal: bool = False) -> np.ndarray:
    """The covariance Ω of one reading's error: Σᵢⱼ (Wᵢⱼ − W̄ᵢ)(Wᵢⱼ − W̄ᵢ)ᵀ / Σᵢ (kᵢ − 1).

    The mean of k readings has the error Ω / k.

    Args:
        readings: shape (n, k) or (n, k, d), with NaN for what is missing.
        axis: the axis of the k readings.
        diagonal: whether to give variances only. Otherwise readings with a gap are left out.

    Returns:
        A variance, d variances or a (d, d) matrix. Each is a valid `omega`.

    Examples:
        >>> from ccsgd_jax import noise
        >>> float(noise.estimate_from_replicates([[1, 3], [5, 5], [2, float("nan")]]))
        1.0
    """
    data = _as_data(readings, "readings")
    if data.ndim < 2:
        raise ValueError(f"readings must have shape (n, k) or (n, k, d), but has {data.shape}.")
    data = np.moveaxis(data, readings_axis(axis, data.shape), 1)
    if data.ndim > 3:
        data = np.moveaxis(data, 1, -2).reshape(-1, data.shape[1], data.shape[-1])
    return _pooled(data, diagonal, "some rows with two whole readings")


def estimate_from_validation(observed: Any, true: Any, *, diagonal: bool = False) -> np.ndarray:
    """The sample covariance of W − Z, from rows where the true inputs Z are known too.

    Args:
        observed: W, of shape (n,) or (n, d).
        true: Z, of the same shape, with NaN where it is unknown.
        diagonal: whether to give variances only. Otherwise rows with a gap are left out.

    Returns:
        A variance, d variances or a (d, d) matrix. Each is a valid `omega`.

    Examples:
        >>> from ccsgd_jax import noise
        >>> float(noise.estimate_from_validation([1, 4, 6], [2, 4, 5]))
        1.0
    """
    noisy, clean = _as_data(observed, "observed"), _as_data(true, "true")
    clean = Labels.of(observed).match(clean, axes_of(true), "true")
    if noisy.shape != clean.shape or noisy.ndim not in (1, 2):
        raise ValueError(
            f"observed and true must both have shape (n,) or (n, d), but have {noisy.shape} and "
            f"{clean.shape}."
        )
    return _pooled((noisy - clean)[None], diagonal, "at least two rows with known true values")


def from_reliability(reliability: Any, inputs: chex.ArrayTree) -> Gaussian:
    """Independent Gaussian errors of variance (1 − reliability)·Var W.

    Args:
        reliability: Var Z / Var W, in (0, 1]: one number, or one for each feature.
        inputs: the whole data set W, with rows first.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.from_reliability(0.75, [0, 2, 4]).moments(2)
        array([1., 0., 1.])
    """
    share, data = as_real(reliability, "reliability"), _as_data(inputs, "inputs")
    if isinstance(share, np.ndarray) and not ((share > 0) & (share <= 1)).all():
        raise ValueError(f"A reliability is Var Z / Var W, in (0, 1], but got {reliability!r}.")
    if data.ndim == 0 or len(data) < 2:
        raise ValueError("A reliability needs the variance of the inputs: give at least two rows.")
    names = axes_of(inputs)[1:]
    if names and axes_of(reliability):
        share = share[column_order(axes_of(reliability)[0], names[0], "reliability")]
    check_broadcast(share.shape, data.shape[1:] or (1,))
    variances = _pooled(data.reshape(1, len(data), -1), True, "two values of every feature")
    return Gaussian._entrywise((1 - share) * variances.reshape(data.shape[1:]), names)
