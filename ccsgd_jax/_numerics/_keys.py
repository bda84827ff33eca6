"""Random keys for V.

On a CPU, JAX's default generator costs more than a small model's whole step, to compile and to
run, and XLA repeats it in each kernel that reads the draws. V needs good statistics but no
secrecy, so its bits come from a keyed multiply-xorshift permutation of a counter.
"""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

from ccsgd_jax._numerics._arrays import is_key

# The shifts and odd multipliers of Chris Wellons's triple32 integer hash (hash-prospector).
_ROUNDS = ((17, 0xED5AD4BB), (11, 0xAC4C1B51), (15, 0x31848BAB))
_LAST_SHIFT = 14
_GOLDEN = np.uint32(0x9E3779B9)


def _permuted(words: jax.Array, keys: Sequence[Any]) -> jax.Array:
    """A permutation of the 32-bit words, with one key for each round."""
    for (shift, multiplier), key in zip(_ROUNDS, keys, strict=True):
        words = lax.add(words, key)
        words = lax.bitwise_xor(words, lax.shift_right_logical(words, np.uint32(shift)))
        words = lax.mul(words, np.uint32(multiplier))
    return lax.bitwise_xor(words, lax.shift_right_logical(words, np.uint32(_LAST_SHIFT)))


@jax.jit
def _fold_in(key: jax.Array, data: jax.Array) -> jax.Array:
    first = _permuted(key[0], (_GOLDEN, key[1], data.astype(jnp.uint32) * _GOLDEN))
    return jnp.stack([first, key[1] + first * _GOLDEN])


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    # Keys that differ by little, as seeds and counts do, must give unrelated round keys.
    first = _permuted(key[0], (_GOLDEN, key[1], _GOLDEN))
    keys = first, key[1] + first * _GOLDEN, first ^ key[0]
    counter = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    bits = _permuted(counter, keys).astype(f"uint{width}")
    if width == 64:
        bits = bits << np.uint64(32) | _permuted(~counter, keys).astype(jnp.uint64)
    return bits


def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    keys = jax.vmap(_fold_in, (None, 0))(key, ~lax.iota(jnp.uint32, math.prod(shape)))
    return keys.reshape(*shape, 2)


_GENERATOR = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl="threefry2x32")),
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="multiply_xorshift",
)


def from_words(words: jax.Array) -> jax.Array:
    """The key whose data are two uint32 words."""
    return jax.random.wrap_key_data(words, impl=_GENERATOR)


def as_key(key: Any) -> jax.Array:
    """A key for V from a seed, a typed key of any generator, or raw key data."""
    if is_key(key):
        words = jax.random.key_data(key)
    elif isinstance(key, numbers.Integral):
        words = jnp.array(divmod(int(key) % 2**64, 2**32), jnp.uint32)
    else:
        words = jnp.atleast_1d(jnp.asarray(key)) if hasattr(key, "dtype") else jnp.zeros(0)
    if (
        words.ndim != 1
        or len(words) not in (1, 2, 4)
        or not jnp.issubdtype(words.dtype, jnp.integer)
    ):
        raise ValueError(
            f"key must be an integer seed or one JAX random key; got {key!r}. For several runs, "
            "use jax.vmap over their keys."
        )
    words = jnp.pad(words.astype(jnp.uint32), (max(2 - len(words), 0), 0))
    result = from_words(words[:2])
    for word in words[2:]:
        result = jax.random.fold_in(result, word)
    return result


def generator(key: Any, *numbers: int) -> np.random.Generator:
    """A NumPy generator for choices made on the host. Each sequence of `numbers` has its own."""
    return np.random.default_rng([*np.asarray(jax.random.key_data(as_key(key))), *numbers])
