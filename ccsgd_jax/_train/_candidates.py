"""The ways in which `train` tries to train."""

import enum
from typing import NamedTuple

from ccsgd_jax._continuation import GrowthControl


class Method(enum.Enum):
    """Each value says what the method assumes."""

    NAIVE = "that the noise is too small to matter"
    EXACT = "only that omega is right"
    CONTROLLED = "that the model is smooth on the scale of the noise"
    IMPUTATION = "that the true inputs and the responses follow the fitted Gaussian mixture"
    QUASI_LIKELIHOOD = (
        "that the true inputs follow the fitted Gaussian mixture, and that the model is flexible "
        "enough for the mean response"
    )
    LIKELIHOOD = (
        "that the true inputs follow the fitted Gaussian mixture, and that the loss is a "
        "negative log-likelihood"
    )


class Candidate(NamedTuple):
    """One way to train.

    Attributes:
        growth: the control, for a complex correction.
        share: the share of the error's variance that a complex correction takes.
        decay: the strength of a weight decay that fades as the rows grow in number.
        anchor: the deconvolution whose gradient steadies a controlled correction, if any.
    """

    name: str
    method: Method
    growth: GrowthControl | None = None
    share: float = 1.0
    decay: float = 0.0
    anchor: Method | None = None

    @property
    def assumes(self) -> str:
        return self.method.value + (f", and {self.anchor.value}" if self.anchor else "")


NAIVE = Candidate("naive", Method.NAIVE)
EXACT = Candidate("exact", Method.EXACT, GrowthControl.open())
# A strong decay finds the few directions that matter among many inputs, and a mild one then
# refits them. With ample rows neither has any effect.
MILD, STRONG = 0.3, 1.0
# In the order in which they run, each from the best model so far. A later one wins a tie, so the
# control, which leaves a classifier underconfident, comes before a classifier's likelihood.
CANDIDATES = (
    NAIVE,
    EXACT,
    Candidate("imputation", Method.IMPUTATION, decay=0.2),
    Candidate("quasi-likelihood with strong decay", Method.QUASI_LIKELIHOOD, decay=STRONG),
    Candidate("quasi-likelihood", Method.QUASI_LIKELIHOOD, decay=MILD),
    Candidate("growth control", Method.CONTROLLED, GrowthControl(gives_way=False), decay=MILD),
    Candidate("marginal likelihood with strong decay", Method.LIKELIHOOD, decay=STRONG),
    Candidate("marginal likelihood", Method.LIKELIHOOD, decay=MILD),
)
