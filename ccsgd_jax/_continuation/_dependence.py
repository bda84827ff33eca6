"""What is known, before any number is computed, about how a value depends on the noise."""

import dataclasses
import enum
from collections.abc import Sequence

from ccsgd_jax._continuation._origin import Origin


class Kind(enum.IntEnum):
    """How a function of the inputs behaves off the real line, from best to worst."""

    POLYNOMIAL = 0
    EXPONENTIAL = 1
    FAST_GROWTH = 2
    SINGULAR = 3
    NOT_ANALYTIC = 4


class RowMixing(enum.IntEnum):
    """How a value without a row axis depends on the rows. Negative, to stand beside axes."""

    SUMMED = -1  # a sum of terms that each see one row's noise
    MIXED = -2
    ACROSS_DEVICES = -3


@dataclasses.dataclass(frozen=True)
class Culprit:
    """The operation that gave a value its kind."""

    operation: str
    origin: Origin


@dataclasses.dataclass(frozen=True)
class Dependence:
    """The abstract value of an array on the noisy path.

    Attributes:
        kind: its class.
        degree: a bound on its degree, for polynomials; infinite where a loop hides it.
        rows: the axis whose entry r sees row r's noise alone, or a member of `RowMixing`.
        oscillates: whether it holds a sine or cosine, which grows along the imaginary axis.
        true_gradient: whether it is free of `stop_gradient` and of the user's derivative rules.
        culprit: the first operation of its kind.
    """

    kind: Kind = Kind.POLYNOMIAL
    degree: float = 1
    rows: int = 0
    oscillates: bool = False
    true_gradient: bool = True
    culprit: Culprit | None = dataclasses.field(default=None, compare=False)

    @property
    def affine(self) -> bool:
        return self.kind == Kind.POLYNOMIAL and self.degree <= 1

    def at_least(self, kind: Kind, culprit: Culprit) -> "Dependence":
        if kind <= self.kind:
            return self
        return dataclasses.replace(self, kind=kind, culprit=culprit)

    def with_rows(self, rows: int) -> "Dependence":
        return dataclasses.replace(self, rows=rows)

    def nonlinear(self) -> "Dependence":
        """A nonlinear function of a sum over rows makes the rows interact."""
        return self.with_rows(RowMixing.MIXED) if self.rows == RowMixing.SUMMED else self


def join(dependences: Sequence[Dependence], disagreement: int = RowMixing.SUMMED) -> Dependence:
    """That of a sum. Its `rows` is `disagreement` or worse if the terms' rows differ."""
    worst = max(dependences, key=lambda dependence: (dependence.kind, dependence.oscillates))
    rows = {dependence.rows for dependence in dependences}
    return dataclasses.replace(
        worst,
        degree=max(dependence.degree for dependence in dependences),
        rows=rows.pop() if len(rows) == 1 else min(disagreement, *rows),
        true_gradient=all(dependence.true_gradient for dependence in dependences),
        oscillates=any(dependence.oscillates for dependence in dependences),
    )


def is_paired(dependence: Dependence | None) -> bool:
    """Whether a value with this dependence is evaluated as a pair."""
    return dependence is not None and dependence.kind != Kind.NOT_ANALYTIC
