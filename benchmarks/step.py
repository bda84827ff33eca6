"""Problem D: the time of one gradient, beside the textbook method and a plain gradient.

python -m benchmarks.step [--quick] [--only TEXT]
"""

import argparse
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import ccsgd_jax as ccsgd
from benchmarks import timing
from benchmarks.problems import init_network, network
from benchmarks.textbook import textbook_loss

NOISE_SD = 0.4


class Model(NamedTuple):
    loss: Callable[..., jax.Array]
    init: Callable[[], Any]
    input_shape: tuple[int, ...]
    controlled: bool = False


def _linear(theta: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((x @ theta - y) ** 2) / 2


def _poisson(theta: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    eta = x @ theta
    return jnp.mean(jnp.exp(eta) - y * eta)


def _convolutional(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    *kernels, head = params
    for kernel in kernels:
        layout = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, kernel.astype(x.dtype), (2, 2), "SAME", None, None, layout)
        x = jax.nn.silu(x)
    return jnp.mean((x.mean((1, 2)) @ head - y) ** 2)


def _init_convolutional() -> list[jax.Array]:
    rng, shapes = np.random.default_rng(0), [(3, 3, 3, 16), (3, 3, 16, 32), (32,)]
    return [jnp.float32(rng.normal(size=s) / np.prod(s[:-1] or s) ** 0.5) for s in shapes]


def perceptron(widths: tuple[int, ...], activation: Callable[..., jax.Array]) -> Model:
    def loss(layers: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean((network(layers, x, activation)[:, 0] - y) ** 2)

    exact = activation is jnp.sin and len(widths) == 3
    return Model(loss, lambda: init_network(jax.random.key(0), widths), widths[:1], not exact)


MODELS = {
    **{
        f"{loss.__name__[1:]} {d}": Model(
            loss, functools.partial(jnp.full, d, 0.5 / d**0.5, "float32"), (d,)
        )
        for loss in (_linear, _poisson)
        for d in (10, 200)
    },
    **{
        f"{name} {'-'.join(map(str, widths))}": perceptron(widths, activation)
        for widths in [(8, 32, 1), (32, 128, 128, 1), (256, 1024, 1024, 1)]
        for name, activation in {"sin": jnp.sin, "tanh": jnp.tanh, "silu": jax.nn.silu}.items()
    },
    "convolution 16x16x3": Model(_convolutional, _init_convolutional, (16, 16, 3), True),
}


def arguments(model: Model, batch: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(batch, *model.input_shape)), rng.poisson(1.0, batch)
    return model.init(), jnp.float32(x), jnp.float32(y), jax.random.key(0)


def gradient(loss: Callable[..., jax.Array]) -> Callable[..., Any]:
    return lambda params, x, y, key: jax.grad(loss)(params, x, y, key=key)


def gradients(model: Model, draws: int) -> dict[str, Callable[..., Any]]:
    growth = ccsgd.GrowthControl() if model.controlled else None
    rule = ccsgd.rules.MonteCarlo(draws)
    return {
        "plain": gradient(lambda params, x, y, key: model.loss(params, x, y)),
        "textbook": gradient(textbook_loss(model.loss, NOISE_SD, draws)),
        "ours": gradient(ccsgd.corrected_loss(model.loss, NOISE_SD**2, rule=rule, growth=growth)),
    }


def in_a_loop(gradient: Callable[..., Any], steps: int) -> Callable[..., Any]:
    """`steps` gradients in one compiled loop, on alternating batches so that none is hoisted."""

    def loop(params: Any, xs: jax.Array, y: jax.Array, keys: jax.Array) -> Any:
        def body(step: jax.Array, _: Any) -> Any:
            return gradient(params, xs[step % 2], y, keys[step])

        return lax.fori_loop(0, steps, body, params)

    return loop


def measure(name: str, batch: int, draws: int) -> dict[str, Any]:
    """Seconds for a gradient: as a call of its own, and as a step of a compiled loop."""
    functions, (params, x, y, key) = gradients(MODELS[name], draws), arguments(MODELS[name], batch)
    calls = timing.compare(functions, params, x, y, key)
    row = {"model": name, "batch": batch, "draws": draws}
    row |= {method: {**time._asdict(), "in_loop": time.seconds} for method, time in calls.items()}
    # In a loop, XLA's CPU convolutions are so slow that they would hide everything else.
    if MODELS[name].loss is not _convolutional:
        steps = int(np.clip(0.02 / calls["ours"].seconds, 3, 300))
        loops = {method: in_a_loop(function, steps) for method, function in functions.items()}
        data = params, jnp.stack([x, -x]), y, jax.random.split(key, steps)
        for method, time in timing.compare(loops, *data).items():
            row[method]["in_loop"] = time.seconds / steps
    return row


def ratios(row: dict[str, Any]) -> dict[str, float]:
    plain, textbook, ours = row["plain"], row["textbook"], row["ours"]
    return {
        "speed-up, call": textbook["seconds"] / ours["seconds"],
        "speed-up, loop": textbook["in_loop"] / ours["in_loop"],
        "/plain, call": ours["seconds"] / plain["seconds"] / row["draws"],
        "/plain, loop": ours["in_loop"] / plain["in_loop"] / row["draws"],
        "memory/plain": ours["peak_bytes"] / plain["peak_bytes"] / row["draws"],
        "compile/plain": ours["compile_seconds"] / plain["compile_seconds"],
    }


def run(quick: bool = False, only: str = "") -> None:
    names = ["poisson 10"] if quick else [name for name in MODELS if re.search(only, name)]
    sizes = [(64, 1)] if quick else list(itertools.product((64, 1024), (1, 4)))
    rows: list[dict[str, Any]] = []
    for name, (batch, draws) in itertools.product(names, sizes):
        rows.append(row := measure(name, batch, draws))
        if len(rows) == 1:
            print(f"{'model':22} batch draws        µs" + "".join(f"{k:>16}" for k in ratios(row)))
        figures = "".join(f"{value:16.2f}" for value in ratios(row).values())
        print(
            f"{name:22}{batch:6}{draws:6}{row['ours']['in_loop'] * 1e6:10,.0f}{figures}", flush=True
        )
    for label, summary in {
        "geometric mean": timing.geometric_mean,
        "least": min,
        "most": max,
    }.items():
        columns = zip(*(ratios(row).values() for row in rows), strict=True)
        print(f"{label:44}" + "".join(f"{summary(column):16.2f}" for column in columns))
    if not quick and not only:
        timing.save("step", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small case")
    parser.add_argument("--only", default="", help="a regular expression for the models' names")
    run(**vars(parser.parse_args()))
