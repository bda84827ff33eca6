"""Sine and cosine in arithmetic that every backend vectorises."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# π in three parts. The first two are short, so that their integer multiples are exact.
_PI = {
    "float32": (3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7),
    "float64": (3.1415926218032837, 3.1786509424591713e-08, 1.2246467991473532e-16),
}
# Terms of Lambert's continued fraction that reach rounding error on [-π/2, π/2].
_TERMS = {"float32": 7, "float64": 11}


@functools.cache
def _convergent(terms: int) -> tuple[list[float], list[float]]:
    """The coefficients of P and Q, highest first, in tan x ≈ x P(x²) / Q(x²)."""
    square = np.polynomial.Polynomial([0, 1])
    top, bottom = 0 * square, square**0
    for odd in range(2 * terms - 1, 1, -2):
        top, bottom = square * bottom, odd * bottom - top
    p, q = bottom.coef[::-1], (bottom - top).coef[::-1]
    return (p / p[-1]).tolist(), (q / q[-1]).tolist()


def _horner(coefficients: list[float], x: jax.Array) -> jax.Array:
    total = coefficients[0] * x
    for coefficient in coefficients[1:-1]:
        total = (total + coefficient) * x
    return total + coefficients[-1]


def tan_ratio(x: jax.Array, near_zero: bool = False) -> tuple[jax.Array, jax.Array]:
    """P and Q with P / Q = tan x, to a few roundings of x. `near_zero` promises |x| ≤ π/2."""
    if not near_zero:
        half_turns = jnp.rint(x * (1 / math.pi))
        for part in _PI[x.dtype.name]:
            x = x - half_turns * part
        # An x too large to have a phase must still give a finite result.
        x = lax.clamp(x.dtype.type(-1.6), x, x.dtype.type(1.6))
    top, bottom = _convergent(_TERMS[x.dtype.name])
    return x * _horner(top, x * x), _horner(bottom, x * x)


@jax.custom_jvp
def sincos(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """sin x and cos x."""
    p, q = tan_ratio(0.5 * x)
    norm = p * p + q * q
    return 2 * p * q / norm, (q - p) * (q + p) / norm


@sincos.defjvp
def _sincos_jvp(primals: tuple, tangents: tuple) -> tuple:
    sin, cos = sincos(*primals)
    return (sin, cos), (cos * tangents[0], -sin * tangents[0])
