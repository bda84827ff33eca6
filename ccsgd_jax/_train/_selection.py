"""Compares models by their estimated clean risks on the same held-out rows."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
import optax

from ccsgd_jax._continuation import GrowthControl
from ccsgd_jax._evaluation import Risk

# Fewer independent terms than this are too skewed for their standard error to be trusted.
ENOUGH_TERMS = 30
# Among so few, a model has run away if its standard error is this many times a typical term.
_RUNAWAY = 4


class Candidate(NamedTuple):
    """One way to train.

    Attributes:
        growth: None for plain gradients, and `GrowthControl.open()` for the exact correction.
        share: the share of the error's variance that is corrected.
    """

    growth: GrowthControl | None = None
    share: float = 1.0

    @property
    def name(self) -> str:
        if self.growth is None:
            return "naive"
        if self.growth.is_open:
            return "exact"
        name = f"cap {self.growth.cap:.2g}, strength {self.growth.strength:.2g}"
        return name if self.share == 1 else f"{name}, share {self.share:.2f}"


NAIVE, EXACT, DEFAULT = Candidate(), Candidate(GrowthControl.open()), Candidate(GrowthControl())


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model and its score.

    Attributes:
        terms: an independent estimate of its risk from each group of held-out rows.
        impossible: whether the estimate is negative, though the loss never is.
    """

    candidate: Candidate
    step: int
    weights: optax.Params
    terms: np.ndarray
    impossible: bool = False

    @functools.cached_property
    def risk(self) -> Risk:
        return Risk.of(self.terms)

    def keeps_up(self, other: "Checkpoint", margin: float | None) -> bool:
        """Whether it is not clearly worse. For few terms, `margin` is the quantile of a t-test.

        The standard error of a few terms is often tiny by chance, so it is no measure of the usual.
        """
        if self.beats(other, 1):
            return True
        if margin is None or math.isnan(self.risk.value) or len(self.terms) < 2:
            return False
        gap, error, _ = Risk.of(self.terms - other.terms)
        return bool(gap <= margin * error and error <= _RUNAWAY * np.abs(other.terms).mean())

    def beats(self, other: "Checkpoint", allowance: float) -> bool:
        """Whether its risk is at most `allowance` standard errors above the other's.

        A model that is running away has a huge standard error, and often a very low estimate. So
        whatever the difference's error has beyond the other model's own counts against it.
        """
        if math.isnan(self.risk.value) or math.isnan(other.risk.value):
            return not math.isnan(self.risk.value)
        usual = other.risk.standard_error
        # An estimate earns nothing for being further below zero than chance explains.
        floor = -3 * min(self.risk.standard_error, usual)
        mine, theirs = (
            max(c.risk.value, floor) if c.impossible else c.risk.value for c in (self, other)
        )
        if math.isinf(usual):
            return mine <= theirs
        error = Risk.of(self.terms - other.terms).standard_error
        # Nearly equal models differ by nearly nothing, however significantly.
        error_unit = min(max(error, usual / 4), usual) if allowance > 0 else error
        return mine - theirs + 2 * max(error - usual, 0) <= allowance * error_unit
