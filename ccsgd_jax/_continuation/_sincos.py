"""Sine and cosine together, in arithmetic that every backend vectorises."""

import math

import jax
import jax.numpy as jnp

# π in three parts. The first two are short, so that their integer multiples are exact.
_PI = {
    "float32": (3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7),
    "float64": (3.1415926218032837, 3.1786509424591713e-08, 1.2246467991473532e-16),
}
# Taylor terms that reach rounding error on [-π/2, π/2].
_TERMS = {"float32": 7, "float64": 11}


def _series(square: jax.Array, first_power: int) -> jax.Array:
    terms = range(_TERMS[square.dtype.name] - (first_power if square.itemsize == 4 else 0))
    *rest, last = [(-1) ** k / math.factorial(2 * k + first_power) for k in terms]
    total = last * square
    for coefficient in rest[:0:-1]:
        total = (total + coefficient) * square
    return total + rest[0]


def sincos_near_zero(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """sin x and cos x for |x| ≤ π/2."""
    square = x * x
    return x * _series(square, 1), _series(square, 0)


@jax.custom_jvp
def sincos(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """sin x and cos x, to a few roundings of 1 or one rounding of x, whichever is larger."""
    half_turns = jnp.rint(x * (1 / math.pi))
    for part in _PI[x.dtype.name]:
        x = x - half_turns * part
    # Where x is too large to have a phase, the result must still be bounded.
    sin, cos = sincos_near_zero(jax.lax.clamp(x.dtype.type(-1.6), x, x.dtype.type(1.6)))
    sign = 1 - 4 * (half_turns * 0.5 - jnp.floor(half_turns * 0.5))
    return sign * sin, sign * cos


@sincos.defjvp
def _sincos_jvp(primals: tuple, tangents: tuple) -> tuple:
    sin, cos = sincos(*primals)
    return (sin, cos), (cos * tangents[0], -sin * tangents[0])
