"""Peak memory and time of `train` on a ReLU network: `python -m benchmarks.networks_memory`."""

import resource
import subprocess
import sys
import time

import jax
import numpy as np
import optax

import ccsgd_jax as ccsgd
from benchmarks import networks_grid as grid
from benchmarks import problems


def measure(rows: int, inputs: int) -> None:
    """Ten classes in a space of 20 dimensions, seen through `inputs` noisy columns."""
    random = np.random.default_rng(0)
    labels, centres = random.integers(10, size=rows), random.normal(0, 0.7, (10, 20))
    latent = (centres[labels] + random.normal(size=(rows, 20))).astype("f4")
    clean = latent @ random.normal(0, 20**-0.5, (20, inputs)).astype("f4")
    noisy = clean + 0.5 * random.standard_normal(clean.shape, "f4")
    start = time.perf_counter()
    law = ccsgd.deconvolve(noisy, (labels,), omega=0.25)
    error = float(np.mean((law.mean(noisy) - clean) ** 2))
    middle, layers = (
        time.perf_counter(),
        problems.init_network(jax.random.key(0), [inputs, 64, 64, 10]),
    )
    options = {"optimizer": optax.adam(3e-3), "epochs": 2, "batch_size": 128, "progress": False}
    result = ccsgd.train(grid.loss_of("ReLU"), layers, noisy, (labels,), omega=0.25, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{rows:,} × {inputs}: {law} and its means in {middle - start:.0f} s, with a squared error "
        f"of {error:.3f}; {result.chosen} in {time.perf_counter() - middle:.0f} s; {peak:.1f} GB"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*map(int, sys.argv[1:]))
    else:  # Each in a process of its own, so that each has its own peak.
        for size in (["1000000", "30"], ["50000", "784"]):
            subprocess.run([sys.executable, "-m", __spec__.name, *size], check=True)
