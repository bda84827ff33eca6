"""Scores of models on held-out rows."""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
import optax

from ccsgd_jax._data import (
    Additivity,
    Arrays,
    BoundLoss,
    Compiled,
    Constants,
    Dataset,
    find_additivity,
    grows_with_copies,
    place,
    replicate,
)
from ccsgd_jax._deconvolution import TrueInputs
from ccsgd_jax._evaluation._estimators import (
    Chunk,
    Estimator,
    Extrapolated,
    ExtrapolationBias,
    Plain,
)
from ccsgd_jax._numerics import as_key

_CHUNK_ROWS = 512


class Risk(NamedTuple):
    """An estimate of the mean loss on clean inputs.

    Attributes:
        value: the estimate.
        standard_error: its standard deviation over data sets and draws of V. That of an
            approximate estimate also allows for its bias.
        exact: whether it is unbiased.
    """

    value: float
    standard_error: float
    exact: bool

    @classmethod
    def of(cls, terms: np.ndarray, exact: bool = True) -> "Risk":
        """The mean of independent terms."""
        if not np.isfinite(terms).all():
            return cls(math.nan, math.nan, exact)
        error = terms.std(ddof=1) / math.sqrt(len(terms)) if len(terms) > 1 else math.inf
        return cls(float(terms.mean()), float(error), exact)

    def __str__(self) -> str:
        return f"{self.value:.4g} ± {self.standard_error:.2g}" + " (approximate)" * (not self.exact)


class Scorer:
    """Scores models on the same rows and the same draws, so that differences are paired.

    Attributes:
        size: how many rows are scored together: one, or as many as `batch` has if they interact.
    """

    def __init__(
        self,
        loss: BoundLoss,
        weights: optax.Params,
        batch: Arrays,
        constants: Constants,
        data: Dataset,
        key: chex.PRNGKey,
    ) -> None:
        self.loss, self.constants, self.key = loss, constants, key
        self._weights, self._data = weights, data
        self.size, summed, batch = len(batch[0]), False, place(batch, loss.mesh)
        with contextlib.suppress(TypeError, ValueError):  # The loss may take one size of batch.
            found = find_additivity(loss, weights, [batch], constants) or Additivity(holds=False)
            if found.holds and not found.penalised:
                self.size = 1
            else:
                summed = found.summed or grows_with_copies(loss, weights, batch, constants)
        self.divisor, self.count = self.size if summed else 1, math.ceil(data.size / self.size)
        devices = loss.mesh.size if loss.mesh else 1
        # Powers of two, so that data sets of any lengths share a few programs.
        groups = min(2 ** (self.count - 1).bit_length(), _CHUNK_ROWS / self.size)
        width = devices * math.ceil(groups / devices)
        rows = np.arange(math.ceil(self.count / width) * width * self.size) % data.size
        parts = rows.reshape(-1, width, self.size)
        self.chunks = [place(data.take(part), loss.mesh, 0) for part in parts]

    @functools.cached_property
    def kept(self) -> np.ndarray:
        """Which groups are scored. A mean over rows that the loss masks is 0 / 0, so not those."""
        finite = np.isfinite(self._all_terms(Plain(), self._weights, None, self.constants))
        if finite.any() and not finite.all():
            groups = np.r_[finite.argmax(), np.flatnonzero(~finite)[:_CHUNK_ROWS]]
            rows = (groups[:, None] * self.size + np.arange(self.size)) % self._data.size
            devices = self.loss.mesh.size if self.loss.mesh else 1
            rows = np.resize(rows, devices * math.ceil(rows.size / devices))
            mixed = place(self._data.take(rows), self.loss.mesh)
            with contextlib.suppress(TypeError, ValueError):  # The loss may take one size of batch.
                program = Compiled(BoundLoss.plain, self.loss)
                if np.isfinite(program(self._weights, mixed, self.constants)):
                    return finite
        return np.ones(self.count, bool)

    def terms(
        self,
        estimator: Estimator,
        weights: optax.Params,
        law: TrueInputs | None = None,
        state: chex.ArrayTree = None,
    ) -> np.ndarray:
        """One independent term for each group of rows."""
        terms = self._all_terms(estimator, weights, law, self.constants.carrying(state=state))
        return terms if np.isfinite(terms).all() else terms[self.kept]

    def _all_terms(
        self, estimator: Estimator, weights: optax.Params, law: Any, constants: Constants
    ) -> np.ndarray:
        score = Compiled(_terms, self.loss, estimator)
        chunks = (Chunk(weights, groups, constants, law, self.key) for groups in self.chunks)
        parts = [score(chunk, number) for number, chunk in enumerate(chunks)]
        return np.concatenate(parts, dtype=float)[: self.count] / self.divisor

    def approximate(
        self, draws: int, weights: optax.Params, law: TrueInputs, state: chex.ArrayTree = None
    ) -> tuple[np.ndarray, Risk]:
        """Terms by which to compare models, and the extrapolated risk less its bias under `law`.

        That law is only a model, so the bias also counts as a further standard error. The terms
        keep half of it: all would favour sharp models, and none those trained on `law`.
        """
        terms, bias = (
            self.terms(estimator(draws), weights, law, state)
            for estimator in (Extrapolated, ExtrapolationBias)
        )
        with np.errstate(invalid="ignore"):
            value, error, _ = Risk.of(terms - bias)
            return terms - bias / 2, Risk(value, math.hypot(error, bias.mean()), exact=False)


def _terms(loss: BoundLoss, estimator: Estimator, chunk: Chunk, number: int) -> jax.Array:
    key = jax.random.fold_in(as_key(chunk.key), number)
    return replicate(estimator(loss, chunk._replace(key=key)), loss.mesh)
