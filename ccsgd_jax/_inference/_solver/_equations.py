"""What the solver needs to know about an estimator, and how it reports failure."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np


class Evaluation(NamedTuple):
    """Means over rows at one point. Derivatives are with respect to φ in θ + basis·φ.

    Attributes:
        loss: the loss, which is read only for the naive fit; None if the scores have none.
        score: the mean of the rows' scores ψ.
        jacobian: its derivative, which need not be symmetric.
        meat: the mean of ψψᵀ.
    """

    loss: float | None
    score: np.ndarray
    jacobian: np.ndarray
    meat: np.ndarray

    @property
    def finite(self) -> bool:
        return all(np.isfinite(part).all() for part in self if part is not None)


class Equations(Protocol):
    """Estimating equations that correct a `share` of the noise's variance, from 0 to 1.

    The solver supplies a basis in which the naive Hessian is the identity. That makes it blind to
    units, and differentiating along the basis loses half as many digits to an offset as
    transforming a Hessian would.
    """

    @property
    def rows(self) -> int: ...

    def evaluate(self, theta: np.ndarray, share: float, basis: np.ndarray) -> Evaluation: ...

    def scores(self, theta: np.ndarray, basis: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """The fully corrected scores, in chunks of (row numbers, one score for each row)."""


class Path(NamedTuple):
    """Estimates as more and more of the noise is corrected.

    Attributes:
        shares: the share of the error variance corrected, from 0 for the naive fit up to 1.
        estimates: one row of flattened parameters for each share.
    """

    shares: np.ndarray
    estimates: np.ndarray


class FitError(ValueError):
    """No estimate can be trusted. The message gives the cause and the remedy.

    Attributes:
        path: the estimates reached before the failure, as `.shares` of the error variance and one
            row of flattened `.estimates` for each. None if even the naive fit failed.
    """

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path

    @property
    def share(self) -> float:
        """The share of the error variance that could be corrected."""
        return 0.0 if self.path is None else float(self.path.shares[-1])


class NoMinimum(FitError):
    """The uncorrected loss is flat, or falls for ever, along `direction`."""

    def __init__(self, message: str, direction: np.ndarray | None = None) -> None:
        super().__init__(message)
        self.direction = direction
