"""Sine and cosine in arithmetic that every backend vectorises."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# π in three parts. The first two are short, so that their integer multiples are exact.
_PI = {
    "float32": (3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7),
    "float64": (3.1415926218032837, 3.1786509424591713e-08, 1.2246467991473532e-16),
}
# The first 192 binary places of 1 / 2π, in words, after a word of zeros.
_TURN = np.array([0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410], "u4")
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


def _half_angle(x: jax.Array) -> jax.Array:
    """x / 2 less the nearest multiple of π, for a float32 of any size (Payne and Hanek's method).

    With x = m·2^e, only 56 binary places of 1 / 2π bear on the fraction of a turn in x.
    """
    u32 = np.uint32
    bits = lax.bitcast_convert_type(x, u32)
    mantissa, place = bits & u32(2**23 - 1) | u32(2**23), (bits >> u32(23) & u32(255)) - u32(118)
    words: Any = _TURN[:3]
    for k in range(1, 5):
        words = [jnp.where(place >= u32(32 * k), _TURN[k + j], words[j]) for j in range(3)]
    left, right = place & u32(31), ~place & u32(31)
    high, low = (a << left | b >> u32(1) >> right for a, b in itertools.pairwise(words))
    fraction = (low >> u32(8)).astype(jnp.int32).astype(x.dtype) * 2**-24
    carry = (mantissa.astype(jnp.int32).astype(x.dtype) * fraction).astype(jnp.int32)
    turns = lax.bitcast_convert_type(mantissa * high, jnp.int32) + carry  # in units of 2⁻³²
    reduced = turns.astype(x.dtype) * (math.pi / 2**32)
    is_reduced = place - u32(10) < u32(127)  # 2 ≤ |x| < ∞
    return jnp.where(is_reduced, jnp.where(x < 0, -reduced, reduced), 0.5 * x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def sincos(x: jax.Array, of_noise: bool = False) -> tuple[jax.Array, jax.Array]:
    """sin x and cos x. An angle `of_noise` is far below 10⁵, so a cheaper reduction serves."""
    if x.dtype == jnp.float32 and not of_noise:
        # XLA stores a quotient, and would otherwise repeat the reduction for each result.
        p, q = tan_ratio(_half_angle(x), near_zero=True)
        p, q = p / jnp.maximum(q, 1e-9), jnp.ones_like(q)
    else:
        p, q = tan_ratio(0.5 * x)
    norm = p * p + q * q
    return 2 * p * q / norm, (q - p) * (q + p) / norm


@sincos.defjvp
def _sincos_jvp(of_noise: bool, primals: tuple, tangents: tuple) -> tuple:
    sin, cos = sincos(*primals, of_noise)
    return (sin, cos), (cos * tangents[0], -sin * tangents[0])
