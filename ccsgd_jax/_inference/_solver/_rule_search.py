"""Solve a corrected loss with ever finer rules, until the next rule confirms the solution."""

import contextlib
import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._continuation import Kind
from ccsgd_jax._correction import rows_at_once
from ccsgd_jax._data import Additivity, Arrays, BoundLoss, Compiled, Dataset, chunk_size
from ccsgd_jax._inference._solver._equations import FitError
from ccsgd_jax._inference._solver._loss_equations import LossEquations, ScoreMixing, row_by_row
from ccsgd_jax._inference._solver._naive import Minimum
from ccsgd_jax._inference._solver._newton import Box, standard_error
from ccsgd_jax._inference._solver._replicates import with_known_covariance
from ccsgd_jax._inference._solver._root import Root, Unsound, follow
from ccsgd_jax.rules import Exact, Gauss, MonteCarlo, Rule, SphericalRadial

# Nodes in each direction of the Gauss rules, by the number of directions.
_NODES = {1: (8, 16, 32, 64), 2: (6, 10, 16, 32), 3: (4, 6, 10, 16), 4: (4, 6, 8), 5: (3, 4, 5)}
_LARGEST_EXACT = 5000
_PROBE_ROWS = 7


@dataclasses.dataclass(frozen=True)
class CheckedRule:
    """Equations, and others that must agree with them. An exact rule needs none.

    An `unbiased` rule is random, and its error is part of the sandwich. It only has to be small.
    If there are `witnesses`, one of them must hold as well. A `cautious` rule keeps its nodes
    short of a pole, and is checked by a coarser one.
    """

    equations: LossEquations
    check: LossEquations | None = None
    unbiased: bool = False
    witnesses: tuple["CheckedRule", ...] = ()
    cautious: bool = False

    @np.errstate(all="ignore")  # A rule that overflows does not hold.
    def holds(self, theta: np.ndarray, share: float, basis: np.ndarray) -> bool:
        """Whether both rules give the same scores, row by row.

        Near a pole, two rules can agree in the mean by chance, and both be biased. They do not
        agree on the rows that lie nearest to it.
        """
        if self.check is None:
            return True
        if self.witnesses and not any(
            candidate.holds(theta, share, basis) for candidate in self.witnesses
        ):
            return False
        rows, size, gap, shift = self.equations.rows, 0.0, 0.0, np.zeros(len(theta))
        ours = self.equations.scores(theta, basis, share)
        theirs = self.check.scores(theta, basis, share, alone=True)
        for (_, scores), (_, checks) in zip(ours, theirs, strict=True):
            size += np.vdot(scores, scores) / rows
            gap += np.vdot(checks - scores, checks - scores) / rows
            shift += (checks - scores).sum(axis=0) / rows
        error = standard_error(np.array([[size]]), rows, theta, basis)
        gap = math.sqrt(gap / len(theta) / rows) / error  # As a share of the scores' own spread.
        if self.unbiased:
            return gap <= 0.4  # Then the draws widen the intervals by at most 4%.
        if self.cautious:
            # The shift is the coarser rule's bias, which is five or more times this rule's.
            return gap <= 0.2 and math.hypot(*shift) <= 0.4 * error * math.sqrt(len(theta))
        return gap <= min(0.05, 0.5 / math.sqrt(rows)) and math.hypot(*shift) <= 0.05 * error


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LossProfile:
    """What decides the rules for a loss.

    `width` counts the intermediate numbers of one row at one node.
    """

    kind: Kind
    dimension: int
    exact_nodes: float
    gaussian: bool
    only_draws: bool
    width: float


def _classify(loss: BoundLoss, theta: jax.Array, chunk: Arrays, shared: Arrays) -> LossProfile:
    """Only ever traced, so that JAX caches the answer. A loss with a kink is refused here."""
    traced = row_by_row(loss, theta, chunk, shared, jnp.ones(_PROBE_ROWS), 1.0)
    program = traced.bottleneck.tail if traced.sources and traced.bottleneck else traced.program
    space, width = traced.space, max(program.footprint / _PROBE_ROWS, 1)
    nodes = Exact.evaluations(space) if traced.sources else 1
    only_draws = bool(space.why_only_draws or (traced.sources and space.interacting))
    return LossProfile(traced.kind, space.dimension, nodes, space.is_gaussian, only_draws, width)


def candidate_rules(
    loss: BoundLoss, data: Dataset, theta: np.ndarray, additivity: Additivity | None = None
) -> list[CheckedRule]:
    """The rules worth trying on a loss, cheapest first."""
    classify, mixing = Compiled(_classify, loss), ScoreMixing()
    profile = classify.trace(theta, data.blank(_PROBE_ROWS), data.shared).out_info

    def under(rule: Rule, nodes: float, seed: int = 0) -> LossEquations:
        size = chunk_size(len(theta) * (nodes * profile.width + len(theta) + data.width))
        # A chunk that fits the cache is not split into a loop over nodes, which is slower.
        size = rows_at_once(nodes * profile.width, size)
        return LossEquations(loss, data, additivity or Additivity(), rule, size, mixing, seed)

    d, candidates = profile.dimension, []
    if not profile.only_draws:
        if profile.exact_nodes <= _LARGEST_EXACT:
            return [CheckedRule(under(Exact(), profile.exact_nodes))]
        for pair in itertools.pairwise(_NODES.get(d, ())):
            # Both see the same chunks.
            coarse, fine = (under(Gauss(nodes), (pair[0] ** d + 1) // 2) for nodes in pair)
            candidates.append(CheckedRule(coarse, fine))
        if d == 1 and profile.gaussian and profile.kind == Kind.SINGULAR:
            # Eight nodes reach 4.1 SDs, and four only 2.3.
            candidates.insert(1, CheckedRule(under(Gauss(4), 2), under(Gauss(3), 2), cautious=True))
    unbiased, witnesses = profile.kind <= Kind.EXPONENTIAL, []
    if not unbiased and (known := with_known_covariance(data)):
        # Two readings have one contrast, so two sets of draws would agree even at a pole.
        twin = dataclasses.replace(loss, layout=known.layout)
        unbiased = True
        witnesses = [
            candidate
            for candidate in candidate_rules(twin, known, theta, additivity)
            if not candidate.cautious
        ]
    for repeats in () if candidates and not unbiased else (1, 8) if witnesses else (1, 8, 64):
        rule: Rule = MonteCarlo(8 * repeats)
        nodes = 8 * repeats
        if profile.gaussian and not profile.only_draws:
            rule, nodes = SphericalRadial(3, repeats), 1 + d * repeats
        candidates.append(
            CheckedRule(under(rule, nodes), under(rule, nodes, seed=1), unbiased, tuple(witnesses))
        )
    return candidates


def solve_checked(candidates: list[CheckedRule], naive: Minimum, box: Box) -> Root:
    """The root under the first rule that holds all along its path."""
    for candidate in candidates:
        with contextlib.suppress(Unsound):
            return follow(candidate.equations, naive, box, sound=candidate.holds)
    failures = []
    # Short strides find how much could be corrected. More draws would share the same witnesses.
    for candidate in candidates[: 1 if candidates[0].witnesses else 2]:
        try:
            return follow(candidate.equations, naive, box, 1 / 16, candidate.holds)
        except FitError as error:
            failures.append(error)
    furthest = max(failures, key=lambda error: error.share)
    raise FitError(str(furthest), furthest.path)


def estimator_name(root: Root, loss: str) -> str:
    assert isinstance(root.equations, LossEquations)
    return f"complex correction of {loss}, by {root.equations.rule!r}"
