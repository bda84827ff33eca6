"""Runs the candidates that apply, and chooses among their models.

Each starts from the model chosen so far. Plain gradients find the features with far less noise,
and a corrected loss, which may be unbounded below, has its useful minimum next to theirs.
"""

from typing import NamedTuple

import numpy as np
import optax

from ccsgd_jax._train._candidates import CANDIDATES, EXACT, NAIVE, Candidate, Method
from ccsgd_jax._train._runs import Scored, Trainer
from ccsgd_jax._train._selection import Choice, select

# With so many rows for each parameter, an exact fit has too little variance to be worth replacing.
_AMPLE = 100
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
        return judge.exact and rows >= _AMPLE * size

    together = [NAIVE]
    if not feed.repeatable:  # The one pass must serve them all.
        together += [
            c for c in waiting[: 1 if settled(trainer.rows) else None] if judge.admits(c.method)
        ]
        waiting = []
    first, *others = trainer.run(together, judge.start)
    naive = Entry(NAIVE, first.pick._replace(terms=judge.terms(first.pick.model)))
    # Losses have no declared lower bound, but most are never negative. An approximate score may
    # overshoot that by as much as it corrects.
    if (plain := first.pick.terms).min() >= 0:
        trainer.floor = 0 if judge.exact else -plain.mean()
    entries = [Entry(NAIVE, Scored(0, judge.start, judge.terms(judge.start))), naive]
    entries += [Entry(c, run.pick) for c, run in zip(together[1:], others, strict=True)]
    chosen = _best(entries, naive.scored.terms, trainer.floor)
    for candidate in waiting:
        if judge.admits(candidate.method):
            (run,) = trainer.run([candidate], chosen.scored.model)
            entries.append(Entry(candidate, run.pick))
            chosen = _best(entries, naive.scored.terms, trainer.floor)
        if chosen.candidate.method == Method.EXACT and settled(trainer.rows):
            break
    return Outcome(chosen, naive, first.skipped)


def _best(entries: list[Entry], reference: np.ndarray, floor: float) -> Entry:
    """Where scores are alike, an exact fit goes before an approximate one, and that before none."""
    uncorrected, exact = (
        [e for e in entries if e.candidate.method == m] for m in (Method.NAIVE, Method.EXACT)
    )
    others = [e for e in entries if e.candidate.method not in (Method.NAIVE, Method.EXACT)]

    def among(entries: list[Entry]) -> Choice:
        terms = [entry.scored.terms for entry in entries]
        return select(terms, reference, floor, trusted=bool(exact))

    ranked = uncorrected + ([others[among(others).best]] if others else []) + exact
    return ranked[among(ranked).pick]
