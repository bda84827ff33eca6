"""The bare chain with `GrowthControl()` against naive training, with no held-out rows.

python -m benchmarks.chain [--parts real long sharp grid time] [--seeds 0 1 2] [--report]

Each part replaces its own rows in results/bare_chain.json. `--report` only prints them.
"""

import argparse
import functools
import itertools
import json
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import ccsgd_jax as ccsgd
from benchmarks import networks_grid as grid
from benchmarks import problems, real_data, timing

BATCH, EPOCHS, NOISE_SDS = 128, 60, (0.3, 0.5, 0.7)
NETWORK_RATE, SHARP_RATE = 3e-3, 0.03
GIVING_WAY, HOLDING = ccsgd.GrowthControl(), ccsgd.GrowthControl(gives_way=False)
METHODS = ["chain", "corrected_loss", "gives_way=False"]
network_loss = grid.loss_of("SiLU")


def sigmoid_loss(layers, x, y):
    return optax.sigmoid_binary_cross_entropy(problems.network(layers, x, jnp.tanh)[:, 0], y)


def _stepper(loss_fn, method, variance, rate, seed):
    """The optimiser and its step, as a user would write them."""
    links = [optax.adam(rate), ccsgd.polyak_average()]
    if method in ("chain", "gives_way=False"):
        growth = GIVING_WAY if method == "chain" else HOLDING
        links.insert(
            0, ccsgd.complex_correction(variance, loss_fn=loss_fn, key=seed, growth=growth)
        )
    optimizer = optax.chain(*links)

    def step(layers, state, x, y, number):
        gradient = None
        if method == "naive":
            gradient = jax.grad(lambda p: loss_fn(p, x, y).mean())(layers)
        elif method == "corrected_loss":
            loss = ccsgd.corrected_loss(loss_fn, variance, growth=GIVING_WAY)
            gradient = jax.grad(loss)(layers, x, y, key=jnp.array([seed, number]))
        updates, state = optimizer.update(gradient, state, layers, inputs=x, args=(y,))
        return optax.apply_updates(layers, updates), state

    return optimizer, step


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fit(loss_fn, method, start, data, batches, variance, rate, seed):
    optimizer, step = _stepper(loss_fn, method, variance, rate, seed)

    def advance(carry, batch):
        rows, number = batch
        return step(*carry, data.noisy[rows], data.response[rows], number), None

    numbered = batches, jnp.arange(len(batches))
    last, state = lax.scan(advance, (start, optimizer.init(start)), numbered)[0]
    iterates = {"average": ccsgd.averaged_params(state), "last": last}
    found = {
        k: loss_fn(p, data.test_inputs, data.test_response).mean() for k, p in iterates.items()
    }
    return found | ({"applied": ccsgd.diagnostics(state).applied} if method == "chain" else {})


def _compare(loss_fn, data, hidden, noise_sd, epochs, rate, seed) -> dict:
    """Each method's clean test loss, from one start and on the same batches."""
    random, rows = np.random.default_rng(seed), len(data.noisy)
    order = [random.permutation(rows)[: rows // BATCH * BATCH] for _ in range(epochs)]
    widths = [data.noisy.shape[1], *hidden, data.outputs]
    start = problems.init_network(jax.random.key(seed), widths)
    run = start, data, np.reshape(order, (-1, BATCH)), noise_sd**2, rate, seed
    # The control that never gives way is there for contrast, so one seed is enough.
    methods = ["naive", *(METHODS if seed == 0 else METHODS[:2])]
    scores = {method: jax.tree.map(float, _fit(loss_fn, method, *run)) for method in methods}
    return {"noise_sd": noise_sd, "epochs": epochs, "seed": seed, **scores}


def _on_real_data(name: str, noise_sd: float, epochs: int, seed: int) -> dict:
    data = real_data.split(name, noise_sd, seed)
    return _compare(network_loss, data, (64, 64), noise_sd, epochs, NETWORK_RATE, seed)


def real(seeds: list[int]) -> Iterator[dict]:
    names = real_data.REGRESSION + real_data.CLASSIFICATION
    for name, noise_sd, seed in itertools.product(names, NOISE_SDS, seeds):
        yield {"case": name, **_on_real_data(name, noise_sd, EPOCHS, seed)}


def long(seeds: list[int]) -> Iterator[dict]:
    for (name, epochs), seed in itertools.product([("concrete", 3000), ("randhie", 300)], seeds):
        yield {"case": f"{name}, {epochs:,} epochs", **_on_real_data(name, 0.7, epochs, seed)}


def _sharp_classes(classes: int, sharpness: float, noise_sd: float, seed: int) -> real_data.Split:
    """Normal points in the plane, with logits that point in evenly spaced directions."""
    random, angles = np.random.default_rng(seed), 2 * np.pi * np.arange(classes) / classes
    z = random.normal(size=(32_000, 2)).astype("f4")
    logits = sharpness * z @ [np.cos(angles), np.sin(angles)]
    y = np.argmax(logits + random.gumbel(size=logits.shape), 1)
    (clean, test), (response, test_response) = np.split(z, [12_000]), np.split(y, [12_000])
    noisy = clean + noise_sd * random.normal(size=clean.shape).astype("f4")
    return real_data.Split(
        clean, noisy, response, test, test_response, classes if classes > 2 else 1
    )


def sharp(seeds: list[int]) -> Iterator[dict]:
    models = {
        "linear softmax, 3 classes": (network_loss, 3, (), SHARP_RATE),
        "SiLU network, 10 classes": (network_loss, 10, (32, 32), NETWORK_RATE),
        "logistic regression": (sigmoid_loss, 2, (), SHARP_RATE),
        "tanh network, 2 classes": (sigmoid_loss, 2, (32,), NETWORK_RATE),
    }
    settings = [(4, 0.5), (6, 0.3), (10, 0.5), (30, 0.1)]
    for name, (sharpness, noise_sd), seed in itertools.product(models, settings, seeds):
        loss_fn, classes, hidden, rate = models[name]
        data = _sharp_classes(classes, sharpness, noise_sd, seed)
        scores = _compare(loss_fn, data, hidden, noise_sd, 30, rate, seed)
        yield {"case": name, "sharpness": sharpness, **scores}


def one_pass_grid(seeds: list[int]) -> Iterator[dict]:
    """Grid C's cells of 200,000 rows, on its own two seeds."""
    for cell, seed in itertools.product(grid.SYNTHETIC, seeds[:2]):
        if cell.epochs == 1:
            scores = grid.run_chain(cell, grid.make_data(cell, seed), seed)
            case = " ".join(map(str, cell[1:5]))
            yield {"case": case, "seed": seed, **{k: v[0] for k, v in scores.items()}}


def step_times(_: list[int]) -> Iterator[dict]:
    for widths in [
        (4, 32, 1),
        (8, 64, 64, 1),
        (16, 64, 64, 10),
        (32, 256, 256, 1),
        (32, 256, 256, 10),
    ]:
        start = problems.init_network(jax.random.key(0), widths)
        x = jax.random.normal(jax.random.key(1), (BATCH, widths[0]))
        y = x[:, 0] if widths[-1] == 1 else jnp.arange(BATCH) % widths[-1]

        def one_step(method, layers, x, y):
            optimizer, step = _stepper(network_loss, method, 0.25, NETWORK_RATE, 0)
            return step(layers, optimizer.init(layers), x, y, 0)[0]

        steps = {name: functools.partial(one_step, name) for name in ("chain", "gives_way=False")}
        times = timing.compare(steps, start, x, y, budget=2.0)
        yield {"case": "-".join(map(str, widths)), **{k: t.seconds for k, t in times.items()}}


PARTS = {"real": real, "long": long, "sharp": sharp, "grid": one_pass_grid, "time": step_times}


def report(rows: list[dict]) -> None:
    cells = []
    for (part, case), group in itertools.groupby(rows, lambda row: (row["part"], row["case"])):
        runs = list(group)
        if part == "grid":
            cells.append(sum(r["chain"] for r in runs) / sum(r["naive chain"] for r in runs))
        elif part == "time":
            ours, held = runs[0]["chain"], runs[0]["gives_way=False"]
            print(f"| {case} | {1e6 * held:.0f} | {1e6 * ours:.0f} | {ours / held:.2f} |")
        else:
            columns = [f"{np.mean([run['chain']['applied'] for run in runs]):.2f}"]
            for method in METHODS:
                average, last = (
                    [run[method][iterate] / run["naive"][iterate] for run in runs if method in run]
                    for iterate in ("average", "last")
                )
                figures = timing.geometric_mean(average), np.max(average), np.max(last)
                columns.append(" / ".join(f"{figure:,.2f}" for figure in figures))
            print(f"| {case} |", " | ".join(columns), "|")
    if cells:
        print(f"grid C: {timing.geometric_mean(cells):.3f} of naive; worst cell {max(cells):.2f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--report", action="store_true")
    options = parser.parse_args(argv)
    path = timing.RESULTS / "bare_chain.json"
    rows = json.loads(path.read_text())["rows"] if path.exists() else []
    for part in [] if options.report else options.parts:
        rows = [row for row in rows if row["part"] != part]
        rows += [{"part": part, **row} for row in PARTS[part](options.seeds)]
        timing.save("bare_chain", rows)
    report(rows)


if __name__ == "__main__":
    main()
