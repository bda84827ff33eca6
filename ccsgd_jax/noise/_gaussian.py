"""Gaussian noise, which is its own partner."""

import copy
import dataclasses
import functools
import math
from fractions import Fraction
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ccsgd_jax._numerics import Axes, Labels, as_array, axes_of, column_order, tan_ratio
from ccsgd_jax.noise._covariance import factor_covariance
from ccsgd_jax.noise._entire import EntireLaw, even_moments
from ccsgd_jax.noise._fourier import open_uniform
from ccsgd_jax.noise._independent import Independent
from ccsgd_jax.noise._law import Law
from ccsgd_jax.noise._scales import (
    Array,
    as_real,
    as_scale,
    check_matrix,
    compose,
    mix,
    square_root,
)
from ccsgd_jax.noise._standard import Component, Term, Vanishing


@dataclasses.dataclass(frozen=True)
class _Normal(EntireLaw):
    def exact_moments(self, order: int) -> list[Fraction]:
        return even_moments(order, lambda k: math.prod(range(1, k, 2)))

    def mgf(self, s: np.ndarray) -> np.ndarray:
        return np.exp(s**2 / 2)

    def sample(self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        # Box-Muller compiles to one kernel; jax.random.normal takes three, and repeats its bits.
        radial, angular = (
            open_uniform(k, shape, dtype) for k in (key, jax.random.fold_in(key, 2**31))
        )
        p, q = tan_ratio((angular - 0.5) * (math.pi / 2), near_zero=True)
        return jnp.sqrt(-8 * jnp.log(radial)) * p * q / (p * p + q * q)

    sample_partner = sample

    @property
    def tail_rate(self) -> float:
        return math.inf


NORMAL = _Normal()


class Gaussian(Law):
    """Normal error U ~ N(0, Ω). Its partner V has the same law.

    Args:
        cov: a variance, a vector of variances over the last axis, a covariance matrix (which
            may be singular), or one such matrix for each row, of shape (n, d, d).
        std: standard deviations of independent errors, instead of `cov`. They broadcast against
            the inputs, so shape (n, 1) gives one to each row.

    Examples:
        >>> from ccsgd_jax import noise
        >>> correlated = noise.Gaussian(cov=[[0.25, 0.08], [0.08, 0.25]])
        >>> by_row = noise.Gaussian(std=[[0.1], [0.5], [0.2]])
    """

    _children = ("diagonal", "factor", "vanishing")
    _static = ("matrix_shape",)

    def __init__(self, cov: Any = None, *, std: Any = None) -> None:
        if (cov is None) == (std is None):
            raise ValueError("Give noise.Gaussian exactly one of cov= and std=.")
        self.diagonal: Law | None = None
        self.factor: Array | None = None
        self.matrix_shape: tuple[int, ...] | None = None
        self.vanishing: tuple[jax.Array, jax.Array] | None = None
        if cov is None:
            self.diagonal = Independent(NORMAL, std, "std")
            return
        matrix, self._axes = as_real(cov, "omega"), axes_of(cov)[-1:]
        if len(axes := axes_of(cov)) == 2 and len(matrix) == matrix.shape[1]:
            matrix = matrix[column_order(axes[0], axes[1], "The index of omega")]
        if matrix.ndim >= 2:
            self.matrix_shape = matrix.shape[-2:]
            if not _is_diagonal(matrix):
                factor, singular = factor_covariance(matrix, _epsilon(cov, matrix))
                self.factor = self._held(factor, matrix, singular)
                return
            matrix = np.diagonal(matrix, axis1=-2, axis2=-1)
        self.diagonal = self._of_variances(matrix)

    @classmethod
    def _entrywise(cls, variances: Array, axes: Axes) -> "Gaussian":
        """Independent errors, whose variances have any shape and the labels `axes`."""
        law = cls(std=1.0)
        law.diagonal, law._axes = law._of_variances(variances), axes
        return law

    def _of_variances(self, variances: Array) -> Law:
        std = square_root(as_scale(variances, "A variance in omega"))
        return Independent(NORMAL, self._held(std, variances, variances == 0), "std")

    def _held(self, root: Any, variance: Array, vanishes: Any) -> Array:
        """`root`, with no derivative where `variance` vanishes. `vanishing` carries that one."""
        if not isinstance(variance, jax.core.Tracer):
            return root
        where = jnp.broadcast_to(vanishes, variance.shape).astype(variance.dtype)
        self.vanishing = where * (variance - lax.stop_gradient(variance)), where
        return jnp.where(vanishes, lax.stop_gradient(root), root)

    def matched(self, labels: Labels) -> Law:
        if not self._axes:
            return super().matched(labels)
        law = copy.copy(self)
        law._axes = ()
        reorder = functools.partial(labels.match, axes=self._axes, what="omega")
        if self.factor is None:
            (std,) = map(reorder, jax.tree.leaves(self.diagonal))
            law.diagonal = Independent(NORMAL, std, "omega")
            law.vanishing = jax.tree.map(reorder, self.vanishing)
        else:
            std = law.factor = self.factor[reorder(np.arange(len(self.factor)))]
        law.matrix_shape = self.matrix_shape and (len(std), len(std))
        return law

    def components(self, inputs: jax.Array) -> list[Component]:
        shape = np.shape(inputs)
        if self.matrix_shape:
            check_matrix(self.matrix_shape, shape)
        plain = Component(NORMAL, shape, lambda draws: draws, by_row=len(shape) > 0)
        if self.factor is None:
            assert self.diagonal is not None
            parts = self.diagonal.components(inputs)
        else:
            check_matrix(self.factor.shape, shape)
            drawn = dataclasses.replace(plain, shape=(*shape[:-1], self.factor.shape[-1]))
            parts = [mix(self.factor, drawn)]
        if self.vanishing:
            vanishing = Vanishing(*self.vanishing, is_matrix=self.factor is not None)
            parts.append(dataclasses.replace(plain, vanishing=vanishing))
        return parts

    def _terms(self, matrix: np.ndarray | None) -> list[Term]:
        if self.diagonal is not None:
            return self.diagonal._terms(matrix)
        assert self.factor is not None
        return [(NORMAL, compose(matrix, self.factor))]


def _is_diagonal(matrix: Array) -> bool:
    if isinstance(matrix, jax.core.Tracer) or matrix.shape[-1] != matrix.shape[-2]:
        return False
    return np.count_nonzero(matrix) == np.count_nonzero(np.diagonal(matrix, axis1=-2, axis2=-1))


def _epsilon(given: Any, converted: Array) -> float:
    """The precision in which the user computed a matrix."""
    dtype = getattr(as_array(given), "dtype", converted.dtype)
    return float(jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else converted.dtype).eps)
