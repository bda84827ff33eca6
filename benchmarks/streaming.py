"""The coverage and the cost of streaming confidence intervals.

python -m benchmarks.streaming [--quick] [--only poisson a timing]
"""

import argparse
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import ccsgd_jax as ccsgd
from benchmarks import problems
from benchmarks.timing import RESULTS, compare
from ccsgd_jax.streaming import intervals, plug_in, random_scaling

CHUNK = 100
POISSON_TRUTH, POISSON_OMEGA = np.array([0.5, 0.5, -0.5, 0.3]), 0.25


def poisson_loss(params, inputs, counts):
    return ccsgd.losses.poisson(params[0] + inputs @ params[1:], counts)


def poisson_rows(key, rows):
    clean_key, noise_key, count_key = jax.random.split(key, 3)
    z = jax.random.uniform(clean_key, (rows, 3), minval=-problems.ROOT_3, maxval=problems.ROOT_3)
    counts = jax.random.poisson(count_key, jnp.exp(POISSON_TRUTH[0] + z @ POISSON_TRUTH[1:]))
    return problems.Rows(z, z + POISSON_OMEGA**0.5 * jax.random.normal(noise_key, z.shape), counts)


# Rows, loss, Ω, θ*, and the first step.
PROBLEMS = {
    "Poisson": (poisson_rows, poisson_loss, POISSON_OMEGA, POISSON_TRUTH, 0.005),
    "A": (problems.a_rows, problems.a_loss, problems.A_OMEGA, problems.A_TRUTH, 0.02),
}
BATCH_SIZE = 2
_plain = functools.partial(plug_in, power=0, burn_in=2000)
_scaling = functools.partial(random_scaling, burn_in=2000)
# The optimiser, γ, α, the number of updates, and any factor on the steps.
_SHARED = {
    "plug_in, α = 1": (plug_in, 1000, 1.0, 10_000),
    "plug_in, α = 0.7": (plug_in, 1000, 0.7, 10_000),
    "plug_in, α = 1, power=0": (_plain, 1000, 1.0, 10_000),
    "plug_in, α = 0.7, power=0": (_plain, 1000, 0.7, 10_000),
    "random_scaling, α = 0.55": (_scaling, 20_000, 0.55, 40_000),
}
OPTIMIZERS = {
    "A": _SHARED,
    # At α = 0.55 the steps stay long, which biases the average of a loss that is not quadratic.
    "Poisson": _SHARED
    | {
        "plug_in, α = 0.55, power=0": (_plain, 20_000, 0.55, 40_000),
        "random_scaling, α = 2/3": (_scaling, 3000, 2 / 3, 100_000),
        "random_scaling, α = 2/3, long steps": (_scaling, 20_000, 2 / 3, 12_000, 3),
    },
}


def advance(optimizer, carry, batches):
    def step(carry, rows):
        params, state = carry
        updates, state = optimizer.update(
            None, state, params, inputs=rows.noisy, args=(rows.response,)
        )
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, carry, batches)[0]


def batches_of(draw_rows, key, count):
    rows = draw_rows(key, count * BATCH_SIZE)
    return jax.tree.map(lambda x: x.reshape(count, BATCH_SIZE, *x.shape[1:]), rows)


def coverage_of(problem, runs, make, gamma, alpha, updates, stretch=1):
    draw_rows, loss_fn, omega, truth, first_step = PROBLEMS[problem]

    def run(key):
        rows_key, key = jax.random.split(key)
        c = stretch * first_step * gamma**alpha
        optimizer = make(omega, c, gamma, alpha, loss_fn=loss_fn, key=key)

        def chunk(carry, key):
            return advance(optimizer, carry, batches_of(draw_rows, key, CHUNK)), None

        start = jnp.zeros(len(truth))
        keys = jax.random.split(rows_key, updates // CHUNK)
        return jax.lax.scan(chunk, (start, optimizer.init(start)), keys)[0][1]

    keys = jax.random.split(jax.random.key(0), runs)
    states = jax.device_get(jax.jit(lambda keys: jax.lax.map(run, keys, batch_size=250))(keys))
    summary = {}
    for of in ("average", "last") if hasattr(states, "last") else ("average",):
        ends = []
        for i in range(runs):
            try:
                result = intervals(jax.tree.map(lambda x, i=i: x[i], states), of=of)
                ends.append([result.lower, result.upper])
            except ValueError:  # A refusal counts as a miss.
                ends.append(np.full((2, len(truth)), np.nan))
        lower, upper = np.moveaxis(np.array(ends, float), 1, 0)
        summary[of] = {
            "coverage": np.mean((lower < truth) & (truth < upper), axis=0).tolist(),
            "mean_width": np.nanmean(upper - lower),
            "refused": int(np.isnan(lower[:, 0]).sum()),
        }
    return summary


def coverage(problem, quick):
    runs, cells = 10 if quick else 1000, list(OPTIMIZERS[problem].items())
    return {"runs": runs} | {
        name: coverage_of(problem, runs, *cell)
        for name, cell in tqdm(cells[:1] if quick else cells)
    }


def timing(quick):
    """Microseconds for one update of a linear regression on 64 rows, by number of parameters."""

    def loss_fn(params, inputs, response):
        return ccsgd.losses.squared_error(inputs @ params, response)

    optimizers = {
        "corrected SGD": optax.chain(
            ccsgd.complex_correction(0.1, loss_fn=loss_fn),
            optax.sgd(ccsgd.schedules.inverse_time(1, 1000)),
        ),
        "plug_in": plug_in(0.1, 1, 1000, loss_fn=loss_fn),
        "random_scaling": random_scaling(0.1, 0.01, 1000, loss_fn=loss_fn),
    }
    result = {}
    for size in (4,) if quick else (10, 100, 1000):
        updates = 20_000 // size
        w = jax.random.normal(jax.random.key(0), (updates, 64, size))
        batches, start = problems.Rows(None, w, w[..., 0]), jnp.zeros(size)
        calls = {
            name: lambda start, batches, o=o: advance(o, (start, o.init(start)), batches)
            for name, o in optimizers.items()
        }
        times = compare(calls, start, batches)
        result[size] = {name: time.seconds / updates * 1e6 for name, time in times.items()}
    return result


def main(argv=None):
    stages = {name.lower(): functools.partial(coverage, name) for name in PROBLEMS}
    stages["timing"] = timing
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few short runs")
    parser.add_argument("--only", nargs="+", choices=stages, default=list(stages))
    parser.add_argument("--output", type=Path, help="default: benchmarks/results, or none if quick")
    options = parser.parse_args(argv)
    output = options.output or (None if options.quick else RESULTS)
    for name in options.only:
        text = json.dumps(stages[name](options.quick), indent=1, ensure_ascii=False)
        print(text)
        if output:
            output.mkdir(parents=True, exist_ok=True)
            (output / f"streaming_{name}.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
