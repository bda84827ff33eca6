"""Four regressions with noisy inputs, and the methods that are compared on them."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import odrpack
import pandas as pd
import statsmodels.api as sm
from scipy import optimize, special

import ccsgd_jax as ccsgd
from benchmarks.baselines import SIMEX_LEVELS, extrapolate_polynomial

VARIANCE, RESIDUAL_SD = 3 / 7, 0.5
TRUTH = {
    "linear": np.array([0.5, 1, -1, 0.6, -0.6, 0.4]),
    "poisson": np.array([0.5, 0.5, -0.5, 0.3, -0.3, 0.2]),
    "logistic": np.array([-0.5, 1, -1, 0.6, -0.6, 0.4]),
    "sine": np.array([0.5, 2, 1.2]),
}
FAMILIES = {"linear": "gaussian", "poisson": "poisson", "logistic": "binomial"}
SINE_START = [0, 1, 1]


def sine(x: Any, level: Any, amplitude: Any, frequency: Any, library: Any = np) -> Any:
    return level + amplitude * library.sin(frequency * x)


def simulate(task: str, rows: int, seed: int, inputs: str = "gaussian") -> pd.DataFrame:
    """The measured inputs, then the response y."""
    rng, truth = np.random.default_rng(seed), TRUTH[task]
    shape = (rows, 1 if task == "sine" else 5)
    z = rng.normal(size=shape) if inputs == "gaussian" else (rng.gamma(2, size=shape) - 2) / 2**0.5
    eta = sine(z[:, 0], *truth) if task == "sine" else truth[0] + z @ truth[1:]
    if task == "poisson":
        y = rng.poisson(np.exp(eta))
    elif task == "logistic":
        y = rng.binomial(1, special.expit(eta))
    else:
        y = rng.normal(eta, RESIDUAL_SD)
    return pd.DataFrame(rng.normal(z, VARIANCE**0.5)).add_prefix("w").assign(y=y)


def corrected(task: str, data: pd.DataFrame) -> ccsgd.FitResult:
    """`glm`, or `curve_fit` for the curve."""
    if task == "sine":
        f = lambda x, a, b, k: sine(x, a, b, k, jnp)  # noqa: E731
        return ccsgd.curve_fit(f, data.w0, data.y, SINE_START, x_err=VARIANCE**0.5)
    omega = dict.fromkeys(data.columns[:-1], VARIANCE)
    return ccsgd.glm("y ~ " + " + ".join(omega), data, family=FAMILIES[task], omega=omega)


def arrays(data: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return np.ascontiguousarray(data.iloc[:, :-1]), data.y.to_numpy(float)


def uncorrected(task: str, w: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimates and their covariance from statsmodels, or from SciPy for the curve."""
    if task == "sine":
        return optimize.curve_fit(sine, w[:, 0], y, SINE_START)
    family = getattr(sm.families, FAMILIES[task].title())()
    fitted = sm.GLM(y, np.column_stack([np.ones(len(y)), w]), family=family).fit()
    return fitted.params, fitted.cov_params()


def refitted(task: str, w: np.ndarray, y: np.ndarray, refits: int = 100) -> list[np.ndarray]:
    """SIMEX's mean estimate and jackknife covariance at each level, with R simex's defaults."""
    rng, levels = np.random.default_rng(0), [uncorrected(task, w, y)]
    for level in SIMEX_LEVELS[1:]:
        fits = [
            uncorrected(task, rng.normal(w, (level * VARIANCE) ** 0.5), y) for _ in range(refits)
        ]
        estimates, covariances = map(np.array, zip(*fits, strict=True))
        levels.append((estimates.mean(axis=0), covariances.mean(axis=0) - np.cov(estimates.T)))
    return [np.array(part) for part in zip(*levels, strict=True)]


def simex(task: str, w: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """Quadratic SIMEX with its covariance."""
    return [extrapolate_polynomial(part, 2) for part in refitted(task, w, y)]


def odr(w: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Orthogonal distance regression, given both true variances."""
    weights = {"weight_x": 1 / VARIANCE, "weight_y": RESIDUAL_SD**-2}
    start = np.array(SINE_START, float)
    return odrpack.odr_fit(lambda x, p: sine(x, *p), w[:, 0], y, start, maxit=200, **weights).beta


def save(name: str, records: list[dict[str, Any]], quick: bool) -> None:
    """Print the records and, after a full run, keep them."""
    print(pd.DataFrame(records).round(4).to_string(index=False), flush=True)
    if not quick:
        path = Path(__file__).parent / "results" / f"estimation_{name}.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(records, indent=1) + "\n")
