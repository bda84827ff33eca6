"""Arithmetic on sequences of moments, in whatever number type they come."""

import decimal
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np


def to_cumulants(moments: Iterable[Any]) -> list[Any]:
    """The cumulants of orders 0, 1, ... of a law with these moments."""
    known = list(moments)
    cumulants = [0 * known[0]]
    for n in range(1, len(known)):
        cumulants.append(known[n] - _lower_terms(n, cumulants, known))
    return cumulants


def from_cumulants(cumulants: Sequence[Any]) -> list[Any]:
    """The inverse of `to_cumulants`."""
    moments = [1 + cumulants[0]]
    for n in range(1, len(cumulants)):
        moments.append(cumulants[n] + _lower_terms(n, cumulants, moments))
    return moments


def _lower_terms(n: int, cumulants: Sequence[Any], moments: Sequence[Any]) -> Any:
    return sum(math.comb(n - 1, k - 1) * cumulants[k] * moments[n - k] for k in range(1, n))


def partner_recurrence(moments: Sequence[Fraction], of_partner: bool = False) -> np.ndarray:
    """β₁, β₂, ... in pₖ₊₁ = v·pₖ − βₖ·pₖ₋₁, for the orthogonal polynomials of a symmetric V.

    βₖ is a ratio of the Hankel determinants of V's moments, so the Hankel matrix of size k + 1 is
    positive definite when β₁, ..., βₖ are positive. The sequence ends at the first that is not.

    `moments` are those of U or, if `of_partner`, of V itself.
    """
    # Chebyshev's algorithm loses under a digit for each moment.
    with decimal.localcontext(decimal.Context(prec=40 + 2 * len(moments))):
        row = [decimal.Decimal(m.numerator) / m.denominator for m in moments]
        if not of_partner:
            cumulants = to_cumulants(row)
            row = from_cumulants([c if n % 4 else -c for n, c in enumerate(cumulants)])
        previous, beta, betas = [0 * m for m in row], row[0], []
        while len(row) > 2 and beta > 0:
            row, previous = [m - beta * p for m, p in zip(row[2:], previous[2:], strict=False)], row
            beta = row[0] / previous[0]
            betas.append(float(beta))
    return np.array(betas)


def gauss_rule(betas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Gauss rule with one node more than `betas` has entries."""
    links = np.sqrt(betas)
    nodes = np.linalg.eigvalsh(np.diag(links, -1))
    nodes = (nodes - nodes[::-1]) / 2
    # Christoffel's sum keeps the tiny outer weights accurate, which eigenvectors do not.
    previous, current, total = np.zeros_like(nodes), np.ones_like(nodes), np.ones_like(nodes)
    with np.errstate(over="ignore", invalid="ignore"):
        for back, link in zip([0, *links], links, strict=False):
            previous, current = current, (nodes * current - back * previous) / link
            total += current**2
    return nodes, np.nan_to_num(1 / total)
