"""Deciding whether 1 / M_U is a characteristic function."""

import dataclasses
import functools

import numpy as np

from ccsgd_jax.noise._entire import EntireLaw
from ccsgd_jax.noise._fourier import invert
from ccsgd_jax.noise._gaussian import NORMAL
from ccsgd_jax.noise._law import Law, check_law
from ccsgd_jax.noise._standard import StandardLaw

# Negative values smaller than this, relative to the peak, are taken for rounding error.
_TOLERANCE = 1e-10
_EXACT_HANKEL_SIZE, _ROUNDED_HANKEL_SIZE = 24, 12


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Whether a law has a partner, and the evidence. It is true if the law has one.

    The evidence is None for a law that is asymmetric or has no finite MGF.

    Attributes:
        admissible: whether V exists.
        reason: the grounds, in words.
        numerical: whether the verdict rests on finitely many floating-point checks, not a proof.
        kurtosis: E U⁴ / (E U²)². V's is 6 minus this, so it cannot exceed 5.
        min_density: the least value of the inverse Fourier transform of 1 / M_U, over its peak.
        hankel_size: the size of the largest Hankel matrix of V's implied moments that was tested.
        hankel_positive: whether that matrix is positive definite. All smaller ones are.
    """

    admissible: bool
    reason: str
    numerical: bool
    kurtosis: float | None = None
    min_density: float | None = None
    hankel_size: int | None = None
    hankel_positive: bool | None = None

    def __bool__(self) -> bool:
        return self.admissible


def admissibility(law: Law) -> Verdict:
    """Tests whether some V has the characteristic function 1 / M_U.

    The Fourier criterion asks that the inverse transform of 1 / M_U be non-negative. The moment
    criterion asks that the Hankel matrices of the moments implied for V be positive.

    Args:
        law: any law with concrete scales. One built from several gets its weakest part's verdict.

    Examples:
        >>> from ccsgd_jax import noise
        >>> bool(noise.admissibility(noise.Uniform(0.5)))
        True
        >>> noise.admissibility(noise.Table([-1, 0, 1], [0.05, 0.9, 0.05])).reason
        'its kurtosis is 10, and that of a law with a partner is at most 5'
    """
    standards = [standard for standard, _ in check_law(law)._terms(None)] or [NORMAL]
    return min(map(_verdict, standards), key=lambda found: (found.admissible, not found.numerical))


def _verdict(standard: StandardLaw) -> Verdict:
    reason = standard.why_no_partner
    if not isinstance(standard, EntireLaw) or standard.obstacle:
        return Verdict(False, str(reason), isinstance(standard, EntireLaw) and not standard.exact)
    if isinstance(standard, CustomLaw):
        return standard.verdict
    found = apply_criteria(standard)
    proof = "φ_U has no zeros off the real line, so V is a sum of normal and Laplace variables"
    return dataclasses.replace(
        found, admissible=reason is None, reason=reason or proof, numerical=False
    )


def apply_criteria(standard: EntireLaw) -> Verdict:
    """The verdict of the two criteria alone, on a symmetric law with a finite MGF."""
    kurtosis = float(standard.moments(4)[4] / standard.std**4)
    betas = standard.recurrence(_EXACT_HANKEL_SIZE if standard.exact else _ROUNDED_HANKEL_SIZE)
    size, positive = len(betas) + 1, bool(betas[-1] > 0)
    grid, density, _ = invert(standard.mgf, standard.std)
    lowest = float(density.min() / density.max())
    reason = None
    if kurtosis > 5:
        reason = f"its kurtosis is {kurtosis:.4g}, and that of a law with a partner is at most 5"
    elif not positive:
        reason = f"the {size} × {size} Hankel matrix of the moments implied for V is not positive"
    elif lowest < -_TOLERANCE:
        where = grid[np.argmin(density)] / standard.std
        reason = (
            f"the inverse Fourier transform of 1 / M_U is negative, {where:.3g} standard "
            "deviations from zero"
        )
    elif standard.trough[1] > _TOLERANCE:
        # This finds negative values too far out in the tails for the transform to resolve.
        reason = (
            "φ_U turns upward before it reaches zero, so E exp(tV) = 1 / φ_U(t) would fall as t "
            "grows: the inverse Fourier transform of 1 / M_U is negative in its tails"
        )
    return Verdict(
        admissible=reason is None,
        reason=reason or "it passes the Fourier and moment criteria, which were tested numerically",
        numerical=positive or not standard.exact,
        kurtosis=kurtosis,
        min_density=lowest,
        hankel_size=size,
        hankel_positive=positive,
    )


class CustomLaw(EntireLaw):
    """A user's law, which has a partner if it passes the criteria."""

    @functools.cached_property
    def verdict(self) -> Verdict:
        return apply_criteria(self)

    @property
    def why_no_partner(self) -> str | None:
        return self.obstacle or (None if self.verdict else self.verdict.reason)
