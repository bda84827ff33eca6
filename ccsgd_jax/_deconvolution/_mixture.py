"""A Gaussian mixture for each class, and the error of a row under it."""

import functools
import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from ccsgd_jax._deconvolution._errors import RowErrors
from ccsgd_jax._deconvolution._gaussians import Normal, Precision

# A draw under a law that is not Gaussian is resampled from this many Gaussian ones.
_PROPOSALS = 32
# Many draws for each row share about this many scatters of each component.
_SHARED_SCATTERS = 64
# How many intermediate numbers a chunk of rows may make.
_WORKSPACE = 2**18


class Mixture(NamedTuple):
    """Every array has first axes for the classes and for their components.

    Its methods take standardised rows, their errors, and each row's class, or −1 if it is unknown.
    """

    log_weights: jax.Array
    normals: Normal

    def first_columns(self, width: int) -> "Mixture":
        return self._replace(normals=jax.tree.map(lambda x: x[:, :, :width], self.normals))

    def mean_errors(self, error: RowErrors, rows: jax.Array, classes: jax.Array) -> jax.Array:
        def mean(error: RowErrors, row: jax.Array, label: jax.Array) -> jax.Array:
            chances, means, _ = self._posterior(error, row, label)
            return chances @ means

        return error.over_rows(mean, rows, classes, at_once=self._rows_at_once(error))

    def draw_errors(
        self, key: chex.PRNGKey, error: RowErrors, rows: jax.Array, classes: jax.Array
    ) -> jax.Array:
        """One independent draw for each row."""

        def draw(
            error: RowErrors, row: jax.Array, label: jax.Array, key: chex.PRNGKey
        ) -> jax.Array:
            chances, means, shifts = self._posterior(error, row, label)
            keys = jax.random.split(key, 2 + (_PROPOSALS if error.shapes else 1))
            chosen = _choose(keys[0], chances, 1)[0]
            normal, precision = _taken((self._flat, self._precisions(error)), chosen)
            draws = means[chosen] + jax.vmap(normal.scatter, (None, None, 0))(
                precision, error, keys[2:]
            )
            if not error.shapes:
                return draws[0]
            weights = jax.nn.softmax(_log_importance(error, draws, shifts[chosen]))
            return draws[_choose(keys[1], weights, 1)[0]]

        at_once = self._rows_at_once(
            error, self.normals.loadings.shape[-1] + 4 * _PROPOSALS * len(error.shapes)
        )
        return error.over_rows(
            draw, rows, classes, jax.random.split(key, len(rows)), at_once=at_once
        )

    def spread_errors(
        self, key: chex.PRNGKey, error: RowErrors, rows: jax.Array, classes: jax.Array, count: int
    ) -> jax.Array:
        """(rows, count, columns): cheap draws for a mean over the error, not independent ones.

        They are stratified over the components, and Gaussian within each.
        """
        shares, shared = error.is_shared, max(_SHARED_SCATTERS, count)
        scatter_keys = jax.random.split(jax.random.fold_in(key, 0), shared)

        def draw(
            error: RowErrors, row: jax.Array, label: jax.Array, key: chex.PRNGKey
        ) -> jax.Array:
            chances, means, _ = self._posterior(error, row, label)
            chosen = _choose(jax.random.fold_in(key, 0), chances, count)
            parts = self._flat, self._precisions(error)
            if not shares:
                one: Any = jax.vmap(Normal.scatter, (0, 0, None, 0))
                return means[chosen] + one(
                    *_taken(parts, chosen), error, jax.random.split(key, count)
                )
            many = jax.vmap(Normal.scatter, (None, None, None, 0))
            scatters = jax.vmap(many, (0, 0, None, None))(*parts, error, scatter_keys)
            first = jax.random.randint(key, (), 0, shared)
            return means[chosen] + scatters[chosen, (first + jnp.arange(count)) % shared]

        keys = jax.random.split(jax.random.fold_in(key, 1), len(rows))
        extra = count * (1 if error.is_shared else self.normals.loadings.shape[-1])
        return error.over_rows(draw, rows, classes, keys, at_once=self._rows_at_once(error, extra))

    @property
    def _flat(self) -> Normal:
        return jax.tree.map(lambda x: x.reshape(self.log_weights.size, *x.shape[2:]), self.normals)

    def _precisions(self, error: RowErrors) -> Precision:
        return jax.vmap(Normal.precision, (0, None))(self._flat, error)

    def _posterior(
        self, error: RowErrors, row: jax.Array, label: jax.Array
    ) -> tuple[jax.Array, ...]:
        """For each component: its probability, the error's mean under it, and the row's shift."""
        log_densities, means, shifts = jax.vmap(Normal.explain, (0, None, None))(
            self._flat, error, row
        )
        possible = (label < 0) | (jnp.arange(len(self.log_weights)) == label)
        prior = jnp.where(possible[:, None], self.log_weights, -jnp.inf).ravel()
        return jax.nn.softmax(prior + log_densities), means, shifts

    def _rows_at_once(self, error: RowErrors, extra: int = 0) -> int:
        *components, width, rank = self.normals.loadings.shape
        each = 1 if error.is_shared else rank + error.sources.shape[-1]
        return max(_WORKSPACE // (width * (math.prod(components) * each + extra)), 1)


def _taken(tree: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def _choose(key: chex.PRNGKey, chances: jax.Array, count: int) -> jax.Array:
    """Systematic sampling: each of the evenly spaced points falls in one index's share."""
    totals = jax.lax.associative_scan(jnp.add, chances)
    points = (
        jnp.arange(count, dtype=chances.dtype) + jax.random.uniform(key, (), chances.dtype)
    ) / count
    return jnp.searchsorted(totals[:-1], points * totals[-1], "right", method="scan_unrolled")


def _log_importance(error: RowErrors, draws: jax.Array, shift: jax.Array) -> jax.Array:
    """The density of the errors `draws`, over the Gaussian one at which they were proposed."""
    precisions = jnp.where(error.diagonal > 0, 1 / error.diagonal, 0)
    ratios = (
        shape.log_ratio(precisions, draws * jnp.sqrt(precisions))[0] for shape in error.shapes
    )
    return functools.reduce(jnp.add, ratios, draws * shift * precisions).sum(-1)
