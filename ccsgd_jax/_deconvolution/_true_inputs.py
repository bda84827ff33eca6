"""The law of the true inputs, for batches that have been read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ccsgd_jax._correction import Batch
from ccsgd_jax._data import Dataset, count_rows
from ccsgd_jax._deconvolution._encoding import Encoding
from ccsgd_jax._deconvolution._errors import RowErrors, gaussian_draw
from ccsgd_jax._deconvolution._fitting import fit_mixture
from ccsgd_jax._deconvolution._mixture import Mixture
from ccsgd_jax._deconvolution._sample import sorted_sample


class TrueInputs(NamedTuple):
    """Its methods give what to add to each noisy input of a batch, whose `args` may be empty."""

    encoding: Encoding
    mixture: Mixture

    @classmethod
    def fit(cls, data: Dataset, rows: np.ndarray, random: np.random.Generator) -> "TrueInputs":
        encoding, classes = sorted_sample(data, rows, random)
        return cls(encoding, fit_mixture(classes, random))

    def mean_shifts(self, batch: Batch) -> list[jax.Array]:
        return self._shifts(batch, Mixture.mean_errors)

    def draw_shifts(self, key: chex.PRNGKey, batch: Batch) -> list[jax.Array]:
        return self._shifts(batch, lambda mixture, *rows: mixture.draw_errors(key, *rows))

    def spread_shifts(self, key: chex.PRNGKey, batch: Batch, count: int) -> list[jax.Array]:
        """`Mixture.spread_errors`. The draws are on each array's second axis."""
        return self._shifts(batch, lambda mixture, *rows: mixture.spread_errors(key, *rows, count))

    def gaussian_errors(self, key: chex.PRNGKey, batch: Batch) -> list[jax.Array]:
        """Fresh Gaussian errors, with the covariance of the batch's own."""

        def draw(error: RowErrors, key: chex.PRNGKey) -> jax.Array:
            return gaussian_draw(key, error.variances, error.sources)

        keys = jax.random.split(key, count_rows(batch.inputs))
        return self._shifts(batch, lambda _, error, *rows: error.over_rows(draw, keys))

    def errors(self, key: chex.PRNGKey, batch: Batch) -> list[jax.Array]:
        """Fresh errors of the batch's own laws; Gaussian ones if a law cannot be sampled."""
        pairs = zip(batch.laws, jax.tree.leaves(batch.inputs), strict=True)
        try:
            return [
                law.sample(jax.random.fold_in(key, position), x.shape, x.dtype)
                for position, (law, x) in enumerate(pairs)
                if law
            ]
        except ValueError:
            return self.gaussian_errors(key, batch)

    def _shifts(self, batch: Batch, errors_of: Callable[..., Any]) -> list[jax.Array]:
        """A row that lacks a numeric response is explained by its inputs alone."""
        shifts = self._given_all(batch, errors_of)
        if not (self.encoding.has_gaps and self.encoding.responses and batch.args):
            return shifts
        alone = self._given_all(batch._replace(args=()), errors_of)
        return [jnp.where(jnp.isfinite(x), x, y) for x, y in zip(shifts, alone, strict=True)]

    @jax.default_matmul_precision("highest")
    @jax.numpy_rank_promotion("allow")
    @jax.numpy_dtype_promotion("standard")
    def _given_all(self, batch: Batch, errors_of: Callable[..., Any]) -> list[jax.Array]:
        error, rows, classes = self.encoding.rows(batch)
        mixture = self.mixture.first_columns(rows.shape[1])

        def under(error: RowErrors) -> jax.Array:
            return errors_of(mixture, error, rows, classes)

        if not any(self.encoding.readings):
            return self.encoding.shifts(batch, under(error))
        # Rows that lack no reading share their error, which is many times cheaper.
        alike = (error.diagonal == error.diagonal[:1]).all()
        errors = lax.cond(alike, lambda: under(error.map(lambda x: x[:1])), lambda: under(error))
        return self.encoding.shifts(batch, errors)
