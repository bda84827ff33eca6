"""Trains candidates, scores them as they go, and stops those that get worse."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
import optax
from scipy.special import stdtrit
from tqdm.auto import tqdm

from ccsgd_jax._continuation import GrowthControl, Kind
from ccsgd_jax._correction import estimate, frequency_load
from ccsgd_jax._data import Arrays, BoundLoss, Compiled, Constants, place, replicate
from ccsgd_jax._evaluation import Risk, RiskEstimator, Scorer
from ccsgd_jax._numerics import as_key
from ccsgd_jax._train._feeds import Feed
from ccsgd_jax._train._result import Record
from ccsgd_jax._train._selection import ENOUGH_TERMS, EXACT, NAIVE, Candidate, Checkpoint
from ccsgd_jax._train._steps import State, Stepper

_PATIENCE = 3
# With few held-out rows, a model is clearly worse only beyond this quantile of Student's t.
_CONFIDENCE = 0.995
# Scoring is given about this many evaluations of the loss for each row that training sees.
_SCORING_EFFORT, _MOST_DRAWS = 1 / 20, 16


@dataclasses.dataclass
class Run:
    """One candidate's training.

    Attributes:
        best: its checkpoint with the least risk.
        pick: its latest checkpoint that is not clearly worse. Longer averages vary less, and
            held-out rows are too few to see that.
        setbacks: how many checks in a row were clearly worse.
    """

    candidate: Candidate
    state: State
    best: Checkpoint | None = None
    pick: Checkpoint | None = None
    setbacks: int = 0

    def consider(self, checkpoint: Checkpoint, margin: float | None) -> None:
        if self.best is None or checkpoint.beats(self.best, 0):
            self.best = checkpoint
        if checkpoint.keeps_up(self.best, margin):
            self.pick, self.setbacks = checkpoint, 0
        else:
            self.setbacks += _PATIENCE if math.isnan(checkpoint.risk.value) else 1


def _frequency_load(
    loss: BoundLoss, weights: optax.Params, batch: Arrays, constants: Constants
) -> jax.Array:
    traced = loss.noisy(weights, batch, constants)
    return replicate(frequency_load(traced, traced.values), loss.mesh)


class Trainer:
    """Runs candidates on one data set.

    Attributes:
        kind: the loss's class; None if no noise reaches it.
        history: every check so far.
        steps: the steps in a whole run; for a stream, in the longest so far.
        skipped: how many plain gradients were not finite.
        few_held_out: whether the held-out rows can tell only very different models apart.
        margin: if so, by how many standard errors a model must be worse to be clearly so.
    """

    def __init__(
        self,
        stepper: Stepper,
        start: optax.Params,
        constants: Constants,
        feed: Feed,
        random: np.random.Generator,
        progress: bool,
    ) -> None:
        self.stepper, self.constants, self.feed = stepper, constants, feed
        self.loss, self.random, self.progress = stepper.loss, random, progress
        self.history: list[Record] = []
        self.steps, self.skipped = feed.steps or 0, 0
        self.few_held_out = feed.held_out.size < ENOUGH_TERMS
        self.margin = stdtrit(feed.held_out.size - 1, _CONFIDENCE) if self.few_held_out else None
        self.kind: Kind | None = None
        self._has_frequency_limit = False
        if any(feed.sample.whole.laws):
            jax.eval_shape(lambda *arrays: self._classify(*arrays), start, feed.batch, constants)
        exact = self.kind is None or (self.kind <= Kind.EXPONENTIAL and not self.too_fast(start))
        seen = feed.steps * feed.batch_size if feed.steps else 10 * feed.held_out.size
        draws = np.clip(_SCORING_EFFORT * seen / feed.held_out.size, 2, _MOST_DRAWS)
        # Open control is the exact correction, without the alarm that `too_fast` stands in for.
        self.estimator = RiskEstimator(exact, None, GrowthControl.open(), int(draws))
        self._scorer: Scorer | None = None

    def _classify(self, weights: optax.Params, batch: Arrays, constants: Constants) -> None:
        traced = self.loss.noisy(weights, batch, constants)
        if traced.sources:
            # A law without a partner is refused now, rather than after the naive run.
            if traced.space.why_no_partner:
                estimate(traced, None, GrowthControl(), as_key(0))
            self.kind, self._has_frequency_limit = traced.kind, traced.has_frequency_limit

    def too_fast(self, weights: optax.Params) -> bool:
        """Whether the loss oscillates too fast for bounded noise to give a finite variance."""
        if not self._has_frequency_limit:
            return False
        batch = place(self.feed.batch, self.loss.mesh)
        return not Compiled(_frequency_load, self.loss)(weights, batch, self.constants) < 0.5

    def run(self, candidates: Sequence[Candidate], start: optax.Params) -> list[Run]:
        """Trains the candidates side by side, on the same batches."""
        begin, advance = (Compiled(f, self.stepper) for f in (Stepper.start, Stepper.advance))
        runs = [Run(candidate, begin(start)) for candidate in candidates]
        # Inside a loop, XLA's CPU convolutions make a step over ten times slower.
        alone = self.loss.convolves and jax.default_backend() == "cpu"
        blocks = self.feed.blocks(self.random, 1 if alone else self.feed.block_length)
        active, key, step, checked = runs, self._new_key(), 0, 0
        name = candidates[0].name if len(runs) == 1 else f"{len(runs)} candidates"
        with tqdm(desc=name, total=self.feed.steps, unit="step", disable=not self.progress) as bar:
            for block in blocks:
                batches = place(block.batches, self.loss.mesh, 1)
                # Waiting for the last block keeps blocks from piling up on the devices.
                jax.block_until_ready(active[0].state.skipped)
                for run in active:
                    run.state = advance(
                        run.state, *run.candidate, batches, block.steps, self.constants, key
                    )
                step += block.steps
                bar.update(block.steps)
                if block.ends_with_check:
                    checked, risks = step, [self._check(run, step).risk for run in active]
                    bar.set_postfix_str(f"risk {risks[-1]}", refresh=False)
                    if not (active := [run for run in active if run.setbacks < _PATIENCE]):
                        break
        for run in active:
            self._finish(run, step, checked == step)
        self.steps = max(self.steps, step)
        self.skipped += sum(int(r.state.skipped) for r in runs if r.candidate.growth is None)
        return runs

    def score(self, candidate: Candidate, step: int, weights: optax.Params) -> Checkpoint:
        """The model with its estimated clean risk."""
        terms = self._terms(self.estimator, weights)
        # Losses have no declared lower bound, but most are never negative.
        impossible = Risk.of(terms).value < 0 <= self._terms(None, weights).min()
        return Checkpoint(candidate, step, weights, terms, impossible)

    def _terms(self, estimator: RiskEstimator | None, weights: optax.Params) -> np.ndarray:
        if self._scorer is None:
            # Trained weights show an interaction of rows that initial zeros could hide.
            data = self.feed.batch, self.constants, self.feed.held_out
            self._scorer = Scorer(self.loss, weights, *data, self._new_key())
        return self._scorer.terms(estimator if self.kind is not None else None, weights)

    def _own_score(self, clean: Checkpoint) -> Checkpoint:
        """What a run is stopped by. The naive one keeps to its own loss, which varies less."""
        if clean.candidate != NAIVE or self.kind is None:
            return clean
        return Checkpoint(NAIVE, clean.step, clean.weights, self._terms(None, clean.weights))

    def _check(self, run: Run, step: int) -> Checkpoint:
        checkpoint = self.score(run.candidate, step, run.state.average.average.value)
        self.history.append(Record(run.candidate.name, step, *checkpoint.risk[:2]))
        if run.candidate == EXACT and self.too_fast(checkpoint.weights):
            run.setbacks = _PATIENCE
        else:
            run.consider(self._own_score(checkpoint), self.margin)
        return checkpoint

    def _finish(self, run: Run, step: int, checked: bool) -> None:
        if not checked:
            self._check(run, step)
        # The average lags behind a run that is still descending.
        clean = self.score(run.candidate, step, run.state.weights)
        last = self._own_score(clean)
        if run.best and not run.setbacks and not run.best.beats(last, 2):
            run.best = run.pick = last
            self.history.append(Record(run.candidate.name, step, *clean.risk[:2]))

    def _new_key(self) -> jax.Array:
        """Key data, which unlike a key can be put on the devices of several processes."""
        return place(self.random.integers(2**32, size=2, dtype=np.uint32), self.loss.mesh)
