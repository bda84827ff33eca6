"""Time and memory of `glm`, `curve_fit` and `fit`, with standard errors."""

import argparse
import concurrent.futures
import multiprocessing
import resource
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import ccsgd_jax as ccsgd
from benchmarks import estimation_problem as problem

LOSSES = {"linear": ccsgd.losses.squared_error, "poisson": ccsgd.losses.poisson}
CASES = [("glm", task) for task in problem.FAMILIES] + [("curve_fit", "sine")]
CASES += [("fit", task) for task in LOSSES]


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def fit(task: str, w: np.ndarray, y: np.ndarray) -> ccsgd.FitResult:
    def loss(params: Any, w: Any, y: Any) -> Any:
        return LOSSES[task](params[0] + w @ params[1:], y)

    return ccsgd.fit(loss, np.zeros(w.shape[1] + 1), w, (y,), omega=problem.VARIANCE)


def timings(interface: str, task: str, rows: int, repeats: int) -> dict[str, Any]:
    """Runs in a new process, so the first call pays for JAX's start and for compilation."""
    ours, floor = [], []
    for seed in range(1 + repeats):
        data = problem.simulate(task, rows, seed)
        w, y = problem.arrays(data)
        start = time.perf_counter()
        _ = (fit(task, w, y) if interface == "fit" else problem.corrected(task, data)).std_errors
        ours.append(time.perf_counter() - start)
        floor.append(seconds(lambda: problem.uncorrected(task, w, y)))  # noqa: B023
    return {"first": ours[0], "later": np.median(ours[1:]), "uncorrected": np.median(floor[1:])}


def memory(interface: str, rows: int) -> dict[str, Any]:
    """The process's peak, with its data, for a Poisson model of 10 noisy columns."""
    rng = np.random.default_rng(0)
    w = rng.normal(size=(rows, 10))
    y = rng.poisson(np.exp(w @ np.full(10, 0.2))).astype(float)
    for column in w.T:
        column += rng.normal(0, problem.VARIANCE**0.5, rows)
    data = pd.DataFrame(w, copy=False).add_prefix("w").assign(y=y)
    run = {"fit": lambda: fit("poisson", w, y), "glm": lambda: problem.corrected("poisson", data)}
    elapsed = seconds(run[interface])
    return {"seconds": elapsed, "GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-9}


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["small", "large", "memory"])
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    shrink, cases = (100, CASES[1:2]) if options.quick else (1, CASES)
    for name, rows, repeats in [("small", 10**4, 30), ("large", 10**6, 2)]:
        if options.only not in (None, name):
            continue
        records, simex = [], {}
        for interface, task in cases:
            record = {"interface": interface, "task": task}
            record |= in_new_process(timings, interface, task, max(rows // shrink, 2000), repeats)
            if name == "small" and not options.quick:
                w, y = problem.arrays(problem.simulate(task, rows, 0))
                simex[task] = simex.get(task) or seconds(lambda: problem.simex(task, w, y))  # noqa: B023
                record["SIMEX"] = simex[task]
            records.append(record)
        problem.save(name, records, options.quick)
    if options.only in (None, "memory"):
        records = [
            {"interface": interface} | in_new_process(memory, interface, 10**7 // shrink)
            for interface in ("glm", "fit")
        ]
        problem.save("memory", records, options.quick)


if __name__ == "__main__":
    main()
