"""Random keys. V comes from Philox, which on a CPU compiles and runs faster than JAX's default."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp

_GENERATOR = "philox4x32"


def from_words(words: jax.Array) -> jax.Array:
    """The key whose data are two uint32 words."""
    return jax.random.wrap_key_data(words, impl=_GENERATOR)


def as_key(key: Any) -> jax.Array:
    """A Philox key from a seed, a typed key of any generator, or raw key data."""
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
