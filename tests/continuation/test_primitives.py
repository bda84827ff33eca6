"""Each rule against native complex arithmetic, in value and gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from continuation_tools import assert_continues, continued, points
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name

pytestmark = pytest.mark.usefixtures("x64")

INDEX = np.array([2, 0, 2, 1])
MASK = np.array([True, False, True])


def like(x, clean):
    return jnp.asarray(clean).astype(x.dtype)


def convolve(x, kernel):
    return lax.conv(x[:, None], like(x, kernel)[:2, None], (1,), "SAME")


def window_sum(x):
    return lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 1), "SAME")


def recurrence(x, t):
    return lax.scan(lambda h, row: (jnp.sin(h @ t + row), h * row), jnp.zeros_like(x[0]), x)[1]


HOLOMORPHIC = {
    "affine": lambda x, t: -(2 - x @ t + t[0] - x[0]) / t[1],
    "broadcast add": lambda x, t: (x[0, 0] + t) * (t - x[0, 1]),
    "clean on the left": lambda x, t: t @ x.T,
    "dot of pairs": lambda x, t: x.T @ (x @ t),
    "batched dot": lambda x, t: jnp.einsum("ni,nj,ij->n", x, x, t),
    "convolution": convolve,
    "convolution of pairs": lambda x, t: convolve(x, x @ t),
    "shapes": lambda x, t: jnp.tile(x.reshape(2, 6).T[::-1, None], (1, 2, 1)).squeeze() * t[0, 0],
    "join": lambda x, t: jnp.concatenate([t, x, jnp.stack(jnp.unstack(x)[::2])]),
    "split": lambda x, t: jnp.split(x @ t, 2)[1],
    "pad": lambda x, t: jnp.pad(x, 1, constant_values=2.0) * lax.pad(x, x[0, 0], [(1, 1, 0)] * 2),
    "gather": lambda x, t: (x @ t)[INDEX, INDEX] * jnp.take_along_axis(x, INDEX[:, None], 1),
    "gather with fill": lambda x, t: x.at[np.array([1, 9])].get(mode="fill", fill_value=2.0) ** 2,
    "scatter": lambda x, t: x.at[0].set(t[0]).at[INDEX].add(x @ t).at[1].subtract(x[2]),
    "scatter into clean": lambda x, t: like(x, t).at[1].set(x[0]),
    "scale a slice": lambda x, t: x.at[1].multiply(2.0, unique_indices=True),
    "dynamic slices": lambda x, t: lax.dynamic_update_slice(
        like(x, t), lax.dynamic_slice(x, (jnp.argmax(t[0]), 0), (2, 2)), (1, 0)
    ),
    "sums": lambda x, t: jnp.cumsum(x @ t, 0) * x.sum(0) * x.mean() + jnp.trace(x),
    "select": lambda x, t: jnp.where(MASK, x, 3.0) * jnp.where(t[0] > 0, t[1], x),
    "solve": lambda x, t: jnp.linalg.solve(like(x, t), x.T),
    "triangular solve": lambda x, t: jax.scipy.linalg.solve_triangular(like(x, t), x.T),
    "powers": lambda x, t: (x @ t) ** 5 + jnp.square(x) + x**0 + x**1 + x**2.0 + (x + 5) ** -3,
    "array of powers": lambda x, t: x[..., None] ** jnp.arange(4) * t[0, 0],
    "real powers": lambda x, t: (x + 5) ** t[0] + 2.0**x + (x + 5) ** (x / 3) + (x + 5) ** 0.3,
    "products": lambda x, t: jnp.prod(x @ t, 1)[:, None] + jnp.cumprod(x, 0) + jnp.prod(x),
    "polyval": lambda x, t: jnp.polyval(t[0], x),
    "quotient": lambda x, t: x / (x @ t + 9) + 1 / (x - 7) + x / jnp.exp(x),
    "markers": lambda x, t: lax.optimization_barrier(checkpoint_name(jnp.copy(x @ t), "h")),
    "stop_gradient": lambda x, t: lax.stop_gradient(x @ t) * (x @ t),
    "jit": lambda x, t: jax.jit(lambda h: jnp.sin(h @ t))(x),
    "remat": lambda x, t: jax.checkpoint(lambda h: jnp.exp(h @ t))(x),
    "scan": recurrence,
    "reverse scan": lambda x, t: lax.scan(lambda h, w: (h * w, None), x, t, reverse=True)[0],
    "fori": lambda x, t: lax.fori_loop(0, 3, lambda i, h: h * h / 4 + i * t[0], x),
    "cond": lambda x, t: lax.cond(t[0, 0] > 0, jnp.cos, jnp.ones_like, x @ t),
    "switch": lambda x, t: lax.switch(jnp.argmin(t[0]), [jnp.sin, jnp.ones_like, jnp.exp], x @ t),
    "vmap": lambda x, t: jax.vmap(lambda row: jnp.outer(row, t @ row))(x),
    **{
        function.__name__: lambda x, t, function=function: function(x @ t / 2)
        for function in (jnp.exp, jnp.expm1, jnp.exp2, jnp.sin, jnp.cos, jnp.sinh, jnp.cosh)
    },
    "tanh": lambda x, t: jnp.tanh(x @ t),
    "tan": lambda x, t: jnp.tan(x @ t),
    "logistic": lambda x, t: lax.logistic(3 * x @ t),
    "log": lambda x, t: jnp.log(x @ t) + jnp.log2(x) + jnp.log1p(x / 3),
    "roots": lambda x, t: jnp.sqrt(x @ t) + lax.rsqrt(x),
    "atanh": lambda x, t: jnp.arctanh(x / 4),
}


@pytest.mark.parametrize("name", HOLOMORPHIC)
def test_agrees_with_complex_arithmetic(name):
    assert_continues(HOLOMORPHIC[name])


def power_spectrum(x, t):
    phase = -2 * np.pi * np.outer(np.arange(3), np.arange(2)) / 3
    return (x @ t @ np.cos(phase)) ** 2 + (x @ t @ np.sin(phase)) ** 2


def by_halves(linear):
    return lambda x, t: linear(x.real, t) + 1j * linear(x.imag, t)


def filtered(x, t):
    return jnp.fft.irfft(jnp.fft.rfft(x) * t[0, :2], 3)


def with_real_carry(x, t):
    return lax.scan(lambda total, row: (total / 2 + (row @ t[0]) ** 2, None), 0.0, x)[0]


# Real code on which complex arrays fail or give a wrong number, and its true continuation.
REAL_ONLY = {
    "var": (lambda x, t: jnp.var(x @ t), lambda x, t: ((x @ t - (x @ t).mean()) ** 2).mean()),
    "norm squared": (lambda x, t: jnp.linalg.norm(x @ t) ** 2, lambda x, t: ((x @ t) ** 2).sum()),
    "abs to even powers": (
        lambda x, t: jnp.abs(x @ t) ** 2 + jnp.square(abs(x)) + abs(x) ** 4.0,
        lambda x, t: (x @ t) ** 2 + x**2 + x**4,
    ),
    "log of exp": (lambda x, t: jnp.log(jnp.exp(9 * x @ t)), lambda x, t: 9 * x @ t),
    "functions of exp": (
        lambda x, t: jnp.log(t[0] ** 2 * jnp.exp(9 * x).T.T) / jnp.sqrt(4 * jnp.exp(9 * x) ** 2),
        lambda x, t: (jnp.log(t[0] ** 2) + 9 * x) * jnp.exp(-9 * x) / 2,
    ),
    "xlogy": (
        lambda x, t: jax.scipy.special.xlogy(MASK, x + 5) + jax.scipy.special.xlog1py(x, x / 9),
        lambda x, t: MASK * jnp.log(x + 5) + x * jnp.log1p(x / 9),
    ),
    "pooling": (lambda x, t: window_sum(x @ t), by_halves(lambda x, t: window_sum(x @ t))),
    "fft": (filtered, by_halves(filtered)),
    "power spectrum": (lambda x, t: jnp.abs(jnp.fft.rfft(x @ t)) ** 2, power_spectrum),
    "fourier features": (lambda x, t: jnp.exp(1j * x @ t).imag, lambda x, t: jnp.sin(x @ t)),
    "real carry": (with_real_carry, lambda x, t: (x @ t[0]) ** 2 @ 0.5 ** np.arange(3, -1, -1)),
    "inner gradient": (
        lambda x, t: jax.grad(lambda x: jnp.sin(x @ t).sum())(x),
        lambda x, t: jnp.cos(x @ t) @ t.T,
    ),
}


@pytest.mark.parametrize("name", REAL_ONLY)
def test_continues_code_that_is_only_right_for_real_arrays(name):
    assert_continues(*REAL_ONLY[name])


def test_a_cast_keeps_the_imaginary_part():
    assert_continues(
        lambda x, t: x.astype("float32").astype("float64") ** 2, lambda x, t: x**2, 1e-6
    )


def test_while_loop():
    def loop(x, t):
        step = lambda state: (state[0] + 1, state[1] * x + t[0])
        return lax.while_loop(lambda state: state[0] < 3, step, (0, jnp.ones_like(x)))[1]

    a, b, t = points()
    re, im = continued(loop)(a, b, t)
    z = a + 1j * b
    np.testing.assert_allclose(re + 1j * im, ((z + t[0]) * z + t[0]) * z + t[0])


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@jax.custom_jvp
def odd_slope(x, t):
    return x * t


@odd_slope.defjvp
def _(primals, tangents):
    x, t = primals
    return x * t, jnp.cos(x) * tangents[0] + x**2 * tangents[1]


wrapped_exp = jax.custom_jvp(jnp.exp)
wrapped_exp.defjvps(lambda tangent, value, x: 3 * tangent)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: reversed_gradient(x @ t) ** 2,
        lambda x, t: odd_slope(x @ t, like(x, t[0])) ** 2,
        lambda x, t: wrapped_exp(x @ t),
    ],
)
def test_custom_derivatives_are_honoured(function):
    assert_continues(function)


OPERATIONS = [
    lambda x, y, t: x + y,
    lambda x, y, t: x * y / 2,
    lambda x, y, t: x @ t / 2,
    lambda x, y, t: jnp.sin(x),
    lambda x, y, t: jnp.cosh(x / 4),
    lambda x, y, t: jnp.exp(x / 4) - y,
    lambda x, y, t: x**3 / 9,
    lambda x, y, t: x - y.mean(0),
    lambda x, y, t: jnp.where(MASK, x, t[0]),
    lambda x, y, t: x[INDEX].at[:, 0].add(y[:, 1]),
    lambda x, y, t: jnp.cumsum(x[::-1], 1),
    lambda x, y, t: x @ y.T @ x / 9,
    lambda x, y, t: jax.checkpoint(jnp.cos)(y),
    lambda x, y, t: lax.scan(lambda h, row: (h * row / 2 + 1, h), y[0], x)[1],
]
STEPS = st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 5))


@given(st.lists(STEPS, min_size=2, max_size=6), st.integers(0, 99))
def test_random_compositions(steps, seed):
    def function(x, t):
        values = [x]
        for operation, other in steps:
            values.append(operation(values[-1], values[other % len(values)], t))
        return values[-1]

    assert_continues(function, seed=seed, spread=0.2)
