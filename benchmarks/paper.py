"""The two experiments of the CCSGD paper, with six baselines.

python -m benchmarks.paper [--quick] [--only timing a b rules figures]
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import paper_a, paper_b, paper_figures
from benchmarks.timing import RESULTS

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
STAGES = ["timing", "a", "b", "rules", "figures"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few short runs, saved apart")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--output", type=Path, help="a folder for the results and the figures")
    options = parser.parse_args(argv)
    quick = options.quick
    output = options.output or (Path(tempfile.mkdtemp(prefix="ccsgd-paper-")) if quick else None)
    results, figures = output or RESULTS, output or FIGURES
    for folder in (results, figures):
        folder.mkdir(parents=True, exist_ok=True)

    def load(stage):
        path = results / f"paper_{stage}.json"
        if not path.exists():
            parser.error(f"{path} is missing. Add {stage} to --only.")
        return json.loads(path.read_text(encoding="utf-8"))

    measure = {
        "timing": lambda: {"a": paper_a.timing(quick), "b": paper_b.timing(quick)},
        "a": lambda: paper_a.run(quick, load("timing")["a"]),
        "b": lambda: paper_b.run(quick, load("timing")["b"]),
        "rules": lambda: paper_a.rule_variances(quick),
    }
    for stage in (stage for stage in measure if stage in options.only):
        print(f"Stage {stage}")
        # Five significant digits keep the files readable.
        result = json.loads(
            json.dumps(measure[stage]()), parse_float=lambda x: float(f"{float(x):.5g}")
        )
        path = results / f"paper_{stage}.json"
        path.write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        print(json.dumps(result.get("against", result), indent=1), f"\nSaved {path}")
    if "figures" in options.only:
        for stage, draw in {"a": paper_figures.figure_a, "b": paper_figures.figure_b}.items():
            draw(load(stage)).savefig(figures / f"paper_{stage}.png", dpi=130)
        print(f"Saved the figures in {figures}")


if __name__ == "__main__":
    main()
