"""Fits the mixture by expectation-maximisation, and grows it while held-out rows gain.

Rows weighted by a component's probability have its mean, and its covariance plus the error's,
whatever the error's law. So each step takes those moments and subtracts the error.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from ccsgd_jax._data import by_shapes
from ccsgd_jax._deconvolution._errors import RowErrors
from ccsgd_jax._deconvolution._gaussians import Normal
from ccsgd_jax._deconvolution._mixture import Mixture

# The least variance of a standardised column, which keeps constant and discrete ones finite.
_NUGGET = 1e-3
# Each component's covariance leans on the mean of all, with the weight of so many rows a column.
_PRIOR_ROWS = 3.0
# Up to this many columns, components have full covariances. Errors that differ by row cost more.
_WIDEST_FULL, _WIDEST_FULL_BY_ROW, _RANKS = 80, 16, (8, 32, 128)
_CHILDREN, _MOST_IN_A_CLASS, _MOST_COMPONENTS = 3, 81, 512
# The multiplications that one step may take.
_WORK = 2e9
_STEPS_IN_A_ROUND, _ROUNDS = 8, 6
# A gain in the held-out log-density of a row that is not worth more work.
_NEGLIGIBLE = 2e-3


class Classes(NamedTuple):
    """Rows, with first axes for the class and for the rows in it. Padding has no weight.

    Attributes:
        weights: each row's weight in the fit.
        held_out: each row's weight in the score.
        shares: the share of all rows that each class has.
    """

    rows: jax.Array
    error: RowErrors
    weights: jax.Array
    held_out: jax.Array
    shares: jax.Array


def fit_mixture(data: Classes, random: np.random.Generator) -> Mixture:
    """Chooses the rank with one component for each class, and then the number of components."""
    classes, count, width = data.rows.shape
    by_row = data.error.variances.shape[1] > 1 or data.error.sources.shape[1] > 1
    full = width <= (_WIDEST_FULL_BY_ROW if by_row else _WIDEST_FULL) or data.error.sources.size

    def affordable(components: int, rank: int) -> bool:
        each = width * rank * ((count * 4 * rank if by_row else count) + 50 * rank)
        return classes * components * each <= _WORK and classes * components <= _MOST_COMPONENTS

    ranks = [width] if full else [rank for rank in _RANKS if 2 * rank <= width]
    best, score = _converged(_start(data, random, ranks[0]), data)
    for rank in (rank for rank in ranks[1:] if affordable(1, rank)):
        wider, new = _converged(_start(data, random, rank), data)
        if not new > score + _NEGLIGIBLE:
            break
        best, score = wider, new
    while (size := best.log_weights.shape[1] * _CHILDREN) <= min(_MOST_IN_A_CLASS, count):
        if not affordable(size, best.normals.loadings.shape[-1]):
            break
        larger, new = _converged(_split(best, random), data)
        if not new > score + _NEGLIGIBLE:
            break
        best, score = larger, new
    return _round(best, data._replace(weights=data.weights + data.held_out))[0]


def _converged(mixture: Mixture, data: Classes) -> tuple[Mixture, float]:
    best, score = mixture, -np.inf
    for _ in range(_ROUNDS):
        mixture, new = _round(mixture, data)
        gain = float(new) - score
        if gain > 0:
            best, score = mixture, float(new)
        if not gain > _NEGLIGIBLE:
            break
    return best, score


def _start(data: Classes, random: np.random.Generator, rank: int) -> Mixture:
    classes, _, width = data.rows.shape
    loadings: Any = random.standard_normal((classes, 1, width, rank), np.float32) / rank**0.5
    ones: Any = np.ones((classes, 1, width), np.float32)
    return jax.device_put(Mixture(0 * ones[..., 0], Normal(0 * ones, ones, loadings)))


def _split(mixture: Mixture, random: np.random.Generator) -> Mixture:
    """Each component's children start at draws from it, and share half of its covariance."""
    log_weights, (means, variances, loadings) = jax.tree.map(
        lambda x: np.repeat(np.asarray(x), _CHILDREN, 1), mixture
    )
    loadings = loadings * 0.5**0.5
    draws = random.standard_normal((*log_weights.shape, loadings.shape[-1], 1), np.float32)
    return jax.device_put(
        Mixture(log_weights, Normal(means + (loadings @ draws)[..., 0], variances, loadings))
    )


@by_shapes
@jax.default_matmul_precision("highest")
def _round(mixture: Mixture, data: Classes) -> tuple[Mixture, jax.Array]:
    """A few steps, and the mean log-density of the held-out rows before the last."""
    mixture, scores = lax.scan(lambda m, _: _step(m, data), mixture, length=_STEPS_IN_A_ROUND)
    return mixture, scores[-1]


def _step(mixture: Mixture, data: Classes) -> tuple[Mixture, jax.Array]:
    def each(function: Any, *by_component: Any) -> Any:
        """`function(rows, error, *parts)` for one component at a time, which stays in the cache."""

        def in_class(item: Any) -> Any:
            label, parts = item
            error = data.error.map(lambda x: x[0] if len(x) == 1 else x[label])
            return lax.map(lambda own: function(data.rows[label], error, *own), parts)

        return lax.map(in_class, (jnp.arange(len(data.rows)), by_component))

    def log_densities(rows: jax.Array, error: RowErrors, normal: Normal) -> jax.Array:
        return error.over_rows(normal.explain, rows)[0]

    prior = jax.nn.log_softmax(mixture.log_weights)
    joint = prior[..., None] + each(log_densities, mixture.normals)
    marginal = jax.nn.logsumexp(joint, 1)
    weights = jnp.exp(jnp.maximum(joint - marginal[:, None], -30)) * data.weights[:, None]
    counts = weights.sum(2) + 1e-6
    width, rank = mixture.normals.loadings.shape[2:]
    moments = each(
        functools.partial(_moments, rank == width), mixture.normals, weights / counts[..., None]
    )
    leaning = _PRIOR_ROWS * rank / (_PRIOR_ROWS * rank + counts)
    refit = _full if rank == width else _low_rank
    pooled = jnp.tensordot(counts / counts.sum(), moments.second, 2)
    normals = jax.vmap(jax.vmap(functools.partial(refit, pooled)))(moments, leaning)
    log_weights = jnp.log(data.shares[:, None] * counts / counts.sum(1, keepdims=True))
    score = jnp.sum(marginal * data.held_out) / jnp.maximum(data.held_out.sum(), 1e-6)
    return Mixture(log_weights, normals), score


class _Moments(NamedTuple):
    """A component's weighted rows: their mean, and their and their errors' (co)variances.

    At low rank, `factors` has the map from a row to its factors' mean, the product of the rows'
    covariance with that map, and the covariance of the factors given a row.
    """

    mean: jax.Array
    second: jax.Array
    error: jax.Array
    factors: tuple[jax.Array, ...] = ()


def _moments(
    full: bool, rows: jax.Array, error: RowErrors, normal: Normal, weights: jax.Array
) -> _Moments:
    mean = weights @ rows
    centred = (rows - mean) * jnp.sqrt(weights)[:, None]
    variances = error.variances[0] if len(error.variances) == 1 else weights @ error.variances
    if full:
        own = weights if len(error.sources) > 1 else jnp.ones(1, weights.dtype)
        shared = jnp.einsum("n,nir,njr->ij", own, error.sources, error.sources)
        return _Moments(mean, centred.T @ centred, jnp.diag(variances) + shared)
    precision = normal.precision(RowErrors(variances, error.sources[0]))
    to_factors = jax.vmap(precision.times)(normal.loadings.T)
    unexplained = jnp.eye(len(to_factors), dtype=rows.dtype) - to_factors @ normal.loadings
    factors = to_factors, (to_factors @ centred.T) @ centred, unexplained
    return _Moments(mean, jnp.sum(centred**2, 0), variances, factors)


def _full(pooled: jax.Array, moments: _Moments, leaning: jax.Array) -> Normal:
    """The likeliest covariance that is no smaller than the error's, less the error's."""
    nugget = jnp.full_like(moments.mean, _NUGGET)
    root = jnp.linalg.cholesky(moments.error + jnp.diag(nugget))
    second = moments.second + leaning * (pooled - moments.second)
    whitened = solve_triangular(root, solve_triangular(root, second, lower=True).T, lower=True)
    values, vectors = jnp.linalg.eigh(whitened)
    return Normal(moments.mean, nugget, root @ vectors * jnp.sqrt(jnp.maximum(values - 1, 0)))


def _low_rank(pooled: jax.Array, moments: _Moments, leaning: jax.Array) -> Normal:
    """A step of factor analysis, with each column's own variance no smaller than its error's."""
    to_factors, cross, unexplained = moments.factors
    cross += leaning * (to_factors * pooled - cross)
    second = moments.second + leaning * (pooled - moments.second)
    # Absorbing the factors' own covariance in the loadings makes the steps converge far sooner.
    root = jnp.linalg.cholesky(unexplained + cross @ to_factors.T)
    loadings = solve_triangular(root, cross, lower=True).T
    rest = second - jnp.sum(loadings**2, 1) - moments.error
    return Normal(moments.mean, jnp.maximum(rest, _NUGGET), loadings)
