"""Random keys for V.

The bits are those of JAX's default generator, Threefry-2x32. JAX runs its rounds as a loop on a
CPU, which costs more than a small model's whole step; here they are unrolled, so that they fuse.
(JAX's Philox is unrolled, but in 0.10 it does not compile for several devices.)
"""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import define_prng_impl

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_GOLDEN = np.uint32(0x9E3779B9)


def _threefry(key: jax.Array, counter: jax.Array) -> tuple[jax.Array, jax.Array]:
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    x, y = schedule[0], counter + schedule[1]
    for group in range(1, 6):
        for bits in map(np.uint32, _ROTATIONS[(group - 1) % 2]):
            x = x + y
            y = x ^ (y << bits | y >> np.uint32(32 - bits))
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + np.uint32(group))
    return x, y


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    x, y = _threefry(key, lax.iota(jnp.uint32, math.prod(shape)).reshape(shape))
    if width == 64:
        return x.astype(jnp.uint64) << np.uint64(32) | y.astype(jnp.uint64)
    return (x ^ y).astype(f"uint{width}")


def _scrambled(word: jax.Array) -> jax.Array:
    for _ in range(2):
        word = (word ^ word >> np.uint32(16)) * _GOLDEN
    return word


def _fold_in(key: jax.Array, data: jax.Array) -> jax.Array:
    # A cipher's keys need only differ, so a light one-to-one mix is enough.
    first = _scrambled(key[0] + _PARITY) + _scrambled(key[1] ^ data.astype(jnp.uint32))
    return jnp.stack([first, _scrambled(first) + key[1]])


def _split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    keys = jax.vmap(_fold_in, (None, 0))(key, ~lax.iota(jnp.uint32, math.prod(shape)))
    return keys.reshape(*shape, 2)


_GENERATOR = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl="threefry2x32")),
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="unrolled_threefry",
)


def from_words(words: jax.Array) -> jax.Array:
    """The key whose data are two uint32 words."""
    return jax.random.wrap_key_data(words, impl=_GENERATOR)


def as_key(key: Any) -> jax.Array:
    """A key for V from a seed, a typed key of any generator, or raw key data."""
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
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
