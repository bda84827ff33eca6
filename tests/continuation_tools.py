"""Runs the continuation on chosen complex points, and native complex arithmetic beside it."""

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._continuation import Dependence, Mode, Pair, continuation


def program_of(function, x, *clean):
    jaxpr = jax.make_jaxpr(function)(x, *clean)
    return continuation(jaxpr, [Dependence(), *[None] * len(clean)])


def trait_of(function, shape=(4, 3)):
    return program_of(function, jnp.ones(shape)).outputs[0].dependence


def continued(function):
    """(a, b, θ) -> the real and imaginary parts of function(a + ib, θ)."""

    def evaluate(a, b, theta):
        mode = Mode()
        (result,) = program_of(function, a, theta)(mode, [Pair(a, b), theta])
        assert isinstance(result, Pair)
        return result.re, result.im

    return evaluate


def native(function):
    def evaluate(a, b, theta):
        result = function(a + 1j * b, theta)
        return result.real, result.imag

    return evaluate


def points(shape=(4, 3), seed=0, spread=0.4):
    rng = np.random.default_rng(seed)
    return rng.normal(size=shape), spread * rng.normal(size=shape), rng.normal(size=shape[-1:] * 2)


def value_and_gradients(evaluate, *arguments):
    def run(*arguments):
        value, pull_back = jax.vjp(evaluate, *arguments)
        cotangent = [np.cos(k + np.arange(x.size)).reshape(x.shape) for k, x in enumerate(value)]
        return value, pull_back(tuple(cotangent))

    return jax.tree.leaves(jax.jit(run)(*arguments))


def assert_continues(function, reference=None, tolerance=1e-9, **where):
    """Value and gradient agree with `reference`, which must be right for complex arrays."""
    arguments = points(**where)
    ours = value_and_gradients(continued(function), *arguments)
    theirs = value_and_gradients(native(reference or function), *arguments)
    for mine, expected in zip(ours, theirs, strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(mine, expected, atol=tolerance * (1 + np.abs(expected).max()))
