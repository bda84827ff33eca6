"""The covariance of the error on a design that is affine in the noisy columns."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from ccsgd_jax._inference._glm._blocks import Block
from ccsgd_jax._inference._glm._formula import is_offset, reads
from ccsgd_jax._inference._glm._linear import DesignNoise
from ccsgd_jax._inference._glm._terms import Terms


class Slope(NamedTuple):
    """How much a column of the design moves with a noisy column: one number, or one by row."""

    column: int
    value: np.ndarray


def find_slopes(terms: Terms) -> dict[str, list[Slope]]:
    model, frame, design = terms.design.model, terms.design.frame, terms.design.sample.design
    slopes: dict[str, list[Slope]] = {}
    for name in terms.noisy:
        moved = [
            j
            for j, column in enumerate(model.names)
            if any(name in reads(factor).values for factor in terms.factors[column])
        ]
        if all(model.names[j] == name for j in moved):
            slopes[name] = [Slope(j, np.ones(1)) for j in moved]
            continue
        step = frame[name].abs().max() or 1.0
        shifted: Any = model.formula.matrix(model.spec, frame.assign(**{name: frame[name] + step}))
        positions = [j for j, column in enumerate(model.spec.column_names) if not is_offset(column)]
        changes = [(np.asarray(shifted)[:, positions[j]] - design[:, j]) / step for j in moved]
        slopes[name] = [
            Slope(j, change[:1] if np.ptp(change) <= 1e-12 * abs(change[0]) else change)
            for j, change in zip(moved, changes, strict=True)
        ]
    return slopes


def design_noise(slopes: dict[str, list[Slope]], blocks: list[Block], width: int) -> DesignNoise:
    """Entries that all rows share go into the first pattern. Each other gets its own."""
    patterns, factors = [np.zeros((width, width))], [np.ones(1)]
    for block in blocks:
        covariances = block.covariances()
        entries = [(k, slope) for k, name in enumerate(block.columns) for slope in slopes[name]]
        for (k, first), (m, second) in itertools.combinations_with_replacement(entries, 2):
            factor = first.value * second.value * covariances[:, k, m]
            if not factor.any():
                continue
            pattern = np.zeros((width, width))
            pattern[first.column, second.column] = 1.0
            pattern = pattern if first is second else pattern + pattern.T
            if (factor == factor[0]).all():
                patterns[0] += factor[0] * pattern
            else:
                patterns.append(pattern)
                factors.append(factor)
    return DesignNoise(np.array(patterns), np.array(np.broadcast_arrays(*factors)))
