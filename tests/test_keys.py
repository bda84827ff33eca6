"""The generator behind V: uniform, and independent across entries, steps and derived keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from ccsgd_jax._numerics._keys import as_key, from_words
from ccsgd_jax.noise._gaussian import NORMAL

pytestmark = pytest.mark.optimised

KEYS, WORDS = 2048, 256
NUMBERS = jnp.arange(KEYS, dtype=jnp.uint32)
FAMILIES = {
    "seeds": as_key,
    "steps": lambda n: from_words(jnp.stack([jnp.uint32(0xDEADBEEF), n])),
    "first word": lambda n: from_words(jnp.stack([n, jnp.uint32(0)])),
    "fold_in": lambda n: jax.random.fold_in(as_key(0), n),
    "nested": lambda n: jax.random.fold_in(jax.random.fold_in(as_key(n // 256), n % 16), n // 16),
    "split": lambda n: jax.random.split(as_key(1), KEYS)[n],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_bytes_of_neighbours_are_independent_and_uniform(family):
    draw = lambda n: jax.random.bits(FAMILIES[family](n), (WORDS,), jnp.uint32)
    bits = np.asarray(jax.jit(jax.vmap(draw))(NUMBERS))
    p_values = []
    for axis in (0, 1):
        for lag in (1, 2, 16, 128):
            first, second = (
                np.moveaxis(bits, axis, 0).reshape(-1, 2, lag * bits.shape[1 - axis]).swapaxes(0, 1)
            )
            for shift in (0, 8, 16, 24):
                cells = (first >> shift & 255) << 8 | second >> shift & 255
                p_values.append(stats.chisquare(np.bincount(cells.ravel(), minlength=2**16)).pvalue)
    assert min(p_values) > 1e-4 and max(p_values) < 1 - 1e-4
    # No stream repeats another: collisions are as many as chance gives.
    expected = bits.size**2 / 2**33
    assert abs(bits.size - len(np.unique(bits)) - expected) < 5 * expected**0.5


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal_draws(dtype, x64):
    draws = np.asarray(NORMAL.sample_partner(as_key(0), (2**18,), dtype), float)
    assert stats.kstest(draws, "norm").pvalue > 1e-3
    assert abs(np.exp(draws).mean() - np.exp(0.5)) < 4 * np.exp(draws).std() / 2**9


def test_every_form_of_a_seed_gives_the_same_key():
    forms = [5, np.int64(5), jnp.array(5), jax.random.key(5), jax.random.PRNGKey(5), as_key(5)]
    assert {tuple(jax.random.key_data(as_key(form)).tolist()) for form in forms} == {(0, 5)}


def test_keys_of_other_generators_keep_all_their_words():
    keys = [as_key(jax.random.key(seed, impl="rbg")) for seed in range(3)]
    assert len({tuple(jax.random.key_data(key).tolist()) for key in keys}) == 3


@pytest.mark.parametrize("key", [None, 0.5, "seed", np.zeros((3, 2), "uint32")])
def test_what_is_not_one_key_is_refused(key):
    with pytest.raises(ValueError, match="integer seed or one JAX random key"):
        as_key(key)
