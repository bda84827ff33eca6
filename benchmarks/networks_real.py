"""Runs problem F: `python -m benchmarks.networks_real`.

Results are saved after each run. `--resume` keeps them, and `--resume --redo train` keeps only the
baselines'.
"""

import argparse
import itertools
import json
from pathlib import Path

import jax
import numpy as np
import optax
from tqdm import tqdm

import ccsgd_jax as ccsgd
from benchmarks import networks_grid as grid
from benchmarks import problems, real_data
from benchmarks.plain_training import calibrated, stopped_fits
from benchmarks.timing import RESULTS

NOISES = {"0.3": (0.3, False), "0.5": (0.5, False), "0.7": (0.7, False), "Laplace": (0.5, True)}
ACTIVATIONS = ("ReLU", "SiLU")
RATE, BATCH = 3e-3, 128
# Below this share of the naive loss, a gap is too small to divide by.
SMALL_GAP = 0.05


def run(name: str, noise: str, activation: str, seed: int, method: str) -> dict:
    """Each fit's clean test loss and, for classes, its error rate."""
    sd, laplace = NOISES[noise]
    data, loss_fn = real_data.split(name, sd, seed, laplace), grid.loss_of(activation)
    start = problems.init_network(jax.random.key(seed), [data.noisy.shape[1], 64, 64, data.outputs])
    epochs = int(np.clip(round(400_000 / len(data.noisy)), 10, 200))  # about 3,000 steps

    def score(layers) -> list[float]:
        outputs = problems.network(layers, data.test_inputs, grid.ACTIVATIONS[activation])
        return grid.score(outputs, data)

    if method == "train":
        omega = ccsgd.noise.Laplace(sd / 2**0.5) if laplace else sd**2
        options = {"optimizer": optax.adam(RATE), "epochs": epochs, "batch_size": BATCH}
        options |= {"omega": omega, "key": seed, "progress": False}
        result = ccsgd.train(loss_fn, start, data.noisy, (data.response,), **options)
        return {"train": [score(result.params)], "chosen": result.chosen}
    inputs = {
        "naive": data.noisy,
        "calibration": calibrated(data.noisy, sd**2),
        "clean": data.clean,
    }
    options = {"rate": RATE, "epochs": epochs, "batch": BATCH, "seed": seed}
    return {
        baseline: list(map(score, stopped_fits(loss_fn, start, x, data.response, **options)))
        for baseline, x in inputs.items()
    }


def scores(runs: dict) -> dict[str, np.ndarray]:
    """By method, (seeds, scores). Each baseline takes the better of its lengths, after the fact."""
    flat = [run["baselines"] | run["train"] for run in runs.values()]
    tables = {k: np.array([run[k] for run in flat]) for k in flat[0] if k != "chosen"}
    return {name: table[:, table[..., 0].mean(0).argmin()] for name, table in tables.items()}


def report(results: dict) -> None:
    closed, methods = {}, ("naive", "calibration", "train", "clean")
    print("| data | noise | units |", " | ".join(methods), "| gap closed | train / naive |")
    for cell, runs in results.items():
        found = scores(runs)
        naive, calibration, ours, clean = (found[name][:, 0] for name in methods)
        gap = naive.mean() - clean.mean()
        if gap >= SMALL_GAP * naive.mean():
            closed[cell] = [(naive - x).mean() / gap for x in (ours, calibration)]
        means = [found[name].mean(0) for name in methods]
        shown = [f"{m[0]:.3f}" + (f" ({m[1]:.1%})" if len(m) > 1 else "") for m in means]
        shares = "{:.0%} ({:.0%})".format(*closed[cell]) if cell in closed else ""
        error = np.std(ours - naive, ddof=1) / len(ours) ** 0.5 / naive.mean()
        ratio = f"{ours.mean() / naive.mean():.2f} ± {error:.2f}"
        print("|", " | ".join([*cell.split(), *shown, shares, ratio]), "|")
    names = dict.fromkeys(cell.split()[0] for cell in closed)
    for laplace, group in itertools.product((False, True), ("", *ACTIVATIONS, *names)):
        shares = [
            v for cell, v in closed.items() if group in cell and ("Laplace" in cell) == laplace
        ]
        if shares:
            ours, calibration = np.mean(shares, 0)
            capped = np.minimum(shares, 1).mean(0)
            label = f"{'Laplace' if laplace else 'Gaussian'} {group}, {len(shares)} cells"
            print(f"{label}: train {ours:.0%}, calibration {calibration:.0%};", end=" ")
            print("with no cell over 100%: {:.1%} and {:.1%}".format(*capped))
    chosen = [run["train"]["chosen"] for runs in results.values() for run in runs.values()]
    print({name: chosen.count(name) for name in set(chosen)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", nargs="+", default=real_data.CLASSIFICATION + real_data.REGRESSION
    )
    parser.add_argument("--noises", nargs="+", default=list(NOISES), choices=NOISES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", default=["baselines", "train"])
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--redo", nargs="+", default=[])
    parser.add_argument("--output", type=Path, default=RESULTS / "networks_real.json")
    options = parser.parse_args()
    results = json.loads(options.output.read_text()) if options.resume else {}
    jobs = options.data, options.noises, ACTIVATIONS, options.seeds, options.methods
    for *cell, seed, method in tqdm(list(itertools.product(*jobs))):
        done = results.setdefault(" ".join(cell), {}).setdefault(str(seed), {})
        if method not in done or method in options.redo:
            done[method] = run(*cell, seed, method)
            options.output.write_text(json.dumps(results))
    if "train" in options.methods:
        report(results)


if __name__ == "__main__":
    main()
