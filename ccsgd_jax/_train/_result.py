"""What `train` returns."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import optax

from ccsgd_jax._continuation import GrowthControl
from ccsgd_jax._evaluation import Risk
from ccsgd_jax._numerics import pyplot


class Record(NamedTuple):
    """One check of a candidate on the held-out rows. `risk` is the score that the result names."""

    candidate: str
    step: int
    risk: float
    standard_error: float


class Check(NamedTuple):
    """What a callback is given: a `Record`'s fields, and the model that was scored.

    `state` is None without `state=`, and `metrics` without `has_aux=True`.
    """

    candidate: str
    step: int
    risk: float
    standard_error: float
    params: optax.Params
    state: Any
    metrics: Any


@dataclasses.dataclass(frozen=True, repr=False)
class TrainResult:
    """The chosen model, and how it was chosen. Printing it says so in words.

    Attributes:
        params: the chosen parameters, in the structure that was given.
        chosen: the candidate's name: "naive", "exact", "imputation", "quasi-likelihood",
            "marginal likelihood" or "growth control". A likelihood may be "with strong decay".
            It is "initial" if no run improved on the given parameters.
        assumes: what that candidate assumes, in words.
        growth: its growth control, if it had one.
        share: the share of the error's variance that it corrected.
        step: the step of its run at which it was taken.
        risk: its estimated clean risk. The choice makes this a little optimistic.
        naive_params: the early-stopped fit without correction. It is the model to use if
            predictions will be made from noisy inputs.
        naive_risk: that fit's estimated clean risk.
        history: every check, as `(candidate, step, risk, standard_error)`.
            `pandas.DataFrame(history)` makes a table of it.
        score: what the checks measured: "clean risk", "loss of the mean prediction" or
            "marginal log-loss".
        state: the state that goes with `params`, if one was given.
        naive_state: the state that goes with `naive_params`.
        metrics: with `has_aux=True`, the means of the chosen model's metrics on held-out rows.
    """

    params: optax.Params
    chosen: str
    assumes: str
    growth: GrowthControl | None
    share: float
    step: int
    risk: Risk
    naive_params: optax.Params
    naive_risk: Risk
    history: list[Record]
    score: str
    state: Any
    naive_state: Any
    metrics: Any

    def __repr__(self) -> str:
        named = {
            "initial": "the initial parameters",
            "naive": "the naive fit",
            "exact": "the exact fit",
        }
        what = named.get(
            self.chosen, self.chosen if self.growth else f"deconvolution ({self.chosen})"
        )
        text = f"Chose {what} at step {self.step}. Held-out clean risk: {self.risk}"
        if self.chosen == "naive":
            tried = any(record.candidate != "naive" for record in self.history)
            return f"{text}." + " No corrected fit did as well." * tried
        text += f", against {self.naive_risk._replace(exact=True)} for the naive fit."
        return text + f" It assumes {self.assumes}." * (self.chosen != "initial")

    def plot(self, ax: Any = None) -> Any:
        """Draws each candidate's score against its steps, with a band of one standard error.

        Returns the Matplotlib axes.
        """
        ax = ax or pyplot().subplots(layout="constrained")[1]
        for name in dict.fromkeys(record.candidate for record in self.history):
            step, risk, error = np.array([r[1:] for r in self.history if r.candidate == name]).T
            (line,) = ax.plot(step, risk, ".-", label=name)
            ax.fill_between(step, risk - error, risk + error, color=line.get_color(), alpha=0.15)
        checks = [r for r in self.history if (r.candidate, r.step) == (self.chosen, self.step)]
        *_, value, error = checks[-1] if checks else self.history[0]
        ax.plot(self.step, value, "k*", markersize=12, label="chosen")
        # A candidate that ran away would flatten all the others.
        naive = [record.risk for record in self.history if record.candidate == "naive"]
        span, first = max(abs(naive[-1] - value), 2 * error), np.nan_to_num(naive[0] - value)
        if 0 < span < np.inf:
            ax.set_ylim(value - span, value + max(3 * span, 1.1 * first))
        ax.set(xlabel="Step", ylabel=f"Estimated {self.score}")
        ax.legend()
        return ax
