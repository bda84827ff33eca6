"""The step's time through each interface, law and rule, and how it scales.

python -m benchmarks.interfaces [--quick] [--only PART]
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import ccsgd_jax as ccsgd
from benchmarks import step, timing
from ccsgd_jax import noise, rules

Case = tuple[str, dict[str, Callable[..., Any]], tuple[Any, ...]]
OMEGA = step.NOISE_SD**2


def _growth(model: step.Model) -> ccsgd.GrowthControl | None:
    return ccsgd.GrowthControl() if model.controlled else None


def _gradient(model: step.Model, omega: Any, rule: rules.Rule | None) -> Callable[..., Any]:
    return step.gradient(ccsgd.corrected_loss(model.loss, omega, rule=rule, growth=_growth(model)))


def _loops(model: step.Model, steps: int) -> dict[str, Callable[..., Any]]:
    """The same Adam steps, through `corrected_loss` and through the chain."""
    adam, rule = optax.adam(1e-4), rules.MonteCarlo(1)
    gradient = _gradient(model, OMEGA, rule)
    correction = ccsgd.complex_correction(OMEGA, rule=rule, growth=_growth(model))
    chain = optax.chain(correction, adam)

    def loop(opt: optax.GradientTransformationExtraArgs) -> Callable[..., Any]:
        def run(params: Any, x: jax.Array, y: jax.Array, key: jax.Array) -> Any:
            def advance(carry: Any, seed: jax.Array) -> tuple[Any, None]:
                params, state = carry
                given = None if opt is chain else gradient(params, x, y, seed)
                batch = {"loss_fn": model.loss, "inputs": x, "args": (y,)}
                updates, state = opt.update(given, state, params, **batch)
                return (optax.apply_updates(params, updates), state), None

            return jax.lax.scan(advance, (params, opt.init(params)), jnp.arange(steps))[0]

        return run

    return {"corrected_loss": loop(adam), "chain": loop(chain)}


def chain_cases() -> Iterator[Case]:
    for name, batch, steps in [
        ("poisson 10", 64, 1000),
        ("poisson 200", 1024, 100),
        ("silu 8-32-1", 64, 300),
        ("tanh 32-128-128-1", 1024, 10),
        ("silu 256-1024-1024-1", 64, 20),
    ]:
        model = step.MODELS[name]
        yield (
            f"{name}, batch {batch}, {steps} steps",
            _loops(model, steps),
            step.arguments(model, batch),
        )


def _variants(name: str, variants: dict[str, tuple[Any, rules.Rule | None]]) -> Iterator[Case]:
    model = step.MODELS[name]
    peers = step.gradients(model, draws=1)
    ours = {label: _gradient(model, *variant) for label, variant in variants.items()}
    for batch in (64, 4096):
        functions = {"plain": peers["plain"], "textbook": peers["textbook"], **ours}
        yield f"{name}, batch {batch}", functions, step.arguments(model, batch)


def law_cases() -> Iterator[Case]:
    laws = {
        "variance": OMEGA,
        "covariance": OMEGA * (jnp.eye(10) + 1) / 2,
        "Uniform": noise.Uniform(0.5),
        "TwoPoint": noise.TwoPoint(0.4),
        "Triangular": noise.Triangular(0.5),
        "DiscreteUniform": noise.DiscreteUniform(0.5, levels=4),
        "Binomial": noise.Binomial(0.5, trials=3),
        "ThreePoint": noise.ThreePoint(0.5, p_zero=0.3),
        "Epanechnikov": noise.Epanechnikov(0.5),
        "sum": noise.Uniform(0.5) + noise.Gaussian(OMEGA),
    }
    yield from _variants("poisson 10", {name: (law, None) for name, law in laws.items()})
    moments = {"Laplace": noise.Laplace(0.3), "Gamma": noise.Gamma(0.3)}
    yield from _variants("linear 200", {name: (law, None) for name, law in moments.items()})


def rule_cases() -> Iterator[Case]:
    random = [None, rules.MonteCarlo(1), rules.MonteCarlo(9), rules.SphericalRadial()]
    for name, options in {
        "linear 200": [rules.Exact()],
        "poisson 200": [*random, rules.SphericalRadial(5), rules.Gauss(8)],
        "sin 8-32-1": random,
    }.items():
        yield from _variants(name, {repr(rule): (OMEGA, rule) for rule in options})


def scaling_cases() -> Iterator[Case]:
    """A base case, then ten times its rows, inputs and draws."""
    for rows, inputs, draws in [(512, 200, 4), (5120, 200, 4), (512, 2000, 4), (512, 200, 40)]:
        model = step.perceptron((inputs, 64, 64, 1), jnp.tanh)
        functions = step.gradients(model, draws)
        del functions["textbook"]
        yield f"{rows} rows, {inputs} inputs, {draws} draws", functions, step.arguments(model, rows)


def _training_steps(model: step.Model) -> dict[str, Callable[..., Any]]:
    """One Adam step, plain and through the chain with its default rule."""
    adam = optax.adam(1e-3)
    chain = optax.chain(ccsgd.complex_correction(OMEGA, growth=_growth(model)), adam)

    def step_of(opt: optax.GradientTransformationExtraArgs) -> Callable[..., Any]:
        def run(params: Any, x: jax.Array, y: jax.Array, states: Any) -> Any:
            given = None if opt is chain else jax.grad(model.loss)(params, x, y)
            batch = {"loss_fn": model.loss, "inputs": x, "args": (y,)}
            updates, state = opt.update(
                given, states if opt is chain else states[1], params, **batch
            )
            return optax.apply_updates(params, updates), state

        return run

    return {"plain": step_of(adam), "chain": step_of(chain)}


def compile_cases() -> Iterator[Case]:
    names = ["linear 200", "poisson 200", "sin 8-32-1", "silu 32-128-128-1", "convolution 16x16x3"]
    models = {name: step.MODELS[name] for name in names}
    for depth in (10, 25, 50):
        models[f"tanh, {depth} layers"] = step.perceptron((32,) * (depth + 1) + (1,), jnp.tanh)
    for name, model in models.items():
        params, x, y, _ = step.arguments(model, 64)
        states = ccsgd.complex_correction(OMEGA).init(params), optax.adam(1e-3).init(params)
        yield name, _training_steps(model), (params, x, y, states)


PARTS = {
    "chain": chain_cases,
    "laws": law_cases,
    "rules": rule_cases,
    "scaling": scaling_cases,
    "compile": compile_cases,
}


def run(quick: bool = False, only: str | None = None) -> None:
    for part in [only] if only else ["chain"] if quick else PARTS:
        rows = []
        for case, functions, arguments in PARTS[part]():
            print(f"{case:48}{'compile s':>10}{'µs':>12}{'peak MB':>10}")
            for name, time in timing.compare(functions, *arguments, budget=1.5).items():
                rows.append({"case": case, "name": name, **time._asdict()})
                figures = f"{time.compile_seconds:10.2f}{time.seconds * 1e6:12,.0f}"
                print(f"  {name:46}{figures}{time.peak_bytes / 1e6:10.2f}", flush=True)
            if quick:
                return
        timing.save(part, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small case")
    parser.add_argument("--only", choices=PARTS)
    run(**vars(parser.parse_args()))
