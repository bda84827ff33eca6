"""What the user is told: at each check, and at the end."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ccsgd_jax._data import Constants, on_host, on_mesh
from ccsgd_jax._evaluation import Risk
from ccsgd_jax._train._candidates import Candidate, Method
from ccsgd_jax._train._judge import Judge
from ccsgd_jax._train._result import Check, Record, TrainResult
from ccsgd_jax._train._runs import Scored
from ccsgd_jax._train._search import Outcome
from ccsgd_jax._train._selection import ENOUGH_ROWS
from ccsgd_jax._train._steps import Iterate


@dataclasses.dataclass
class Reporter:
    """`mesh` is the user's, on whose devices the parameters are returned."""

    judge: Judge
    history: list[Record]
    mesh: Mesh | None
    has_aux: bool
    callback: Callable[[Check], Any] | None

    def check(self, candidate: Candidate, scored: Scored) -> None:
        record = Record(candidate.name, scored.step, *Risk.of(scored.terms)[:2])
        self.history.append(record)
        if self.callback:
            metrics = self.judge.metrics(scored.model) if self.has_aux else None
            self.callback(Check(*record, *self._as_given(scored.model), metrics))

    def result(self, outcome: Outcome) -> TrainResult:
        judge, (candidate, chosen), naive = self.judge, outcome.chosen, outcome.naive.scored
        with on_mesh(judge.loss.mesh):
            risk = judge.risk(chosen.model, chosen.terms)
            self._warn(outcome, risk)
            naive_risk = risk if naive is chosen else judge.risk(naive.model, naive.terms)
            metrics = judge.metrics(chosen.model) if self.has_aux else None
        (params, state), (naive_params, naive_state) = map(
            self._as_given, (chosen.model, naive.model)
        )
        return TrainResult(
            params=params,
            chosen=candidate.name if chosen.step else "initial",
            assumes=candidate.assumes,
            growth=candidate.growth if candidate.method == Method.CONTROLLED else None,
            share=0.0 if candidate.method == Method.NAIVE else candidate.share,
            step=chosen.step,
            risk=risk,
            naive_params=naive_params,
            naive_risk=naive_risk,
            history=self.history,
            score=judge.score,
            state=state,
            naive_state=naive_state,
            metrics=metrics,
        )

    def _warn(self, outcome: Outcome, risk: Risk) -> None:
        chosen, messages = outcome.chosen.scored, []
        if not np.isfinite(chosen.terms).all():
            raise ValueError(
                "The loss is not finite on the held-out rows, before or after training. Check the "
                "data and the initial parameters, and that the loss is defined at noisy inputs."
            )
        if chosen.step == 0:
            messages.append(
                "No run improved on the initial parameters, so they are returned. The learning "
                "rate may be too high."
            )
        elif outcome.skipped:
            messages.append(
                f"{outcome.skipped} steps of the naive fit were skipped, because their gradients "
                "were not finite. Check the data for NaN, or lower the learning rate."
            )
        negative = risk.value < -4 * risk.standard_error and len(chosen.terms) >= ENOUGH_ROWS
        if self.judge.exact and negative and self.judge.terms(chosen.model, plain=True).min() >= 0:
            messages.append(
                f"The loss is never negative, but its clean risk is estimated at {risk}. omega is "
                "probably larger than the true error, and the correction then overshoots."
            )
        for message in messages:
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _as_given(self, model: Iterate) -> tuple[Any, Any]:
        """The parameters and the state, in the user's structures."""
        whole = self.mesh and NamedSharding(self.mesh, PartitionSpec())
        arrays = jax.device_put((model, Constants(self.judge.constants.of_params, [])), whole)
        # Outside this call JAX would round its own float64 arrays.
        (weights, state), constants = (
            jax.tree.map(on_host, arrays) if self.judge.feed.held_out.float64 else arrays
        )
        return self.judge.loss.params(weights, constants), state
