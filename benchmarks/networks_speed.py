"""Times `train` beside a hand-written scan: `python -m benchmarks.networks_speed [--quick]`."""

import argparse
import functools
import time

import jax
import numpy as np
import optax

import ccsgd_jax as ccsgd
from benchmarks import problems, timing
from benchmarks.networks_grid import OPTIMIZER, loss_of

LOSS = loss_of("tanh")
# Widths, rows and batch size.
CASES = [
    ((4, 32, 1), 200_000, 64),
    ((4, 32, 1), 2_000_000, 64),
    ((32, 128, 128, 1), 200_000, 256),
]


@functools.partial(jax.jit, static_argnums=0)
def _scan(corrected, layers, x, y, order):
    """One epoch of the same optimiser and average, with nothing held out or scored."""
    first = ccsgd.complex_correction(0.16, loss_fn=LOSS, growth=ccsgd.GrowthControl())
    chain = optax.chain(*[first] * corrected, OPTIMIZER, ccsgd.polyak_average())

    def step(carry, rows):
        layers, state = carry
        plain = None if corrected else jax.grad(lambda p: LOSS(p, x[rows], y[rows]).mean())(layers)
        updates, state = chain.update(plain, state, layers, inputs=x[rows], args=(y[rows],))
        return (optax.apply_updates(layers, updates), state), None

    return jax.lax.scan(step, (layers, chain.init(layers)), order)[0]


def measure(widths, rows, batch):
    _, x, y = map(np.asarray, problems.b_rows(jax.random.key(0), rows, widths[0]))
    start = problems.init_network(jax.random.key(1), widths)

    def scan(corrected):
        order = np.random.default_rng(0).permutation(rows)[: rows - rows % batch].reshape(-1, batch)
        jax.block_until_ready(_scan(corrected, start, x, y, order))
        return len(order), corrected * len(order)

    def train(omega):
        options = {"optimizer": OPTIMIZER, "epochs": 1, "batch_size": batch, "progress": False}
        history = ccsgd.train(LOSS, start, x, (y,), omega=omega, **options).history
        ends = {record.candidate: record.step for record in history}
        return sum(ends.values()), sum(ends.values()) - ends["naive"]

    methods = {
        "plain scan": lambda: scan(False),
        "train, omega=0": lambda: train(0),
        "corrected scan": lambda: scan(True),
        "train": lambda: train(0.16),
    }
    seconds, steps = {name: [] for name in methods}, {}
    for _ in range(3):
        for name, method in methods.items():
            began = time.perf_counter()
            steps[name] = method()
            seconds[name].append(time.perf_counter() - began)
    for name, (first, *later) in seconds.items():
        yield {
            "network": "-".join(map(str, widths)),
            "rows": rows,
            "method": name,
            "steps": steps[name][0],
            "corrected_steps": steps[name][1],
            "first_call_seconds": round(first, 3),
            "seconds": round(min(later), 3),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small case, not saved")
    quick = parser.parse_args().quick
    results = []
    for case in [((4, 32, 1), 5000, 64)] if quick else CASES:
        results += measure(*case)
        print(*results[-4:], sep="\n", flush=True)
    if not quick:
        timing.save("networks_speed", results)
