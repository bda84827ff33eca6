"""Bias, coverage and error of `glm` and `curve_fit`, beside SIMEX and ODR."""

import argparse
import itertools
from typing import Any

import numpy as np

import ccsgd_jax as ccsgd
from benchmarks.baselines import simex_estimates
from benchmarks.estimation_problem import TRUTH, arrays, corrected, odr, refitted, save, simulate


def bias(task: str, inputs: str, quick: bool) -> dict[str, Any]:
    """The largest error in standard errors, on one large data set."""
    result = corrected(task, simulate(task, 10**4 if quick else 10**6, 0, inputs))
    errors = np.abs([result.params - TRUTH[task], result.naive - TRUTH[task]])
    ours, naive = (errors / np.asarray(result.std_errors)).max(axis=1)
    return {"largest error": errors[0].max(), "in SEs": ours, "naive, in SEs": naive}


def coverage(task: str, inputs: str, quick: bool) -> dict[str, Any]:
    """How often each parameter's 95% interval holds the truth. A failed fit counts as a miss."""
    data_sets, covered, failures = 10 if quick else 1000, np.zeros(len(TRUTH[task])), 0
    for seed in range(1, data_sets + 1):
        try:
            lower, upper = np.asarray(
                corrected(task, simulate(task, 5000, seed, inputs)).conf_int()
            ).T
            covered += (lower < TRUTH[task]) & (upper > TRUTH[task])
        except ccsgd.FitError:
            failures += 1
    share = covered / data_sets
    return {
        "lowest": share.min(),
        "mean": share.mean(),
        "highest": share.max(),
        "failures": failures,
    }


def error(task: str, inputs: str, quick: bool) -> dict[str, Any]:
    """The root mean square distance from the truth, on the same data sets for every method."""
    squares: dict[str, list[float]] = {}
    failures, rational_failures = 0, []
    # The curve's errors are heavy-tailed, so it needs more data sets.
    data_sets = 1 if quick else 100 if task == "sine" else 20
    for seed in range(2000, 2000 + data_sets):
        data = simulate(task, 1000 if quick else 10**4, seed, inputs)
        try:
            result = corrected(task, data)
            estimates = {"corrected": result.params, "naive": result.naive}
        except ccsgd.FitError as failure:  # It is scored where its path ended.
            estimates = dict(
                zip(("corrected", "naive"), failure.path.estimates[[-1, 0]], strict=True)
            )
            failures += 1
        simex, failed = simex_estimates(refitted(task, *arrays(data), 3 if quick else 100)[0])
        estimates |= {name: simex[name] for name in ("quadratic SIMEX", "rational SIMEX")}
        rational_failures.append(failed)
        if task == "sine":
            estimates["ODR"] = odr(*arrays(data))
        for method, estimate in estimates.items():
            squares.setdefault(method, []).append(np.sum((estimate - TRUTH[task]) ** 2))
    errors = {method: np.sqrt(np.mean(values)) for method, values in squares.items()}
    # The delta method for a ratio of root mean squares over paired data sets.
    ours, rival = (np.array(squares[name]) for name in ("corrected", "rational SIMEX"))
    ratio = errors["corrected"] / errors["rational SIMEX"]
    spread = np.std(ours / ours.mean() - rival / rival.mean(), ddof=0 if quick else 1)
    return errors | {
        "over rational": ratio,
        "its SE": ratio * spread / (2 * data_sets**0.5),
        "failures": failures,
        "rational failures": np.sum(rational_failures, axis=0).tolist(),
    }


def main() -> None:
    studies = {study.__name__: study for study in (bias, coverage, error)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=studies)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    for name in [options.only] if options.only else studies:
        records = [
            {"task": task, "inputs": inputs} | studies[name](task, inputs, options.quick)
            for task, inputs in itertools.product(TRUTH, ("gaussian", "skewed"))
        ]
        save(name, records, options.quick)


if __name__ == "__main__":
    main()
