"""The cost of drawing each law's partner V, against a Gaussian draw."""

import argparse
import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax import noise
from ccsgd_jax._numerics._keys import as_key

SAMPLERS = {
    "jax.random.normal": jax.random.normal,
    "Gaussian": noise.Gaussian(std=0.5).sample_partner,
    "Uniform": noise.Uniform(0.5).sample_partner,
    "TwoPoint": noise.TwoPoint(0.5).sample_partner,
    "Triangular": noise.Triangular(0.5).sample_partner,
    "DiscreteUniform": noise.DiscreteUniform(0.5, 8).sample_partner,
    "Binomial": noise.Binomial(0.5, 4).sample_partner,
    "ThreePoint": noise.ThreePoint(0.5, 0.4).sample_partner,
    "Epanechnikov": noise.Epanechnikov(0.5).sample_partner,
    "Table": noise.Table([-2, -1, 0, 1, 2], [0.15, 0.22, 0.26, 0.22, 0.15]).sample_partner,
    "FromMGF": noise.FromMGF(lambda s: np.cosh(s) * np.exp(s**2 / 2)).sample_partner,
}
# The generator that the correction uses, and the one that `jax.random.key` gives.
GENERATORS = {"ccsgd": as_key, "jax": jax.random.key}


def in_a_loop(sampler, shape, steps):
    """Draws at every step of a compiled loop, as training does."""

    def step(total, key):
        return total + sampler(key, shape), None

    return jax.jit(
        lambda key: jax.lax.scan(step, jnp.zeros(shape), jax.random.split(key, steps))[0]
    )


def measure(key, shape, draws, rounds):
    """Interleaves the samplers, and takes each one's median time."""
    steps = max(draws // int(np.prod(shape)), 2)
    programs, compile_times = {}, {}
    for name, sampler in SAMPLERS.items():
        start = time.perf_counter()
        programs[name] = in_a_loop(sampler, shape, steps).lower(key).compile()
        compile_times[name] = time.perf_counter() - start
    times = {name: [] for name in programs}
    for _ in range(rounds):
        for name, program in programs.items():
            start = time.perf_counter()
            program(key).block_until_ready()
            times[name].append((time.perf_counter() - start) / (steps * np.prod(shape)))
    normal = np.median(times["jax.random.normal"])
    return {
        name: {
            "ns_per_draw": round(np.median(times[name]) * 1e9, 2),
            "ratio_to_normal": round(np.median(times[name]) / normal, 2),
            "compile_seconds": round(compile_times[name], 3),
        }
        for name in programs
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small shape and one generator")
    parser.add_argument("--output", type=Path, help="default: benchmarks/results, or none if quick")
    options = parser.parse_args(argv)
    shapes = [(64, 10)] if options.quick else [(64, 10), (1024, 200)]
    draws, rounds = (10**5, 3) if options.quick else (2 * 10**6, 11)
    results = {"jax": jax.__version__}
    for generator in ["ccsgd"] if options.quick else GENERATORS:
        for shape in shapes:
            title = f"{generator} key, {shape[0]} x {shape[1]}"
            results[title] = measure(GENERATORS[generator](0), shape, draws, rounds)
            print(title)
            for name, row in results[title].items():
                print("  {:18} {:6.2f} ns {:5.2f}x  compile {:.2f} s".format(name, *row.values()))
    output = options.output or (None if options.quick else Path(__file__).parent / "results")
    if output:
        output.mkdir(parents=True, exist_ok=True)
        (output / "draws.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
