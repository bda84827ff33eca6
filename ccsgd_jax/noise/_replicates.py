"""Gaussian error of unknown size, cancelled with the differences between repeated readings."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._numerics import guard
from ccsgd_jax.noise._estimates import Pooled, estimate_from_replicates, readings_axis
from ccsgd_jax.noise._gaussian import NORMAL, Gaussian
from ccsgd_jax.noise._law import Law
from ccsgd_jax.noise._scales import mix
from ccsgd_jax.noise._standard import Component


class _Readings(NamedTuple):
    """n rows of k readings, each with g independent groups of f features."""

    mean: jax.Array  # (n, 1, g, f)
    residuals: jax.Array  # (n, k, g, f), and 0 where a value is not used
    weights: jax.Array  # (n, k, g, f), of each value in the mean
    paired: jax.Array  # (n, k, g, 1): whether this is one of two or more whole readings

    @property
    def lone(self) -> jax.Array:
        """(n, 1, g, 1): whether a row has no contrast of its own."""
        return ~self.paired.any(axis=1, keepdims=True)


class Replicates(Law):
    """The inputs hold k ≥ 2 readings with Gaussian errors, and the loss sees their mean.

    For any c with Σcⱼ = 0 and Σcⱼ² = 1, V = Σ cⱼWⱼ / √k has the law of the mean's error and is
    independent of it. So the correction is exact, though the covariance is unknown and differs by
    row. c is drawn at random and shared by a row's features, whose errors may be correlated.

    NaN marks a missing value. A row with two or more whole readings uses just those. Any other
    row uses all its values, and is taken to have the same covariance as the rest: it borrows the
    residual of a random row of the batch, or uses `pooled`. With neither, or with no value at all
    for a feature, the step fails: with an error, or on several devices with NaN and a warning.

    Args:
        axis: the axis of the readings. The first of the other axes counts rows.
        pooled: the covariance of one reading, such as `estimate_from_replicates` of all the data.
            Give it if a batch may hold no row with two readings.
        independent: whether the errors of different features are known to be independent. Then
            each feature uses all its values, whatever the others lack.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from ccsgd_jax import noise
        >>> law, readings = noise.Replicates(axis=1), jnp.array([[1.0, 3.0], [4.0, 8.0]])
        >>> law.observed(readings).tolist()
        [2.0, 6.0]
        >>> abs(law.sample_partner(jax.random.key(0), readings)).round(4).tolist()
        [1.0, 2.0]
    """

    _children = ("pooled", "factor")
    _static = ("axis", "independent")

    def __init__(self, axis: int = 1, *, pooled: Any = None, independent: bool = False) -> None:
        self.axis, self.independent = operator.index(axis), bool(independent)
        if isinstance(pooled, Law) and not isinstance(pooled, Gaussian):
            raise ValueError("Replicates have Gaussian errors: give pooled= a covariance.")
        self.pooled = pooled if pooled is None or isinstance(pooled, Law) else Gaussian(pooled)
        # A root of the pooled covariance of all of a row's values, if they lie on several axes.
        self.factor: np.ndarray | None = None

    @property
    def reads_replicates(self) -> bool:
        return True

    def observed(self, inputs: jax.Array) -> jax.Array:
        return self._read(inputs).mean.reshape(self._seen_shape(inputs))

    def components(self, inputs: jax.Array) -> list[Component]:
        readings, seen = self._read(inputs), self._seen_shape(inputs)
        rows, count = readings.paired.shape[:2]
        borrows = self.pooled is None and self.factor is None
        checked = _check_enough(readings, borrows)
        # Shape (k, m) may be one row of m correlated features. One contrast serves either way.
        by_row = len(seen) > 1 or readings_axis(self.axis, np.shape(inputs)) > 0

        def spread(draws: jax.Array) -> jax.Array:
            return _partner(readings, draws, borrows).reshape(seen) * checked

        shape = (rows if by_row else 1, count + borrows)
        parts = [Component(NORMAL, shape, spread, by_row, linear=False)]
        if self.pooled is not None:
            weights = (readings.weights * readings.lone).reshape(rows, count, *(seen[1:] or (1,)))
            parts += [_averaged(part, weights, seen) for part in self.pooled.components(weights)]
        if self.factor is not None:
            drawn = Component(NORMAL, (rows, count, self.factor.shape[1]), lambda x: x, by_row=True)
            weights = (readings.weights * readings.lone).reshape(rows, count, -1)
            parts.append(_averaged(mix(self.factor, drawn), weights, seen))
        return parts

    def for_data(self, inputs: jax.Array) -> Law:
        is_pooled = self.pooled is not None or self.factor is not None
        if is_pooled or isinstance(inputs, jax.core.Tracer) or not self._read(inputs).lone.any():
            return self
        if np.ndim(inputs) > 3:  # A covariance over the last axis would miss the other axes.
            return self._pooled_over_axes(inputs)
        pooled = estimate_from_replicates(inputs, self.axis, diagonal=self.independent)
        return Replicates(self.axis, pooled=pooled, independent=self.independent)

    def of_means(self, inputs: jax.Array, reading: Law | None = None) -> Law:
        shrinkage = jnp.linalg.norm(self._read(inputs).weights, axis=1)
        return shrinkage.reshape(self._seen_shape(inputs)) * (reading or self._of_reading(inputs))

    def _of_reading(self, inputs: jax.Array) -> Law:
        if self.pooled is not None:
            return self.pooled
        values = np.moveaxis(np.asarray(inputs, float), self.axis, 1)
        if values.ndim == 3:
            return Gaussian(estimate_from_replicates(values, diagonal=self.independent))
        variances = estimate_from_replicates(values.reshape(*values.shape[:2], -1), diagonal=True)
        return Gaussian(std=np.sqrt(variances).reshape(values.shape[2:]))

    def _pooled_over_axes(self, inputs: jax.Array) -> Law:
        values = np.moveaxis(np.asarray(inputs, float), self.axis, 1)
        pooled = Pooled.of(values.reshape(*values.shape[:2], -1), self.independent)
        if not pooled.freedom.sum(axis=0).all():
            return self
        if self.independent:
            std = np.sqrt(pooled.variances).reshape(values.shape[2:])
            return Replicates(self.axis, pooled=Gaussian(std=std), independent=True)
        law = Replicates(self.axis)
        law.factor = pooled.root
        return law

    def _seen_shape(self, inputs: jax.Array) -> tuple[int, ...]:
        shape = np.shape(inputs)
        axis = readings_axis(self.axis, shape)
        return shape[:axis] + shape[axis + 1 :]

    def _read(self, inputs: jax.Array) -> _Readings:
        values = jnp.moveaxis(inputs, readings_axis(self.axis, np.shape(inputs)), 0)
        values = values.reshape(len(values), -1) if values.ndim == 1 else values
        features = (-1, 1) if self.independent else (1, -1)
        return _summarise(values.swapaxes(0, 1).reshape(*values.shape[1::-1], *features))


def reading_error(law: Law | None, inputs: jax.Array) -> Law | None:
    """The pooled law of one reading's error, if `law` holds `Replicates`."""
    parts = jax.tree.leaves(law, is_leaf=lambda node: isinstance(node, Replicates))
    return next((part._of_reading(inputs) for part in parts if isinstance(part, Replicates)), None)


@jax.jit
def _summarise(values: jax.Array) -> _Readings:
    values = values.astype(jnp.result_type(values, float))
    present = ~jnp.isnan(values)
    whole = present.all(axis=-1, keepdims=True)
    enough = whole.sum(axis=1, keepdims=True) >= 2
    used = jnp.where(enough, whole, present)
    values = jnp.where(used, values, 0)
    counts = used.sum(axis=1, keepdims=True).astype(values.dtype)
    mean = values.sum(axis=1, keepdims=True) / jnp.maximum(counts, 1)
    return _Readings(
        mean=jnp.where(counts > 0, mean, jnp.nan),
        residuals=jnp.where(used, values - mean, 0),
        weights=used / jnp.maximum(counts, 1),
        paired=whole & enough,
    )


def _check_enough(readings: _Readings, borrows: bool) -> jax.Array:
    """Refuses a row that cannot be corrected. Returns a guard's factor."""
    empty = ~readings.weights.any(axis=1).all()
    stranded = borrows and ~_can_borrow(readings).all()
    return guard(jnp.where(empty, 2, stranded), _refuse)


def _refuse(code: float) -> None:
    if code == 2:
        raise ValueError("Some row has no reading at all of a feature. Leave such rows out.")
    raise ValueError(
        "Some rows have fewer than two whole readings, and too few rows of this batch have "
        "more to estimate their error from. Pass noise.Replicates(pooled="
        "noise.estimate_from_replicates(all_readings)), or independent=True if features are "
        "read separately. Repeat a feature that has no error in every reading."
    )


def _can_borrow(readings: _Readings) -> jax.Array:
    """(n, 1, g, 1): whether each reading of a lone row can be lent a different row's residual."""
    needed = readings.weights.any(axis=-1, keepdims=True).sum(axis=1, keepdims=True)
    supply = readings.paired.sum(axis=(0, 1))
    return ~readings.lone | (supply >= jnp.where(needed > 1, needed * readings.paired.shape[1], 1))


@functools.partial(jax.jit, static_argnames="borrows")
def _partner(readings: _Readings, draws: jax.Array, borrows: bool) -> jax.Array:
    paired = readings.paired
    gains = jnp.where(paired, draws[:, : paired.shape[1], None, None], 0)
    counts = jnp.maximum(paired.sum(axis=1, keepdims=True), 1).astype(draws.dtype)
    contrast = jnp.where(paired, gains - gains.sum(axis=1, keepdims=True) / counts, 0)
    square = counts * (contrast**2).sum(axis=1, keepdims=True)
    contrast *= jax.lax.rsqrt(jnp.where(square > 0, square, 1))
    own = (contrast * readings.residuals.astype(draws.dtype)).sum(axis=1, keepdims=True)
    if not borrows:
        return own
    return jax.lax.cond(
        readings.lone.any(),
        lambda: jnp.where(readings.lone, _borrowed(readings, counts, draws), own),
        lambda: own,
    )


def _borrowed(readings: _Readings, counts: jax.Array, draws: jax.Array) -> jax.Array:
    """The mean's error, with each reading's replaced by a rescaled residual of another row.

    If rows share a covariance this is exactly Gaussian, however few they are, which a draw from
    their estimated covariance is not.
    """
    rows, count, groups, _ = readings.paired.shape
    errors = readings.residuals.astype(draws.dtype) * jnp.sqrt(counts / jnp.maximum(counts - 1, 1))
    lends = readings.paired.reshape(rows * count, groups)
    group, place = jnp.arange(groups), jnp.where(lends, lends.cumsum(axis=0) - 1, len(lends))
    lenders = (
        jnp.zeros_like(place).at[place, group].set(jnp.arange(len(lends))[:, None], mode="drop")
    )
    supply = jnp.maximum(lends.sum(axis=0), 1)
    start = (jax.scipy.special.ndtr(draws[:, -1:, None]) * supply.astype(draws.dtype)).astype(int)
    # A stride of k residuals always reaches another row.
    turn = readings.weights.any(axis=-1).cumsum(axis=1)
    lender = lenders[(start + count * turn) % supply, group]
    lent = errors.reshape(rows * count, groups, -1)[lender, group]
    signed = jnp.where(draws[:, :count, None, None] < 0, -lent, lent)
    return (readings.weights.astype(draws.dtype) * signed).sum(axis=1, keepdims=True)


def _averaged(part: Component, weights: jax.Array, seen: tuple[int, ...]) -> Component:
    def spread(variables: jax.Array) -> jax.Array:
        return (weights.astype(variables.dtype) * part.spread(variables)).sum(axis=1).reshape(seen)

    return dataclasses.replace(part, spread=spread, by_row=len(seen) > 0, entrywise=False)
