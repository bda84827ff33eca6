"""Chooses between models by their scores on the same held-out rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, stdtrit

# Fewer held-out rows than this have too skewed a mean for its standard error to be trusted.
ENOUGH_ROWS = 30


class Choice(NamedTuple):
    """Positions among the contenders: the one with the best score, and the one to take."""

    best: int
    pick: int


@np.errstate(all="ignore")
def select(
    contenders: Sequence[np.ndarray],
    reference: np.ndarray,
    floor: float = -math.inf,
    trusted: bool = False,
) -> Choice:
    """Picks the last contender that is within one standard error of the best.

    A model that is running away has a low score with a huge error. So a score loses twice whatever
    error it has beyond the reference's own, and whatever it lies below the floor beyond chance.

    Args:
        contenders: each model's terms, one for each held-out row, from the least to the most
            preferred. Lower is better. A model with a term that is not finite is never picked,
            unless all have one; then the first is.
        reference: the terms of a sound model.
        floor: the least score that is possible.
        trusted: whether later contenders are known to be better in the long run. A difference of
            a quarter of the reference's error then never counts, however significant it is.
    """
    usual = _error(reference)

    def score(terms: np.ndarray) -> float:
        if not np.isfinite(terms).all():
            return math.inf
        impossible = _beyond(floor - terms.mean(), 2 * usual if usual < math.inf else 0)
        return max(terms.mean(), floor) + impossible + 2 * _beyond(_error(terms - reference), usual)

    scores = np.array([score(terms) for terms in contenders])
    best = int(scores.argmin())
    # Student's t widens the margin where the terms are few.
    margin = stdtrit(max(len(reference) - 1, 1), ndtr(1))
    for position in reversed(range(best + 1, len(contenders))):
        error = np.clip(
            _error(contenders[position] - contenders[best]), usual / 4 if trusted else 0, usual
        )
        if scores[position] < np.inf and scores[position] - scores[best] <= margin * np.nan_to_num(
            error, posinf=0
        ):
            return Choice(best, position)
    return Choice(best, best)


def _error(terms: np.ndarray) -> float:
    """The standard error of the mean; infinite if it is unknown."""
    known = len(terms) > 1 and np.isfinite(terms).all()
    return float(terms.std(ddof=1) / math.sqrt(len(terms))) if known else math.inf


def _beyond(error: float, usual: float) -> float:
    return error - usual if error > usual else 0.0
