"""Gaussian noise, which is its own partner."""

import dataclasses
import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ccsgd_jax._numerics import tan_ratio
from ccsgd_jax.noise._base import Component, Law, Term
from ccsgd_jax.noise._covariance import factor_covariance
from ccsgd_jax.noise._entire import EntireLaw, even_moments
from ccsgd_jax.noise._fourier import open_uniform
from ccsgd_jax.noise._scales import (
    Array,
    Independent,
    as_real,
    as_scale,
    check_matrix,
    compose,
    mix,
    square_root,
)


@dataclasses.dataclass(frozen=True)
class _Normal(EntireLaw):
    def exact_moments(self, order: int) -> list[Fraction]:
        return even_moments(order, lambda k: math.prod(range(1, k, 2)))

    def mgf(self, s: np.ndarray) -> np.ndarray:
        return np.exp(s**2 / 2)

    def sample(self, key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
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

    _children = ("diagonal", "factor")
    _static = ("matrix_shape",)

    def __init__(self, cov: Any = None, *, std: Any = None) -> None:
        if (cov is None) == (std is None):
            raise ValueError("Give noise.Gaussian exactly one of cov= and std=.")
        self.diagonal: Law | None = None
        self.factor: Array | None = None
        self.matrix_shape: tuple[int, ...] | None = None
        if cov is not None:
            matrix = as_real(cov, "omega")
            variances = matrix
            if matrix.ndim >= 2:
                self.matrix_shape = matrix.shape[-2:]
                if not _is_diagonal(matrix):
                    self.factor = factor_covariance(matrix, _epsilon(cov, matrix))
                    return
                variances = np.diagonal(matrix, axis1=-2, axis2=-1)
            std = square_root(as_scale(variances, "A variance in omega"))
        self.diagonal = Independent(NORMAL, std, "std")

    def components(self, inputs: jax.Array) -> list[Component]:
        shape = np.shape(inputs)
        if self.matrix_shape:
            check_matrix(self.matrix_shape, shape)
        if self.diagonal is not None:
            return self.diagonal.components(inputs)
        assert self.factor is not None
        check_matrix(self.factor.shape, shape)
        drawn = (*shape[:-1], self.factor.shape[-1])
        return [mix(self.factor, Component(NORMAL, drawn, lambda draws: draws, by_row=True))]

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
    dtype = getattr(given, "dtype", converted.dtype)
    return float(jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else converted.dtype).eps)
