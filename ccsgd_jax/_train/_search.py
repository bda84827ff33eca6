"""Which candidates are tried, and in what order.

Each starts from the model chosen so far. Plain gradients find the features with far less noise,
and the corrected loss, which may be unbounded below, has its useful minimum next to theirs.
"""

import math
from typing import Any

import jax

from ccsgd_jax._continuation import GrowthControl, Kind
from ccsgd_jax._train._runs import Run, Trainer
from ccsgd_jax._train._selection import Candidate, Checkpoint

NAIVE, EXACT, DEFAULT = Candidate(), Candidate(GrowthControl.open()), Candidate(GrowthControl())
# With most units over them, these caps act as a group lasso on each unit's sensitivity.
_TIGHT = [Candidate(GrowthControl(cap=0.03, strength=strength)) for strength in (0.03, 0.1)]
# With at most this many rows for each parameter, the data are scarce.
_SCARCE = 25


def _cautious(scarcity: float) -> Candidate:
    """From the default control to a lower, softer cap and a partial correction.

    The correction's variance falls faster than its bias grows when a share of it is given up.
    """
    growth = GrowthControl()
    cap, strength = growth.cap * 0.35**scarcity, growth.strength * 0.13**scarcity
    return Candidate(GrowthControl(cap=cap, strength=strength), 1 - 0.25 * scarcity)


class Search:
    """Runs the candidates.

    Attributes:
        naive: the best model of plain gradients.
        chosen: the best model of all.
    """

    def __init__(self, trainer: Trainer, start: Any, rows_per_step: float) -> None:
        self.trainer, kind = trainer, trainer.kind
        controllable = kind is not None and kind > Kind.POLYNOMIAL
        exact = kind is not None and trainer.yardstick.exact
        together = [NAIVE]
        if not trainer.feed.repeatable:
            together += [EXACT] * exact + [DEFAULT, _cautious(1)] * controllable
        naive, *others = trainer.run(together, start)
        self.chosen = trainer.score(NAIVE, 0, start)
        if (found := naive.best if kind is None else naive.pick) and found.beats(self.chosen, 1):
            self.chosen = found
        self.naive = self.chosen
        if others:
            for run in others:
                doubt = self.chosen is self.naive
                self._weigh(run, 1 if doubt else -1)
            return
        went_astray = True
        if exact:
            went_astray = self._try(EXACT, 1).setbacks > 0 or self.chosen is self.naive
        size = sum(leaf.size for leaf in jax.tree.leaves(start))
        scarcity = min(1, math.sqrt(_SCARCE * size / (trainer.steps * rows_per_step)))
        if controllable and (went_astray or scarcity == 1):
            self._try_controls(scarcity, 1 if went_astray else -1)

    def _try_controls(self, scarcity: float, benefit: float) -> None:
        run = self._try(_cautious(scarcity), benefit)
        if scarcity < 1 and self.chosen is run.pick and not run.setbacks:
            self._try(DEFAULT, 1 if scarcity < 0.6 else 0)
            return
        for candidate in _TIGHT:
            run = self._try(candidate, min(benefit, 1 if run.setbacks else 0))
            if self.chosen is not run.pick:
                break

    def _try(self, candidate: Candidate, benefit: float) -> Run:
        (run,) = self.trainer.run([candidate], self.chosen.weights)
        self._weigh(run, benefit)
        return run

    def _weigh(self, run: Run, benefit: float) -> None:
        pick: Checkpoint | None = run.pick
        if pick and pick.beats(self.chosen, benefit) and pick.beats(self.naive, 1):
            self.chosen = pick
