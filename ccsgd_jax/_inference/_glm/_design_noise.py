"""The error on a design that is affine in the noisy columns."""

from typing import NamedTuple

import numpy as np

from ccsgd_jax._inference._glm._blocks import Block
from ccsgd_jax._inference._glm._exponents import Covariances, Sources
from ccsgd_jax._inference._glm._terms import Terms
from ccsgd_jax.noise import sources


class Slope(NamedTuple):
    """How much a column of the design moves with a noisy column: one number, or one by row."""

    column: int
    value: np.ndarray


def find_slopes(terms: Terms) -> dict[str, list[Slope]]:
    design, source = terms.design, terms.design.source
    slopes: dict[str, list[Slope]] = {}
    for name in terms.noisy:
        factors = {key: factor for key, factor in terms.factors.items() if name in factor.values}
        moved = [j for j, parts in enumerate(design.parts) if factors.keys() & parts]
        holding = [term for term in source.formula.terms if factors.keys() & term]
        if all(len(term) == 1 for term in holding) and not any(f.code for f in factors.values()):
            slopes[name] = [Slope(j, np.ones(1)) for j in moved]
            continue
        step = source.columns[name][source.keep].abs().max() or 1.0
        changed = {}
        for key, factor in factors.items():
            columns = source.kept(factor)
            changed[key] = source.evaluate(factor, columns | {name: columns[name] + step})[0]
        shifted = design.with_values(changed)
        changes = [(shifted[:, k] - design.sample.design[:, j]) / step for k, j in enumerate(moved)]
        slopes[name] = [
            Slope(j, change[:1] if np.ptp(change) <= 1e-12 * abs(change[0]) else change)
            for j, change in zip(moved, changes, strict=True)
        ]
    return slopes


def covariances(slopes: dict[str, list[Slope]], blocks: list[Block], width: int) -> Covariances:
    half, entries, factors = np.zeros((width, width)), [], [np.ones(1)]
    for block in blocks:
        matrices = block.covariances()
        moved = [(k, slope) for k, name in enumerate(block.columns) for slope in slopes[name]]
        # The columns of different levels of a category never meet in one row.
        active = np.array(np.broadcast_arrays(*(s.value != 0 for _, s in moved)), np.float32)
        for a, b in np.argwhere(np.triu(active @ active.T)):
            (k, first), (m, second) = moved[a], moved[b]
            factor = first.value * second.value * matrices[:, k, m] / (2 if a == b else 1)
            if (factor == factor[0]).all():
                half[first.column, second.column] += factor[0]
            else:
                entries.append((first.column, second.column))
                factors.append(factor)
    pairs = np.array(entries, int).reshape(-1, 2)
    return Covariances(half + half.T, pairs, np.array(np.broadcast_arrays(*factors)))


def shared_sources(
    slopes: dict[str, list[Slope]], blocks: list[Block], width: int, rate: float
) -> Sources | None:
    """None unless all rows have the same law, and it has a partner."""
    found = []
    for block in blocks:
        assert block.law is not None
        mixing = np.zeros((width, len(block.columns)))
        for k, name in enumerate(block.columns):
            for column, value in slopes[name]:
                if len(value) > 1:
                    return None
                mixing[column, k] = value[0]
        for standard, loadings in sources(block.law, block.values.shape):
            if len(loadings) > 1 or standard.why_no_partner:
                return None
            found.append((standard, mixing @ loadings[0]))
    return Sources(found, rate)
