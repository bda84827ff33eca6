"""Runs grid C: `python -m benchmarks.networks [--quick]`.

Results are saved after each cell. `--resume` keeps them, and `--resume --redo train chain` keeps
only the baselines'.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks import networks_grid as grid
from benchmarks.networks_grid import Cell
from benchmarks.timing import RESULTS, geometric_mean

METHODS = {
    "train": grid.run_train,
    "chain": grid.run_chain,
    "baselines": grid.run_baselines,
    "regularised": grid.run_regularised,
}
BASELINES = ["naive", "SIMEX", "calibration", "weight decay"]
QUICK = [Cell("B", "tanh", 1, 4, 0.4, 20_000, 1)]


def _name(cell: Cell) -> str:
    return " ".join(map(str, cell))


def errors(runs: dict, index: int = 0) -> dict[str, np.ndarray]:
    """One cell's error for each seed, by method. Each baseline's best is picked after the fact."""
    flat = [{k: v for part in run.values() for k, v in part.items()} for run in runs.values()]
    found = {
        name: np.array([run[name][index] for run in flat])
        for name, value in flat[0].items()
        if isinstance(value, list)
    }
    for suffix in ("", ", longer"):
        variants = [
            v
            for k, v in found.items()
            if "SIMEX, stopped" in k and k.endswith(("apart" + suffix, "together" + suffix))
        ]
        found["SIMEX" + suffix] = min(variants, key=np.mean)
        for family in ("calibration", "weight decay"):
            variants = [found[f"{family}, {decay}{suffix}"] for decay in grid.DECAYS]
            found[family + suffix] = min(variants, key=np.mean)
        found["best" + suffix] = min((found[name + suffix] for name in BASELINES), key=np.mean)
    found["best, either"] = min(found["best"], found["best, longer"], key=np.mean)
    return found


def report(results: dict, cells: list[Cell]) -> None:
    columns = [*BASELINES, "train"]
    table = {cell: errors(results[_name(cell)]) for cell in cells}
    print("| data | units | layers | inputs | SD | rows |", " | ".join(columns), "|")
    for cell, row in table.items():
        means = [f"{row[name].mean():.3g}" if name in row else "" for name in columns]
        print("|", " | ".join([*map(str, cell[:-1]), *means]), "|")
    for cell in filter(lambda cell: cell.data != "B", cells):
        rates = errors(results[_name(cell)], 1)
        print("error rate,", _name(cell), {name: f"{rates[name].mean():.3f}" for name in columns})
    synthetic = [cell for cell in cells if cell.data == "B"]
    groups = {"all": synthetic}
    for field in ("activation", "depth", "inputs", "noise_sd", "rows"):
        for cell in synthetic:
            groups.setdefault(f"{field} {getattr(cell, field)}", []).append(cell)
    rivals = [*BASELINES, "best", "best, either"]
    for ours, theirs in [*(("train", name) for name in rivals), ("chain", "naive chain")]:
        ratios = {c: r[ours].mean() / r[theirs].mean() for c, r in table.items() if ours in r}
        worst = max(ratios, key=ratios.get)
        print(f"\n{ours} / {theirs}: worst {ratios[worst]:.2f} at {_name(worst)}; geometric means:")
        for group, members in groups.items():
            if known := [ratios[cell] for cell in members if cell in ratios]:
                print(f"  {group}: {geometric_mean(known):.3f}", end="")
        single = max(np.max(r[ours] / r[theirs]) for r in table.values() if ours in r)
        lost = sum(ratios.get(cell, 0) > 1 for cell in synthetic)
        print(f"\n  worst single run: {single:.2f}; synthetic cells lost: {lost}")


def main(argv: list[str] | None = None) -> dict:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small cell, not saved")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--redo", nargs="+", default=[], choices=METHODS)
    parser.add_argument("--output", type=Path, help="the JSON file of results")
    options = parser.parse_args(argv)
    cells, seeds = (QUICK, [0]) if options.quick else (grid.SYNTHETIC + grid.REAL, options.seeds)
    path = options.output or RESULTS / "networks.json"
    results = json.loads(path.read_text()) if options.resume else {}
    for cell in tqdm(cells):
        # The real sets are small, so their runs are quick and vary much.
        for seed in seeds if cell.data == "B" else [4 * s + k for s in seeds for k in range(4)]:
            run = results.setdefault(_name(cell), {}).setdefault(str(seed), {})
            data = grid.make_data(cell, seed)
            for name in options.methods:
                if (name not in run or name in options.redo) and (
                    name != "chain" or (cell.epochs == 1 and cell.activation != "ReLU")
                ):
                    run[name] = METHODS[name](cell, data, seed)
        if options.output or not options.quick:
            path.write_text(json.dumps(results))
    if options.methods == list(METHODS):
        report(results, cells)
    return results


if __name__ == "__main__":
    main()
