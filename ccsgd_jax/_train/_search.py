"""Runs the candidates that apply, and chooses among their models.

Each starts from the model chosen so far. Plain gradients find the features with far less noise,
and a corrected loss, which may be unbounded below, has its useful minimum next to theirs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import optax

from ccsgd_jax._continuation import GrowthControl
from ccsgd_jax._train._candidates import CANDIDATES, EXACT, NAIVE, STRONG, Candidate, Method
from ccsgd_jax._train._judge import AMPLE, Judge
from ccsgd_jax._train._runs import Scored, Trainer
from ccsgd_jax._train._selection import Choice, select

# Where all the rows are trained on, the exact correction takes rows / (rows + this × parameters)
# of the error's variance. As in Fuller's estimator, that gives up less bias than it saves variance.
_RESTRAINT = 5


class Entry(NamedTuple):
    """A candidate's model. At step 0 it is the untrained one."""

    candidate: Candidate
    scored: Scored


class Outcome(NamedTuple):
    """The chosen model, the naive one, and how many of the naive run's steps were skipped."""

    chosen: Entry
    naive: Entry
    skipped: int


def search(trainer: Trainer) -> Outcome:
    judge, feed = trainer.judge, trainer.judge.feed
    size, waiting = optax.tree.size(judge.start.weights), list(CANDIDATES[1:])
    if judge.exact and feed.held_out is feed.sample:
        waiting = [EXACT._replace(share=feed.sample.size / (feed.sample.size + _RESTRAINT * size))]

    def settled(rows: float) -> bool:
        return judge.exact and rows >= AMPLE * size

    def admitted(candidates: list[Candidate]) -> Iterator[Candidate]:
        for candidate in candidates:
            is_idle = candidate.decay == STRONG and trainer.rows >= AMPLE * size
            if not is_idle and judge.admits(candidate.method):
                yield _anchored(candidate, judge)

    together = [NAIVE]
    if not feed.repeatable:  # The one pass must serve them all.
        together += admitted(waiting[: 1 if settled(trainer.rows) else None])
        waiting = []
    first, *others = trainer.run(together, judge.start)
    naive = Entry(NAIVE, first.pick._replace(terms=judge.terms(first.pick.model)))
    # Losses have no declared lower bound, but most are never negative. An approximate score may
    # overshoot that by as much as it corrects.
    if (plain := first.pick.terms).min() >= 0:
        trainer.floor = 0 if judge.exact else -plain.mean()
    entries = [Entry(NAIVE, Scored(0, judge.start, judge.terms(judge.start))), naive]
    entries += [Entry(c, run.pick) for c, run in zip(together[1:], others, strict=True)]
    chosen = _best(entries, naive.scored.terms, trainer)
    for candidate in admitted(waiting):
        (run,) = trainer.run([candidate], chosen.scored.model)
        entries.append(Entry(candidate, run.pick))
        chosen = _best(entries, naive.scored.terms, trainer)
        if chosen.candidate.method == Method.EXACT and settled(trainer.rows):
            break
    return Outcome(chosen, naive, first.skipped)


def _anchored(candidate: Candidate, judge: Judge) -> Candidate:
    """Where no deconvolution can steady a controlled correction, it gives way instead."""
    if candidate.method != Method.CONTROLLED:
        return candidate
    for anchor in filter(judge.admits, (Method.QUASI_LIKELIHOOD, Method.IMPUTATION)):
        return candidate._replace(anchor=anchor)
    return candidate._replace(growth=GrowthControl())


def _best(entries: list[Entry], reference: np.ndarray, trainer: Trainer) -> Entry:
    """Where scores are alike, an exact fit goes before an approximate one, and that before none."""
    uncorrected = [e for e in entries if e.candidate.method == Method.NAIVE]
    exact = [e for e in entries if e.candidate.method == Method.EXACT]
    others = [e for e in entries[len(uncorrected) :] if e.candidate.method != Method.EXACT]

    def among(entries: list[Entry]) -> Choice:
        terms = [entry.scored.terms for entry in entries]
        return select(terms, reference, trainer.floor, trusted=bool(exact))

    ranked = uncorrected + ([others[among(others).pick]] if others else []) + exact
    return ranked[among(ranked).pick]
