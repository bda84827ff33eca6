"""Which candidates are tried, and in what order.

Each starts from the model chosen so far. Plain gradients find the features with far less noise,
and the corrected loss, which may be unbounded below, has its useful minimum next to theirs.
"""

import math

import jax
import optax

from ccsgd_jax._continuation import GrowthControl, Kind
from ccsgd_jax._train._runs import Run, Trainer
from ccsgd_jax._train._selection import DEFAULT, EXACT, NAIVE, Candidate

# With most units over them, these caps act as a group lasso on each unit's sensitivity.
_TIGHT = [Candidate(GrowthControl(cap=0.03, strength=strength)) for strength in (0.03, 0.1)]
# With at most this many rows for each parameter, the data are scarce.
_SCARCE = 25
# A model whose losses vary this many times as much as the naive fit's has run away.
_WILD = 100
_FAILED = 4


def _cautious(scarcity: float) -> Candidate:
    """From the default control to a lower, softer cap and a partial correction.

    The correction's variance falls faster than its bias grows when a share of it is given up.
    """
    growth = GrowthControl()
    cap, strength = growth.cap * 0.35**scarcity, growth.strength * 0.13**scarcity
    return Candidate(GrowthControl(cap=cap, strength=strength), 1 - 0.25 * scarcity)


class Search:
    """Runs the candidates. An `allowance` is in standard errors, as in `Checkpoint.beats`.

    Attributes:
        naive: the best model of plain gradients.
        baseline: that model, or the untrained one if its clean risk is lower.
        chosen: the best model of all.
    """

    def __init__(self, trainer: Trainer, start: optax.Params, epochs: int) -> None:
        self.trainer, kind = trainer, trainer.kind
        exact: list[Candidate] = [EXACT] if kind is not None and trainer.estimator.exact else []
        controllable = kind is not None and kind > Kind.POLYNOMIAL
        others = [] if trainer.feed.repeatable else exact + [DEFAULT, _cautious(1)] * controllable
        naive, *runs = trainer.run([NAIVE, *others], start)
        untrained = trainer.score(NAIVE, 0, start)
        stop = naive.pick if trainer.few_held_out else naive.best
        fit = trainer.score(NAIVE, stop.step, stop.weights) if stop else untrained
        self.naive = untrained if math.isnan(fit.risk.value) else fit
        worse = untrained.beats(fit, 0)
        if trainer.few_held_out:
            # A few rows often favour the start by chance. Only a failed run is several times worse.
            value, error, _ = untrained.risk
            worse &= not fit.risk.value <= value + _FAILED * max(abs(value), error)
        self.chosen = self.baseline = untrained if worse else fit
        rows = trainer.steps * trainer.feed.batch_size / epochs
        size = sum(leaf.size for leaf in jax.tree.leaves(start))
        self.scarcity = min(1, math.sqrt(_SCARCE * size / rows))
        for run in runs:
            self._weigh(run, 1 if self.chosen is self.baseline else -1)
        if not trainer.feed.repeatable:
            return
        converged = bool(exact) and not self._try(EXACT, 1).setbacks
        settled = converged and self.chosen is not self.baseline
        if controllable and (self.scarcity == 1 or not settled):
            self._try_controls(-1 if settled else 1)

    def _try_controls(self, allowance: float) -> None:
        run = self._try(_cautious(self.scarcity), allowance)
        overfits = run.setbacks > 0 or self.chosen is not run.pick
        if self.scarcity < 1 and not overfits:
            self._try(DEFAULT, 1 - self.scarcity)
            return
        for candidate in _TIGHT:
            if self._try(candidate, -1).pick is not self.chosen and not overfits:
                break

    def _try(self, candidate: Candidate, allowance: float) -> Run:
        (run,) = self.trainer.run([candidate], self.chosen.weights)
        self._weigh(run, allowance)
        return run

    def _weigh(self, run: Run, allowance: float) -> None:
        converged = run.candidate is EXACT and not run.setbacks
        if run.pick is None:
            return
        if converged and self.trainer.few_held_out and self.chosen is self.baseline:
            if run.pick.keeps_up(self.chosen, self.trainer.margin):
                self.chosen = run.pick
            return
        if not run.pick.beats(self.chosen, allowance):
            return
        # An exact fit that converged is favoured. On scarce data, others must prove better.
        baseline_allowance = 1 if converged else 1 - 2 * self.scarcity
        wild = run.pick.risk.standard_error > _WILD * self.baseline.risk.standard_error > 0
        if run.pick.beats(self.baseline, baseline_allowance) and not wild:
            self.chosen = run.pick
