"""The speed benchmarks compare like with like, and their quick modes run."""

import jax
import numpy as np
import pytest

from benchmarks import interfaces, step


@pytest.mark.parametrize("name", ["poisson 10", "sin 8-32-1"])
def test_the_textbook_method_has_the_same_mean(name):
    model = step.MODELS[name]
    params, x, y, key = step.arguments(model, 16)
    keys, draws = jax.random.split(key, 4000), {}
    for method, gradient in step.gradients(model, 2).items():
        first_leaf = lambda key, f=gradient: jax.tree.leaves(f(params, x, y, key))[0]
        draws[method] = np.asarray(jax.jit(jax.vmap(first_leaf))(keys), float)
    error = np.sqrt((draws["ours"].var(0) + draws["textbook"].var(0)) / len(keys))
    assert (abs(draws["ours"].mean(0) - draws["textbook"].mean(0)) / error).max() < 4.5
    assert (abs(draws["ours"].mean(0) - draws["plain"].mean(0)) / error).max() > 10


def test_quick_modes(capsys):
    step.run(quick=True)
    interfaces.run(quick=True)
    output = capsys.readouterr().out
    assert "geometric mean" in output
    assert "chain" in output
