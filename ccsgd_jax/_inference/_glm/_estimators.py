"""Choose a GLM's estimator, solve it, and test the assumptions that it adds."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import chdtrc

from ccsgd_jax._inference._glm._blocks import Block
from ccsgd_jax._inference._glm._design import Design
from ccsgd_jax._inference._glm._design_noise import covariances, find_slopes, shared_sources
from ccsgd_jax._inference._glm._families import FAMILIES, ScoreFn
from ccsgd_jax._inference._glm._linear import LinearEquations
from ccsgd_jax._inference._glm._ordinary import ordinary_fit
from ccsgd_jax._inference._glm._terms import Terms, TermsLoss
from ccsgd_jax._inference._result import FitResult
from ccsgd_jax._inference._solver import (
    Box,
    Equations,
    FitError,
    LossEquations,
    Pooled,
    Root,
    candidate_rules,
    estimator_name,
    flatten,
    follow,
    gather_rows,
    lone_readings,
    minimise,
    nuisance,
    sandwich,
    solve_checked,
    trace,
)
from ccsgd_jax.noise import Replicates, is_gaussian

# An assumption is given up only when the data reject it at this level.
_SIGNIFICANCE = 1e-3


class Solved(NamedTuple):
    """A root, and the same equations for other laws of the blocks."""

    root: Root
    name: str
    rebuild: Callable[[list[Block]], Equations]
    notes: tuple[str, ...] = ()


class Estimation:
    """The estimators of one model."""

    def __init__(self, design: Design) -> None:
        self.design, self.terms = design, Terms(design)
        self.family = FAMILIES[design.model.family]
        self.gaussian = all(
            block.law and is_gaussian(block.law, block.values.shape) for block in design.blocks
        )
        self.linear, self.width = self.terms.linear, len(design.model.names)
        self.slopes = find_slopes(self.terms) if self.linear else {}
        self.ordinary = ordinary_fit(design.sample, self.family, design.model.names)
        for block in design.blocks:
            block.refuse_excess()

    def result(self, estimator: str) -> FitResult:
        design, solved = self.design, self._solve(estimator)
        pooled = nuisance(solved.root, _nudged(solved, design.blocks))
        uneven = pooled and chdtrc(self.width, pooled.bias) < _SIGNIFICANCE
        if uneven and estimator != "conditional":
            note = "The readings' variance differs between rows, so each row's own is used."
            solved = self._by_loss(pooled=False)._replace(notes=(note,))
            pooled = lone_readings(solved.root)
        elif pooled:
            note = "The error variance is pooled from replicates; its uncertainty is included."
            solved = solved._replace(notes=(*solved.notes, note))
        return FitResult(
            solved.root,
            sandwich(solved.root, design.clusters, nuisance=pooled),
            design.model,
            self.ordinary.theta,
            solved.name,
            design.dropped,
            _notes=(f"Response: {design.response} ({design.model.family})", *solved.notes),
        )

    def _solve(self, estimator: str) -> Solved:
        counts = self.design.model.family == "poisson"
        whole = not counts or not (self.design.sample.response % 1).any()
        score = self.family.conditional if self.linear and self.gaussian and whole else None
        if estimator == "conditional" and score is None:
            raise ValueError(
                "The conditional score needs Gaussian noise that enters a binomial or Poisson "
                "model linearly, and whole counts. Leave out estimator=."
            )
        if estimator == "corrected" or score is None:
            return self._corrected()
        if estimator == "conditional" or not counts:
            return self._closed_form(score, "conditional score")
        # The conditional score of a count relies on its whole law, the correction only on its mean.
        try:
            solved = self._closed_form(score, "conditional score")
            if _dispersion_fits(solved.root):
                return solved
            note = "The counts do not vary as Poisson counts, which biases the conditional score."
        except FitError:
            note = "The conditional score has no root."
        try:
            return self._corrected()._replace(notes=(note,))
        except FitError as error:
            raise FitError(f"{error} {note}", error.path) from None

    def _corrected(self) -> Solved:
        name = f"complex correction of {self.family.entire_name}, in closed form"
        # A quadratic loss sees only the covariance of the noise, whatever its law.
        noise: Callable[..., Any] = covariances
        if not (self.gaussian or self.design.model.family == "gaussian"):
            noise = functools.partial(shared_sources, rate=self.family.rate)
        if not self.linear or noise(self.slopes, self.design.blocks, self.width) is None:
            return self._by_loss(pooled=True)
        return self._closed_form(self.family.corrected, name, noise)

    def _closed_form(
        self, score: ScoreFn, name: str, noise: Callable[..., Any] = covariances
    ) -> Solved:
        family, naive = self.family, self.ordinary
        if score is family.corrected and family.uncorrected:
            family = dataclasses.replace(family, ordinary=family.uncorrected)
            equations = LinearEquations(self.design.sample, family)
            naive = minimise(equations, naive.theta, Box(), self.design.model.names, naive.basis)

        def build(blocks: list[Block]) -> LinearEquations:
            errors = noise(self.slopes, blocks, self.width)
            return LinearEquations(self.design.sample, family, score, errors)

        return Solved(follow(build(self.design.blocks), naive, Box()), name, build)

    def _by_loss(self, *, pooled: bool) -> Solved:
        sample, (clean, state) = self.design.sample, self.terms.constants
        parts, recipe = self.terms.clean_parts()
        data: dict[str, Any] = {
            "parts": parts,
            "clean": clean,
            "state": state,
            "y": sample.response,
        }
        data["offset"] = 0.0 if sample.offset is None else sample.offset
        data["weights"] = 1.0 if sample.weights is None else sample.weights
        columns = [block.columns for block in self.design.blocks]
        loss = TermsLoss(self.terms.evaluator, columns, recipe, self.family.entire)
        start, layout, _ = flatten(self.ordinary.theta)

        def gather(blocks: list[Block]) -> Any:
            own = [not pooled and block.readings is not None for block in blocks]
            inputs = [b.readings if o else b.values for b, o in zip(blocks, own, strict=True)]
            laws = [Replicates(axis=1) if o else b.law for b, o in zip(blocks, own, strict=True)]
            inputs, laws = copy.deepcopy((inputs, laws))  # The path reads them later.
            return gather_rows(inputs, (data,), laws)

        with jax.enable_x64(True):
            rows = gather(self.design.blocks)
            candidates = candidate_rules(trace(loss, layout, start, rows), rows, start)
            naive = minimise(
                candidates[0].equations, start, Box(), self.design.model.names, self.ordinary.basis
            )
            root = solve_checked(candidates, naive, Box())

        def rebuild(blocks: list[Block]) -> LossEquations:
            assert isinstance(root.equations, LossEquations)
            return root.equations.on(gather(blocks))

        return Solved(root, estimator_name(root, self.family.entire_name), rebuild)


def _dispersion_fits(root: Root) -> bool:
    """Compare squared residuals with the variances that the conditional law gives them."""
    assert isinstance(root.equations, LinearEquations)
    total, observed, expected = 0.0, 0.0, 0.0
    shrinkage = 1 - len(root.theta) / root.equations.rows
    for rows in root.equations.sample.chunks():
        r, variance, r_s = root.equations.coefficients(root.theta, 1.0, rows)[:3]
        skew = -2 * (r_s / np.maximum(variance, 1e-300) + r)
        # The last term removes what a residual of this size and sign would predict.
        excess = (r * r + skew * r - shrinkage * variance) / (1 + variance)
        total, observed = total + excess.sum(), observed + excess @ excess
        expected += 2 * np.sum((variance / (1 + variance)) ** 2)
    return bool(chdtrc(1, total**2 / max(observed, expected)) > _SIGNIFICANCE)


def _nudged(solved: Solved, blocks: list[Block]) -> Iterator[tuple[np.ndarray, Equations]]:
    for position, block in enumerate(blocks):
        for influence, covariance in (
            () if block.readings is None else Pooled.of(block.readings).nudges()
        ):
            changed = [*blocks[:position], block.read_with(covariance), *blocks[position + 1 :]]
            yield influence, solved.rebuild(changed)
