"""Times every public interface on JAX's default backend, and saves the results.

python -m benchmarks [--quick]
"""

import argparse
import subprocess
import sys

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a small case of each, not saved")
flags = ["--quick"] if parser.parse_args().quick else []
for name in ("step", "interfaces", "draws", "training", "estimation_speed"):
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *flags], check=True)
