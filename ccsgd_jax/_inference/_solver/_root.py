"""Follow the root of the corrected equations from the naive fit, along the noise's variance.

A corrected loss can be unbounded below, so minimising it runs away. The estimate is the local root
that is joined to the naive fit.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from ccsgd_jax._inference._solver._equations import Equations, Evaluation, FitError, Path
from ccsgd_jax._inference._solver._naive import Minimum
from ccsgd_jax._inference._solver._newton import (
    CONVERGED,
    NEGLIGIBLE,
    Box,
    newton_step,
    standard_error,
)

# Each Newton step must be this much shorter than the last, which keeps to one branch of roots.
_CONTRACTION = 0.6
_SMALLEST_STRIDE = 2.0**-9

_NO_ROOT = (
    "The corrected equations have no root: the estimate runs away or vanishes once {}% of the "
    "error variance is corrected. Either the stated errors are too large (check that variances "
    "and SDs are not confused), or there are too few rows for this much noise and this model. "
    "The error's `.path` holds the estimates up to that point."
)
_UNSOUND = (
    "The correction does not converge beyond {}% of the error variance: finer rules keep changing "
    "it. The loss has a pole or a branch point too near the data (as sigmoid, log-loss, log, sqrt "
    "and division can), or grows or oscillates too fast for this noise. Use a model without poles "
    "and a loss from ccsgd.losses, or `glm` for logistic regression. The error's `.path` holds the "
    "estimates up to that point."
)


class Unsound(FitError):
    """The rule for the mean over V does not hold."""


@dataclasses.dataclass(frozen=True)
class Root:
    """A solution at the end of `path`, with an `evaluation` in the naive fit's basis.

    That is `evaluated_at` the point before Newton's last, negligible step.
    """

    equations: Equations
    naive: Minimum
    box: Box
    path: Path
    evaluated_at: np.ndarray
    evaluation: Evaluation

    @property
    def theta(self) -> np.ndarray:
        return self.path.estimates[-1]


def follow(
    equations: Equations,
    naive: Minimum,
    box: Box,
    longest: float = 1.0,
    sound: Callable[[np.ndarray, float, np.ndarray], bool] = lambda theta, share, basis: True,
) -> Root:
    """Follow the root in strides of at most `longest`.

    Raises a `FitError` where the root ends, and `Unsound` at the first point that is not `sound`.
    """
    shares, estimates, stride = [0.0], [naive.theta], longest
    # With large counts, a conditional score does most of its moving at minute shares.
    while stride >= _SMALLEST_STRIDE * max(shares[-1], 1e-9):
        share, guess = min(shares[-1] + stride, 1.0), estimates[-1]
        if len(shares) > 1:
            slope = (estimates[-1] - estimates[-2]) / (shares[-1] - shares[-2])
            guess = np.clip(guess + slope * (share - shares[-1]), box.lower, box.upper)
        found = _correct(equations, guess, share, naive, box)
        stride = share - shares[-1]
        if found is None:
            stride /= 2
            continue
        estimate, evaluated_at, evaluation = found
        if not sound(evaluated_at, share, naive.basis):
            raise Unsound(_UNSOUND.format(int(100 * shares[-1])), _path(shares, estimates))
        shares.append(share)
        estimates.append(estimate)
        if share == 1.0:
            return Root(equations, naive, box, _path(shares, estimates), evaluated_at, evaluation)
        stride = min(2 * stride, longest)
    raise FitError(_NO_ROOT.format(int(100 * shares[-1])), _path(shares, estimates))


def _correct(
    equations: Equations, theta: np.ndarray, share: float, naive: Minimum, box: Box
) -> tuple[np.ndarray, np.ndarray, Evaluation] | None:
    """Newton's method, abandoned as soon as it does not contract towards a stable root."""
    previous, basis = np.inf, naive.basis
    while (here := equations.evaluate(theta, share, basis)).finite:
        try:
            step = newton_step(theta, here.score, here.jacobian, basis, box)
        except np.linalg.LinAlgError:
            return None
        # Past a fold, the nearest root is a saddle.
        jacobian = step.free.T @ here.jacobian @ step.free
        weakest = np.linalg.eigvals(jacobian).real.min(initial=np.inf)
        if weakest < 1e-12:
            return None
        bread = np.linalg.solve(jacobian, step.free.T)
        error = standard_error(bread @ here.meat @ bread.T, equations.rows, theta, basis)
        stalled = step.length > _CONTRACTION * previous
        tolerance = NEGLIGIBLE if stalled or share < 1.0 else CONVERGED
        if step.length <= tolerance * error:
            runaway = share == 1.0 and _runs_away(step.theta, error, weakest, naive)
            return None if runaway else (step.theta, theta, here)
        if stalled:
            return None
        theta, previous = step.theta, step.length
    return None


def _runs_away(theta: np.ndarray, error: float, weakest: float, naive: Minimum) -> bool:
    """Whether a root lies so near the end of its path that only chance lets it exist.

    The equations are then nearly flat, the standard error has exploded, and it exceeds even the
    correction that it comes with.
    """
    correction = np.sqrt(np.mean(np.linalg.solve(naive.basis, theta - naive.theta) ** 2))
    return weakest < 0.1 and error > max(30 * naive.error, correction)


def _path(shares: list[float], estimates: list[np.ndarray]) -> Path:
    return Path(np.array(shares), np.array(estimates))
