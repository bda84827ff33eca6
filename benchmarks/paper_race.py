"""Paired training runs: every method sees the same stream of fresh rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike
from tqdm import tqdm

import ccsgd_jax as ccsgd
from benchmarks import baselines
from benchmarks.problems import Rows
from benchmarks.textbook import textbook_loss
from benchmarks.timing import compare

CHUNK = 100  # updates between two looks at a run

Objective = Callable[[Any, Rows, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    rows: Callable[[jax.Array, int], Rows]
    init: Callable[[jax.Array], Any]
    loss_fn: Callable[..., jax.Array]
    factor: np.ndarray  # L, with Ω = L Lᵀ
    batch_size: int

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def batches(self, key: jax.Array, count: int) -> Rows:
        rows = self.rows(key, count * self.batch_size)
        return jax.tree.map(lambda x: x.reshape(count, self.batch_size, *x.shape[1:]), rows)


class Method(NamedTuple):
    """`gradient(key)` emits the gradient, and `optimizer(*setting)` follows it in the chain."""

    gradient: Callable[[jax.Array], optax.GradientTransformationExtraArgs]
    optimizer: Callable[..., optax.GradientTransformation]
    setting: ArrayLike  # one vector for all runs, or one for each
    simex: bool = False  # whether it trains one model for each noise level, stacked

    def chain(self, key: jax.Array, setting: jax.Array) -> optax.GradientTransformationExtraArgs:
        return optax.chain(self.gradient(key), self.optimizer(*setting), ccsgd.polyak_average())

    def start(self, params: Any, key: jax.Array, setting: jax.Array) -> tuple:
        if self.simex:
            params = jax.tree.map(lambda x: jnp.stack([x] * len(baselines.SIMEX_LEVELS)), params)
        return params, self.chain(key, setting).init(params)


class Path(NamedTuple):
    """Parameters, with checkpoints and runs on the first two axes."""

    last: Any
    average: Any


@functools.cache
def baseline_objectives(problem: Problem, draws: int = 1) -> dict[str, Objective]:
    """What each rival minimises. SIMEX and the textbook method take `draws` draws for each row."""

    def plain(params, inputs, rows):
        return jnp.mean(problem.loss_fn(params, inputs, rows.response))

    def simex(stacked_params, rows, key):
        # The levels share their draws, which steadies the extrapolation.
        copies = jnp.broadcast_to(rows.noisy, (draws, *rows.noisy.shape))

        def at_level(params, level):
            return plain(params, baselines.add_noise(key, copies, problem.factor, level), rows)

        return jax.vmap(at_level)(stacked_params, baselines.SIMEX_LEVELS).sum()

    calibrate = baselines.calibration(problem.rows(jax.random.key(99), 10**5).noisy, problem.factor)
    second_order = baselines.second_order_loss(problem.loss_fn, problem.factor)
    textbook = textbook_loss(problem.loss_fn, problem.factor, draws)
    return {
        "clean inputs": lambda params, rows, key: plain(params, rows.clean, rows),
        "naive": lambda params, rows, key: plain(params, rows.noisy, rows),
        "regression calibration": lambda params, rows, key: plain(
            params, calibrate(rows.noisy), rows
        ),
        "second-order": lambda params, rows, key: second_order(params, rows.noisy, rows.response),
        "textbook": lambda params, rows, key: textbook(params, rows.noisy, rows.response, key=key),
        "SIMEX": simex,
    }


@functools.cache
def gradient_of(objective: Objective) -> Callable:
    def make(key):
        def update(updates, count, params, *, rows, **unused):
            return jax.grad(objective)(params, rows, jax.random.fold_in(key, count)), count + 1

        return optax.GradientTransformationExtraArgs(lambda params: jnp.int32(0), update)

    return make


@functools.cache
def corrected_gradient(problem: Problem, **options: Any) -> Callable:
    omega = problem.factor @ problem.factor.T
    return lambda key: ccsgd.complex_correction(omega, loss_fn=problem.loss_fn, key=key, **options)


def _advance(method: Method) -> Callable:
    def advance(carry, batches, key, setting):
        optimizer = method.chain(key, setting)

        def step(carry, rows):
            params, state = carry
            updates, state = optimizer.update(
                None, state, params, inputs=rows.noisy, args=(rows.response,), rows=rows
            )
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, carry, batches)[0]

    return advance


@functools.cache
def _advance_runs(method: Method) -> Callable:
    return jax.jit(jax.vmap(_advance(method)))


@functools.partial(jax.jit, static_argnums=0)
def _chunk(problem: Problem, keys: jax.Array, index: int) -> Rows:
    return jax.vmap(lambda key: problem.batches(jax.random.fold_in(key, index), CHUNK))(keys)


def race(
    problem: Problem, methods: dict[str, Method], seeds: np.ndarray, checkpoints: np.ndarray
) -> dict[str, Path]:
    """Trains each method once for each seed. Checkpoints count updates, in multiples of CHUNK."""
    init_keys, data_keys, draw_keys = jax.vmap(lambda s: jax.random.split(jax.random.key(s), 3))(
        seeds
    ).T

    params = jax.vmap(problem.init)(init_keys)
    advance = {name: _advance_runs(m._replace(setting=None)) for name, m in methods.items()}
    settings, carries, paths = {}, {}, {name: [] for name in methods}
    for name, method in methods.items():
        settings[name] = jnp.ones((len(seeds), 1)) * jnp.asarray(method.setting)
        carries[name] = jax.vmap(method.start)(params, draw_keys, settings[name])
    for index in tqdm(
        range(checkpoints[-1] // CHUNK), unit_scale=CHUNK, unit="update", leave=False
    ):
        batches = _chunk(problem, data_keys, index)
        for name in methods:
            carries[name] = advance[name](carries[name], batches, draw_keys, settings[name])
            if (index + 1) * CHUNK in checkpoints:
                paths[name].append(Path(carries[name][0], ccsgd.averaged_params(carries[name][1])))
        jax.block_until_ready(carries)
    return {name: jax.tree.map(lambda *x: np.stack(x), *path) for name, path in paths.items()}


def time_runs(
    problem: Problem, methods: dict[str, Method], updates: int, quick: bool
) -> dict[str, dict[str, float]]:
    """The median seconds of one whole run on rows already in memory, interleaving the methods."""

    def run(name, params, batches, key, settings):
        method, setting = methods[name], settings[name]
        return _advance(method)(method.start(params, key, setting), batches, key, setting)

    key = jax.random.key(0)
    settings = {name: jnp.asarray(method.setting) for name, method in methods.items()}
    arguments = problem.init(key), problem.batches(key, updates), key, settings
    runs = {name: functools.partial(run, name) for name in methods}
    times = compare(runs, *arguments, budget=0 if quick else 10)
    return {name: {"compile": t.compile_seconds, "run": t.seconds} for name, t in times.items()}


def log_checkpoints(updates: float, count: int = 46) -> np.ndarray:
    return np.unique(np.round(np.geomspace(1, max(updates / CHUNK, 1), count)).astype(int)) * CHUNK


def ratio_of_means(ours: np.ndarray, theirs: np.ndarray) -> dict[str, float]:
    """The ratio over paired runs, with its delta-method standard error."""
    ratio = ours.mean() / theirs.mean()
    spread = np.std(ours - ratio * theirs, ddof=1) / theirs.mean()
    return {"ratio": float(ratio), "standard_error": float(spread / np.sqrt(len(ours)))}
