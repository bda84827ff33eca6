"""What `train` returns."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import optax

from ccsgd_jax._continuation import GrowthControl
from ccsgd_jax._evaluation import Risk
from ccsgd_jax._numerics import pyplot


class Record(NamedTuple):
    """One check of a candidate's estimated clean risk on the held-out rows."""

    candidate: str
    step: int
    risk: float
    standard_error: float


@dataclasses.dataclass(frozen=True, repr=False)
class TrainResult:
    """The chosen model, and how it was chosen. Printing it says so in words.

    Attributes:
        params: the chosen parameters, in the structure that was given.
        chosen: the candidate's name: "naive", "exact", or the settings of its control. It is
            "initial" if no run improved on the given parameters.
        growth: its growth control, if it had one.
        share: the share of the error's variance that it corrected.
        step: the step of its run at which it was taken.
        risk: its estimated clean risk. The choice makes this a little optimistic.
        naive_params: the early-stopped fit without correction. It is the model to use if
            predictions will be made from noisy inputs.
        naive_risk: that fit's estimated clean risk.
        history: every check, as `(candidate, step, risk, standard_error)`.
            `pandas.DataFrame(history)` makes a table of it.
    """

    params: optax.Params
    chosen: str
    growth: GrowthControl | None
    share: float
    step: int
    risk: Risk
    naive_params: optax.Params
    naive_risk: Risk
    history: list[Record]

    def __repr__(self) -> str:
        what = f"growth control ({self.chosen})" if self.growth else f"the {self.chosen} fit"
        what = "the initial parameters" if self.chosen == "initial" else what
        text = f"Chose {what} at step {self.step}. Held-out clean risk: {self.risk}"
        if self.chosen != "naive":
            return f"{text}, against {self.naive_risk._replace(exact=True)} for the naive fit."
        tried = any(record.candidate != "naive" for record in self.history)
        return f"{text}." + " No corrected fit did as well." * tried

    def plot(self, ax: Any = None) -> Any:
        """Draws each candidate's risk against its steps, with a band of one standard error.

        Returns the Matplotlib axes.
        """
        ax = ax or pyplot().subplots(layout="constrained")[1]
        for name in dict.fromkeys(record.candidate for record in self.history):
            step, risk, error = np.array([r[1:] for r in self.history if r.candidate == name]).T
            (line,) = ax.plot(step, risk, ".-", label=name)
            ax.fill_between(step, risk - error, risk + error, color=line.get_color(), alpha=0.15)
        ax.plot(self.step, self.risk.value, "k*", markersize=12, label="chosen")
        # A candidate that ran away would flatten all the others.
        span = max(abs(self.naive_risk.value - self.risk.value), 2 * self.risk.standard_error)
        first = np.nan_to_num(self.history[0].risk - self.risk.value)
        if 0 < span < np.inf:
            ax.set_ylim(self.risk.value - span, self.risk.value + max(3 * span, 1.1 * first))
        ax.set(xlabel="Step", ylabel="Estimated clean risk")
        ax.legend()
        return ax
