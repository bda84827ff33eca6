"""Interleaved timing of compiled functions, with compilation apart."""

import json
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

RESULTS = Path(__file__).parent / "results"


class Timing(NamedTuple):
    compile_seconds: float  # tracing included
    seconds: float
    peak_bytes: int  # XLA's account of arguments, results and temporaries


def compare(
    functions: Mapping[str, Callable[..., Any]], *arguments: Any, budget: float = 0.25
) -> dict[str, Timing]:
    """Times `jit(f)(*arguments)` for each function, in turns; the result is the median turn."""
    compiled, building = {}, {}
    for name, function in functions.items():
        start = time.perf_counter()
        compiled[name] = jax.jit(function).lower(*arguments).compile()
        building[name] = time.perf_counter() - start

    def run(name: str, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(compiled[name](*arguments))
        return (time.perf_counter() - start) / calls

    first = {name: run(name, 1) for name in functions}
    turns = int(np.clip(budget / max(first.values()), 3, 9))
    calls = {name: max(1, int(budget / len(functions) / turns / first[name])) for name in functions}
    times = np.median([[run(name, calls[name]) for name in functions] for _ in range(turns)], 0)
    return {
        name: Timing(building[name], float(seconds), _peak_bytes(compiled[name]))
        for name, seconds in zip(functions, times, strict=True)
    }


def _peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def geometric_mean(values: Any) -> float:
    return float(np.exp(np.mean(np.log(values))))


def save(name: str, rows: list[dict[str, Any]]) -> None:
    """Writes `results/NAME.json`, with the backend that the rows were measured on."""
    setting = {
        "jax": jax.__version__,
        "device": jax.devices()[0].device_kind,
        "machine": platform.machine(),
    }
    lines = ",\n".join(json.dumps(row) for row in rows)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(
        f'{{"setting": {json.dumps(setting)}, "rows": [\n{lines}\n]}}\n'
    )
