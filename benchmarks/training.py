"""The time and memory of `train`, beside one compiled pass with each kind of gradient.

python -m benchmarks.training [--quick]
"""

import argparse
import resource
from typing import Any

import jax
import optax

import ccsgd_jax as ccsgd
from benchmarks import step, timing
from benchmarks.estimation_speed import in_new_process, seconds
from benchmarks.problems import b_rows
from benchmarks.textbook import textbook_loss

BATCH = 100
METHODS = ["plain", "textbook", "corrected_loss", "train, omega=0", "train"]


def measure(method: str, inputs: int, rows: int) -> dict[str, float]:
    """Runs in a new process, so that the first call compiles and the peak is this method's."""
    model, adam = step.perceptron((inputs, 32, 32, 1), jax.nn.silu), optax.adam(3e-3)
    _, w, y = jax.block_until_ready(b_rows(jax.random.key(0), rows, inputs, step.NOISE_SD))
    params = model.init()
    losses = {
        "plain": lambda *arguments, key: model.loss(*arguments),
        "textbook": textbook_loss(model.loss, step.NOISE_SD),
        "corrected_loss": ccsgd.corrected_loss(
            model.loss, step.NOISE_SD**2, growth=ccsgd.GrowthControl()
        ),
    }

    @jax.jit
    def one_pass(params: Any, w: jax.Array, y: jax.Array) -> Any:
        def advance(carry: Any, batch: Any) -> tuple[Any, None]:
            params, state = carry
            updates, state = adam.update(step.gradient(losses[method])(params, *batch), state)
            return (optax.apply_updates(params, updates), state), None

        keys = jax.random.split(jax.random.key(0), rows // BATCH)
        batches = w.reshape(-1, BATCH, inputs), y.reshape(-1, BATCH), keys
        return jax.lax.scan(advance, (params, adam.init(params)), batches)[0]

    def run() -> Any:
        if method in losses:
            return jax.block_until_ready(one_pass(params, w, y))
        options = {"optimizer": adam, "epochs": 1, "batch_size": BATCH, "progress": False}
        omega = step.NOISE_SD**2 if method == "train" else 0.0
        return jax.block_until_ready(
            ccsgd.train(model.loss, params, w, (y,), omega=omega, **options).params
        )

    first, later = seconds(run), seconds(run)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024e-9
    return {"first_seconds": first, "later_seconds": later, "peak_GB": peak}


def run(quick: bool = False) -> None:
    records = []
    for inputs, rows in [(4, 2000)] if quick else [(4, 10**4), (4, 10**6)]:
        for method in METHODS[:1] if quick else METHODS:
            figures = in_new_process(measure, method, inputs, rows)
            records.append({"inputs": inputs, "rows": rows, "method": method, **figures})
            text = "  ".join(f"{name} {value:6.2f}" for name, value in figures.items())
            print(f"{inputs:3} inputs {rows:9,} rows  {method:15}{text}", flush=True)
    if not quick:
        timing.save("training", records)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small case")
    run(**vars(parser.parse_args()))
