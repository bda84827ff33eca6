"""Trains candidates, scores them as they go, and stops those that get worse."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from ccsgd_jax._data import Arrays, Compiled, place
from ccsgd_jax._evaluation import Chunk, Risk
from ccsgd_jax._numerics import generator
from ccsgd_jax._train._candidates import Candidate, Method
from ccsgd_jax._train._imputation import draw_by_likelihood, draw_by_mixture, draw_given_inputs
from ccsgd_jax._train._judge import Judge, key_words
from ccsgd_jax._train._quasi_likelihood import QUASI_DRAWS
from ccsgd_jax._train._selection import ENOUGH_ROWS, Choice, select
from ccsgd_jax._train._steps import Gradient, Iterate, Progress, Stepper
from ccsgd_jax._train._store import Store

# A run ends after so many checks in a row that are not picked.
_PATIENCE = 3


class Scored(NamedTuple):
    """A model at a step of its run, and the terms of its score."""

    step: int
    model: Iterate
    terms: np.ndarray


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Run:
    """One candidate's training.

    Attributes:
        progress: what its next step needs; None once it has ended.
        best: its model with the best score.
        pick: its latest model that is not clearly worse. Longer averages vary less, and held-out
            rows are too few to see that.
        step: the step of its latest check.
        setbacks: how many checks in a row were not picked.
        skipped: how many of its gradients were not finite.
    """

    progress: Progress | None
    best: Scored
    pick: Scored
    step: int = 0
    setbacks: int = 0
    skipped: int = 0


@dataclasses.dataclass
class Trainer:
    """Runs candidates on one data set.

    Attributes:
        report: called at each check with the candidate and its scored model.
        floor: the least score that is possible.
        steps: the steps in a whole run; for a stream, in the longest so far.
    """

    stepper: Stepper
    judge: Judge
    store: Store
    report: Callable[[Candidate, Scored], None]
    epochs: int
    show_progress: bool
    floor: float = -math.inf
    steps: int = 0

    @property
    def rows(self) -> float:
        """How many rows there are to train on. A stream has at least those that were read ahead."""
        feed = self.judge.feed
        return max(len(feed.rows), 0 if feed.steps else self.steps * feed.batch_size / self.epochs)

    def run(self, candidates: Sequence[Candidate], start: Iterate) -> list[Run]:
        """Trains the candidates side by side, on the same batches."""
        feed, mesh = self.judge.feed, self.stepper.loss.mesh
        unscored = Scored(0, start, np.full(self.judge.scorer.kept.sum(), np.nan))
        fresh = Run(Compiled(Stepper.start, self.stepper)(start), unscored, unscored)
        runs = {c: self.store.restored(c.name, fresh, mesh) for c in candidates}
        if active := {c: run for c, run in runs.items() if run.progress}:
            name = candidates[0].name if len(runs) == 1 else f"{len(runs)} candidates"
            with tqdm(
                desc=name, total=feed.steps, unit="step", disable=not self.show_progress
            ) as bar:
                self._advance(active, generator(self.judge.key, 3, *name.encode()), bar)
        self.steps = max(self.steps, *(run.step for run in runs.values()))
        return list(runs.values())

    def _advance(self, active: dict[Candidate, Run], random: np.random.Generator, bar: Any) -> None:
        feed, loss, step = self.judge.feed, self.stepper.loss, 0
        # Inside a loop, XLA's CPU convolutions make a step over ten times slower.
        alone = loss.convolves and jax.default_backend() == "cpu"
        for block in feed.blocks(random, 1 if alone else feed.block_length):
            key, step = key_words(random, loss.mesh), step + block.steps
            bar.update(block.steps)
            # A resumed run is served its earlier batches too, which leaves `random` as it was.
            if not (due := {c: run for c, run in active.items() if run.step < step}):
                continue
            batches = place(block.batches, loss.mesh, 1)
            for candidate, run in due.items():
                run.progress = self._block(candidate, run.progress, batches, block.steps, key)
            if block.ends_with_check:
                for candidate, run in due.items():
                    bar.set_postfix_str(f"score {self._check(candidate, run, step)}", refresh=False)
                    if run.setbacks >= _PATIENCE:
                        self._end(candidate, active.pop(candidate))
                self.store.save({candidate.name: run for candidate, run in due.items()})
                if not active:
                    return
        for candidate, run in active.items():
            if run.step < step:
                self._check(candidate, run, step)
            self._weigh_latest(candidate, run)
            self._end(candidate, run)
        self.store.save({candidate.name: run for candidate, run in active.items()})

    def _block(
        self, candidate: Candidate, progress: Any, batches: Arrays, steps: int, key: Any
    ) -> Progress:
        # Waiting for the last block keeps blocks from piling up on the devices.
        weights, state = jax.block_until_ready(progress.latest)
        judge, shifts, method = self.judge, [], candidate.anchor or candidate.method
        if method in (Method.IMPUTATION, Method.LIKELIHOOD, Method.QUASI_LIKELIHOOD):
            draw = Compiled(draw_by_mixture, judge.loss)
            if method == Method.LIKELIHOOD:
                draw = Compiled(draw_by_likelihood, judge.loss, judge.likelihood)
            if method == Method.QUASI_LIKELIHOOD:
                draw = Compiled(draw_given_inputs, judge.loss, QUASI_DRAWS)
            constants = judge.constants.carrying(state=state, key=key)
            shifts = draw(Chunk(weights, batches, constants, judge.law, key))
        how = Gradient(
            candidate.growth,
            None if candidate.share == 1 else candidate.share,
            candidate.decay / self.rows or None,
            judge.response if method == Method.QUASI_LIKELIHOOD else None,
        )
        advance = Compiled(Stepper.advance, self.stepper)
        return advance(progress, how, (batches, shifts), steps, judge.constants, key)

    def _check(self, candidate: Candidate, run: Run, step: int) -> Risk:
        assert run.progress is not None
        model, run.step = run.progress.average.average.value, step
        scored = Scored(step, model, self.judge.terms(model))
        self.report(candidate, scored)
        if candidate.method == Method.EXACT and self.judge.too_fast(model):
            run.setbacks = _PATIENCE
            return Risk.of(scored.terms)
        contenders = [run.best, run.pick, self._for_stopping(candidate, scored)]
        run.best, run.pick = (contenders[i] for i in self._choose(candidate, contenders))
        run.setbacks = 0 if run.pick is contenders[-1] else run.setbacks + 1
        if not np.isfinite(scored.terms).all():
            run.setbacks = _PATIENCE
        return Risk.of(scored.terms)

    def _weigh_latest(self, candidate: Candidate, run: Run) -> None:
        """The average lags behind a run that is still descending."""
        assert run.progress is not None
        if run.setbacks or (
            candidate.method == Method.EXACT and self.judge.too_fast(run.progress.latest)
        ):
            return
        latest = Scored(run.step, run.progress.latest, self.judge.terms(run.progress.latest))
        contenders = [self._for_stopping(candidate, latest), run.pick]
        if self._choose(candidate, contenders).pick == 0:
            run.best = run.pick = contenders[0]
            self.report(candidate, latest)

    def _for_stopping(self, candidate: Candidate, scored: Scored) -> Scored:
        """The naive run keeps to its own loss, since it is also the model for noisy inputs."""
        is_own = candidate.method != Method.NAIVE or not self.judge.noisy
        return (
            scored if is_own else scored._replace(terms=self.judge.terms(scored.model, plain=True))
        )

    def _choose(self, candidate: Candidate, contenders: list[Scored]) -> Choice:
        terms = [contender.terms for contender in contenders]
        floor = -math.inf if candidate.method == Method.NAIVE else self.floor
        return select(terms, terms[0], floor, trusted=candidate.method == Method.EXACT)

    def _end(self, candidate: Candidate, run: Run) -> None:
        assert run.progress is not None
        is_held = candidate.decay or candidate.method == Method.EXACT
        # With nothing to hold it back, a later model is an overfitted one.
        overfits = not is_held and len(run.best.terms) >= ENOUGH_ROWS
        # A runaway starts in fine detail, which the mean prediction shows only some checks later.
        ran_away = candidate.anchor == Method.QUASI_LIKELIHOOD and run.setbacks
        if overfits or ran_away:
            run.pick = run.best
        run.skipped, run.progress, run.best = int(run.progress.skipped), None, run.pick
