"""Grid C: the cells, their data, and the methods that are compared on them."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import ccsgd_jax as ccsgd
from benchmarks import baselines, problems
from benchmarks.plain_training import CHECKS, LONGER, calibrated, stopped_fits

ACTIVATIONS = {
    "sin": jnp.sin,
    "tanh": jnp.tanh,
    "SiLU": jax.nn.silu,
    "GELU": jax.nn.gelu,
    "ReLU": jax.nn.relu,
}
RATE, BATCH, WIDTH = 5e-3, 50, 32
OPTIMIZER = optax.adam(RATE)
TEST_ROWS = 4000
DECAYS = (0.0, 0.03, 0.1, 0.3)  # AdamW's


class Cell(NamedTuple):
    """`data` is "B" for problem B's function, or the name of a scikit-learn set."""

    data: str
    activation: str
    depth: int
    inputs: int
    noise_sd: float
    rows: int
    epochs: int


SYNTHETIC = [
    Cell("B", activation, depth, *noise, *size)
    for activation, depth, noise, size in itertools.product(
        ACTIVATIONS, (1, 3), [(4, 0.4), (4, 0.7), (32, 0.4)], [(5000, 40), (200_000, 1)]
    )
]
REAL = [
    Cell(data, activation, 1, inputs, noise_sd, rows, 40)
    for data, inputs, rows in [("digits", 64, 1200), ("breast_cancer", 30, 380)]
    for activation in ("tanh", "SiLU")
    for noise_sd in (0.4, 0.7)
]


class Data(NamedTuple):
    start: problems.Layers
    noisy: np.ndarray
    response: np.ndarray
    test_inputs: np.ndarray
    test_response: np.ndarray


def make_data(cell: Cell, seed: int) -> Data:
    keys = jax.random.split(jax.random.key(seed), 3)
    if cell.data == "B":
        _, noisy, response = _b_rows(keys[0], cell.rows, cell.inputs, cell.noise_sd)
        test = _b_rows(keys[1], TEST_ROWS, cell.inputs, 0.0).clean
        outputs, rest = 1, (noisy, response, test, problems.b_function(test))
    else:
        from sklearn import datasets

        x, labels = getattr(datasets, f"load_{cell.data}")(return_X_y=True)
        # Pixels share one scale, since some are nearly always blank.
        x = (x - x.mean(0)) / (x.var(0).mean() ** 0.5 if cell.data == "digits" else x.std(0))
        random = np.random.default_rng(seed)
        train, test = np.split(random.permutation(len(x)), [cell.rows])
        noisy = x[train] + cell.noise_sd * random.normal(size=x[train].shape)
        outputs, rest = labels.max() + 1, (noisy, labels[train], x[test], labels[test])
    start = problems.init_network(keys[2], [cell.inputs, *[WIDTH] * cell.depth, outputs])
    return Data(start, *(np.asarray(jnp.asarray(x)) for x in rest))


_b_rows = jax.jit(problems.b_rows, static_argnums=(1, 2))


def _row_losses(outputs, response):
    if outputs.shape[-1] == 1:
        return (outputs[..., 0] - response) ** 2
    return optax.softmax_cross_entropy_with_integer_labels(outputs, response)


@functools.cache
def loss_of(activation: str):
    return lambda layers, x, y: _row_losses(problems.network(layers, x, ACTIVATIONS[activation]), y)


def score(outputs, data: Data) -> list[float]:
    """The loss on clean test rows, which is the MSE against f; and for classes, the error rate."""
    loss = float(_row_losses(jnp.asarray(outputs), data.test_response).mean())
    if outputs.shape[-1] == 1:
        return [loss]
    return [loss, float(np.mean(np.argmax(outputs, -1) != data.test_response))]


def predict(cell: Cell, layers, data: Data):
    return problems.network(layers, data.test_inputs, ACTIVATIONS[cell.activation])


def run_train(cell: Cell, data: Data, seed: int) -> dict:
    result = ccsgd.train(
        loss_of(cell.activation),
        data.start,
        data.noisy,
        (data.response,),
        omega=cell.noise_sd**2,
        optimizer=OPTIMIZER,
        epochs=cell.epochs,
        batch_size=BATCH,
        key=seed,
        progress=False,
    )
    ends = {record.candidate: record.step for record in result.history}
    return {
        "train": score(predict(cell, result.params, data), data),
        "chosen": result.chosen,
        "steps": sum(ends.values()),
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def _one_pass(activation, corrected, layers, noisy, response, variance, seed):
    loss_fn = loss_of(activation)
    first = ccsgd.complex_correction(
        variance, loss_fn=loss_fn, key=seed, growth=ccsgd.GrowthControl()
    )
    chain = optax.chain(*[first] * corrected, OPTIMIZER, ccsgd.polyak_average())

    def step(carry, batch):
        (layers, state), (x, y) = carry, batch
        plain = None if corrected else jax.grad(lambda p: loss_fn(p, x, y).mean())(layers)
        updates, state = chain.update(plain, state, layers, inputs=x, args=(y,))
        return (optax.apply_updates(layers, updates), state), None

    batches = noisy.reshape(-1, BATCH, noisy.shape[-1]), response.reshape(-1, BATCH)
    return ccsgd.averaged_params(lax.scan(step, (layers, chain.init(layers)), batches)[0][1])


def run_chain(cell: Cell, data: Data, seed: int) -> dict:
    """The bare chain with `GrowthControl()`, and without correction: one pass, and no selection."""
    scores = {}
    for name, corrected in {"chain": True, "naive chain": False}.items():
        layers = _one_pass(cell.activation, corrected, *data[:3], cell.noise_sd**2, seed)
        scores[name] = score(predict(cell, layers, data), data)
    return scores


def run_regularised(cell: Cell, data: Data, seed: int) -> dict:
    """Naive training and regression calibration, with each weight decay and at both lengths."""
    inputs = {"weight decay": data.noisy, "calibration": calibrated(data.noisy, cell.noise_sd**2)}
    options = {"rate": RATE, "epochs": cell.epochs, "batch": BATCH, "seed": seed}
    scores = {}
    for (name, x), decay in itertools.product(inputs.items(), DECAYS):
        fits = stopped_fits(
            loss_of(cell.activation), data.start, x, data.response, decay=decay, **options
        )
        for suffix, layers in zip(("", ", longer"), fits, strict=True):
            scores[f"{name}, {decay}{suffix}"] = score(predict(cell, layers, data), data)
    return scores


@functools.partial(jax.jit, static_argnums=0)
def _with_more_noise(activation, state, batches, held_out, test_inputs, noise_sd, key):
    """Trains at each SIMEX level; returns the states, held-out losses and test outputs."""
    loss_fn = loss_of(activation)

    def loss(layers, x, y, level, key):
        return loss_fn(layers, baselines.add_noise(key, x, noise_sd, level), y).mean()

    def at_level(state, level):
        def step(carry, batch):
            layers, state = carry
            gradient = jax.grad(loss)(layers, *batch[:2], level, batch[2])
            updates, state = _AVERAGED.update(gradient, state, layers)
            return (optax.apply_updates(layers, updates), state), None

        state = lax.scan(step, state, (*batches, jax.random.split(key, len(batches[0]))))[0]
        layers = ccsgd.averaged_params(state[1])
        outputs = problems.network(layers, test_inputs, ACTIVATIONS[activation])
        return state, loss(layers, *held_out, level, jax.random.key(0)), outputs

    return jax.vmap(at_level)(state, baselines.SIMEX_LEVELS)


_AVERAGED = optax.chain(OPTIMIZER, ccsgd.polyak_average(power=2))  # as in `train`


def run_baselines(cell: Cell, data: Data, seed: int) -> dict:
    """Naive training and SIMEX, with `train`'s optimiser, averaging and share of held-out rows.

    SIMEX has fresh noise at each step. Its levels stop early each on its own, or all together.
    """
    random, held = np.random.default_rng(seed), min(cell.rows // 10, 10_000)
    noisy, response = data.noisy[held:], data.response[held:]
    steps = -(-cell.epochs * len(noisy) // (BATCH * CHECKS))
    order = np.concatenate([random.permutation(len(noisy)) for _ in range(LONGER * cell.epochs)])
    held_out = [np.resize(x[:held], (10_000, *x.shape[1:])) for x in (data.noisy, data.response)]
    levels = range(len(baselines.SIMEX_LEVELS))
    state = jax.tree.map(
        lambda x: np.stack([x for _ in levels]), (data.start, _AVERAGED.init(data.start))
    )
    losses, outputs, scores = [], [], {}
    for number, rows in enumerate(np.resize(order, (LONGER * CHECKS, steps, BATCH)), start=1):
        key, batches = jax.random.key(1000 * seed + number), (noisy[rows], response[rows])
        state, loss, output = _with_more_noise(
            cell.activation, state, batches, held_out, data.test_inputs, cell.noise_sd, key
        )
        losses.append(loss)
        outputs.append(output)
        if suffix := {CHECKS: " ", LONGER * CHECKS: ", longer"}.get(number):
            suffix, best, table = suffix.strip(), np.argmin(losses, 0), np.array(outputs)
            scores["naive" + suffix] = score(table[best[0], 0], data)
            stops = {"apart": table[best, levels], "together": table[np.sum(losses, 1).argmin()]}
            for stop, fits in stops.items():
                for name, estimate in baselines.simex_estimates(fits)[0].items():
                    scores[f"{name}, stopped {stop}{suffix}"] = score(estimate, data)
    return scores
