"""Which methods a loss admits, and how its models are scored."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from ccsgd_jax._continuation import GrowthControl, Kind, NotAnalyticError
from ccsgd_jax._correction import estimate, frequency_load
from ccsgd_jax._data import Arrays, BoundLoss, Compiled, Constants, Response, place, replicate
from ccsgd_jax._deconvolution import NotDeconvolvable, TrueInputs
from ccsgd_jax._evaluation import (
    Estimator,
    Extrapolated,
    MarginalLikelihood,
    MeanPrediction,
    Plain,
    Risk,
    Scorer,
    Unbiased,
)
from ccsgd_jax._numerics import as_key, generator
from ccsgd_jax._train._candidates import Method
from ccsgd_jax._train._feeds import Feed
from ccsgd_jax._train._imputation import Likelihood, find_likelihood
from ccsgd_jax._train._selection import ENOUGH_ROWS
from ccsgd_jax._train._steps import Iterate

# With so many rows for each parameter, a fit has too little variance to be worth restraining.
AMPLE = 100
# A check is given about this many evaluations of the loss for each row that a run sees.
_SCORING_EFFORT, _MOST_DRAWS = 1 / 20, 16
# A mean over the true inputs takes this many times as many draws, each at a fifth of the cost.
_LIKELIHOOD_DRAWS = 8
# BatchNorm's statistics of fewer rows than this would distort a score.
_SMALLEST_GROUP = 16
_SCORES = {MarginalLikelihood: "marginal log-loss", MeanPrediction: "loss of the mean prediction"}


class Judge:
    """Scores every model on the same held-out rows and the same draws.

    Attributes:
        noisy: whether any noise reaches the loss.
        kind: the loss's class, if it has a complex correction.
        exact: whether that correction is exact.
    """

    def __init__(
        self, loss: BoundLoss, start: Iterate, constants: Constants, feed: Feed, key: Any
    ) -> None:
        """`loss` is in its mode for evaluation."""
        self.loss, self.start, self.constants, self.feed, self.key = (
            loss,
            start,
            constants,
            feed,
            key,
        )
        self.batch = place(feed.batch, loss.mesh)
        self.noisy, self._oscillates = any(feed.sample.whole.laws), False
        self.kind: Kind | None = None
        self._obstacle: NotAnalyticError | None = None
        if self.noisy:
            jax.eval_shape(
                lambda *arrays: self._classify(*arrays), start.weights, feed.batch, constants
            )
        self.exact = (
            self.kind is not None and self.kind <= Kind.EXPONENTIAL and not self.too_fast(start)
        )
        seen = feed.steps * feed.batch_size if feed.steps else 10 * feed.held_out.size
        self.draws = int(np.clip(_SCORING_EFFORT * seen / feed.held_out.size, 2, _MOST_DRAWS))
        random = generator(key, 1)
        # Weights of zero could hide that rows interact.
        probe = jax.tree.map(
            lambda x: x if x.any() else (x + random.normal(0, 0.1, x.shape)).astype(x.dtype),
            jax.device_get(start.weights),
        )
        self._probe = place(probe, loss.mesh)
        self.scorer = Scorer(
            loss,
            self._probe,
            self._group(),
            constants,
            feed.held_out,
            key_words(random, loss.mesh),
        )

    def _group(self) -> Arrays:
        """As many rows as are scored together if they interact: few enough to leave many groups."""
        size = max(self.feed.held_out.size // ENOUGH_ROWS, _SMALLEST_GROUP)
        group = [leaf[:size] for leaf in self.feed.batch]
        try:
            jax.eval_shape(self.loss.values, self.start.weights, group, self.constants)
        except (TypeError, ValueError, IndexError, AssertionError):  # It takes one size of batch.
            return self.feed.batch
        return group

    def _classify(self, weights: optax.Params, batch: Arrays, constants: Constants) -> None:
        try:
            traced = self.loss.noisy(weights, batch, constants)
            if traced.sources and traced.space.why_no_partner:
                estimate(traced, None, GrowthControl(), as_key(0))
        except NotAnalyticError as error:
            self._obstacle = error
            return
        if traced.sources:
            self.kind, self._oscillates = traced.kind, traced.has_frequency_limit
        self.noisy = bool(traced.sources)

    def too_fast(self, model: Iterate) -> bool:
        """Whether the loss oscillates too fast for bounded noise to give a finite variance."""
        load = Compiled(_frequency_load, self.loss)
        return (
            self._oscillates
            and not load(model.weights, self.batch, self.constants.carrying(state=model.state))
            < 0.5
        )

    @functools.cached_property
    def law(self) -> TrueInputs | None:
        """The law of the true inputs; None if there is none, and a complex correction must do."""
        try:
            found = TrueInputs.fit(self.feed.sample, self.feed.rows, generator(self.key, 2))
        except NotDeconvolvable as error:
            if self._obstacle:
                raise NotDeconvolvable(
                    f"{error} This loss has no complex correction to fall back on."
                ) from self._obstacle
            return None
        return place(jax.device_get(found), self.loss.mesh)

    @functools.cached_property
    def likelihood(self) -> Likelihood:
        if self.law is None:
            return Likelihood.NONE
        return find_likelihood(self.loss, self.start.weights, self.batch, self.constants, self.law)

    @functools.cached_property
    def response(self) -> Response | None:
        # The first rows may all be masked.
        rows = generator(self.key, 4).choice(self.feed.rows, self.feed.batch_size)
        batch = place(self.feed.sample.take(rows), self.loss.mesh)
        return Response.find(self.loss, self._probe, batch, self.constants)

    def admits(self, method: Method) -> bool:
        match method:
            case Method.EXACT:
                return isinstance(self.estimator, Unbiased)
            case Method.CONTROLLED:
                return self.kind is not None and self.kind > Kind.POLYNOMIAL
            case Method.IMPUTATION:
                return self.noisy and self.law is not None
            case Method.QUASI_LIKELIHOOD:
                return self.noisy and self.response is not None and self.law is not None
            case Method.LIKELIHOOD:
                return self.noisy and not self.response and self.likelihood != Likelihood.NONE
        return True

    @functools.cached_property
    def estimator(self) -> Estimator:
        if not self.noisy:
            return Plain()
        # Beyond polynomials, an exact fit of scarce rows runs away, and its score is too noisy.
        is_noisy = self.kind == Kind.EXPONENTIAL and self._scarce
        if self.exact and not (is_noisy and self.admits(Method.QUASI_LIKELIHOOD)):
            return self._unbiased
        # An extrapolation favours a model that is too sharp, so it is the last resort.
        if self.admits(Method.QUASI_LIKELIHOOD):
            assert self.response is not None
            return MeanPrediction(self.response, _LIKELIHOOD_DRAWS * self.draws)
        if self.likelihood == Likelihood.OF_CLASSES:
            return MarginalLikelihood(_LIKELIHOOD_DRAWS * self.draws)
        return Extrapolated(self.draws)

    @property
    def _unbiased(self) -> Unbiased:
        # Open control is the exact correction, without the alarm that `too_fast` stands in for.
        return Unbiased(None, GrowthControl.open(), self.draws)

    @property
    def _scarce(self) -> bool:
        """Whether the rows are known to be too few for an exact fit to be beyond doubt."""
        is_split = bool(self.feed.steps) and self.feed.held_out is not self.feed.sample
        return is_split and len(self.feed.rows) < AMPLE * optax.tree.size(self.start.weights)

    @property
    def score(self) -> str:
        """What the terms measure, in words."""
        return _SCORES.get(type(self.estimator), "clean risk")

    def terms(self, model: Iterate, plain: bool = False) -> np.ndarray:
        """The model's score on each group of held-out rows, or else its plain loss."""
        estimator = Plain() if plain else self.estimator
        law = None if isinstance(estimator, Plain | Unbiased) else self.law
        if law and isinstance(estimator, Extrapolated):
            return self.scorer.approximate(self.draws, model.weights, law, model.state)[0]
        return self.scorer.terms(estimator, model.weights, law, model.state)

    def risk(self, model: Iterate, terms: np.ndarray) -> Risk:
        """The clean risk of a model with these `terms`."""
        if isinstance(self.estimator, Unbiased):
            return Risk.of(terms)
        if self.exact:
            return Risk.of(self.scorer.terms(self._unbiased, model.weights, None, model.state))
        if not self.noisy or self.law is None:
            return Risk.of(terms, not self.noisy)
        return self.scorer.approximate(self.draws, model.weights, self.law, model.state)[1]

    def metrics(self, model: Iterate) -> Any:
        """The mean of the loss's metrics over whole batches of held-out rows, as they are."""
        held_out, size = self.feed.held_out, self.feed.batch_size
        rows = np.arange(max(held_out.size // size, 1) * size).reshape(-1, size) % held_out.size
        program, constants = (
            Compiled(_metrics, self.loss),
            self.constants.carrying(state=model.state),
        )
        found = [
            program(model.weights, place(held_out.take(part), self.loss.mesh), constants)
            for part in rows
        ]

        def mean(*values: Any) -> Any:
            table = np.array(values, float)
            return table.mean((0, 1) if table.shape[1:2] == (size,) else 0)

        return jax.tree.map(mean, *found)


def key_words(random: np.random.Generator, mesh: Mesh | None) -> jax.Array:
    """Key data, which unlike a key can be put on the devices of several processes."""
    return place(random.integers(2**32, size=2, dtype=np.uint32), mesh)


def _frequency_load(
    loss: BoundLoss, weights: optax.Params, batch: Arrays, constants: Constants
) -> jax.Array:
    traced = loss.noisy(weights, batch, constants)
    return replicate(frequency_load(traced, traced.values), loss.mesh)


def _metrics(loss: BoundLoss, weights: optax.Params, batch: Arrays, constants: Constants) -> Any:
    return replicate(loss.outputs(weights, batch, constants)[1].metrics, loss.mesh)
