"""The two simulated problems of the benchmarks.

They follow the description in the CCSGD paper, whose exact set-ups are not available.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Layers = list[tuple[jax.Array, jax.Array]]
ROOT_3 = 3**0.5


class Rows(NamedTuple):
    clean: jax.Array
    noisy: jax.Array
    response: jax.Array


# Problem A: regression on seven nonlinear features of three inputs.

A_TRUTH = np.array([0.5, 1, -0.8, 0.6, 0.4, 1, 0.7])
A_OMEGA = np.array([[0.25, 0.08, 0], [0.08, 0.25, 0], [0, 0, 0.16]])
A_FACTOR = np.linalg.cholesky(A_OMEGA)


def a_features(z: jax.Array) -> jax.Array:
    z1, z2, z3 = z[..., 0], z[..., 1], z[..., 2]
    columns = [jnp.ones_like(z1), z1, z2, z1 * z2, z1**2 - 1, jnp.cos(1.5 * z2), jnp.exp(z3 / 2)]
    return jnp.stack(columns, axis=-1)


def a_loss(params: jax.Array, inputs: jax.Array, response: jax.Array) -> jax.Array:
    return (a_features(inputs) @ params - response) ** 2 / 2


def a_rows(key: jax.Array, rows: int) -> Rows:
    uniform_key, normal_key = jax.random.split(key)
    u = jax.random.uniform(uniform_key, (3, rows))
    e = jax.random.normal(normal_key, (5, rows))
    z2 = jnp.where(u[1] < 0.5, -0.8, 0.8) + 0.6 * e[0]
    z = jnp.stack([ROOT_3 * (2 * u[0] - 1), z2, 3.354 * u[2] ** 2 - 1.118], axis=-1)
    return Rows(z, z + (A_FACTOR @ e[1:4]).T, a_features(z) @ A_TRUTH + 0.3 * e[4])


# Problem B: a network fitted to a function of four inputs.

B_NOISE_SD = 0.4


def b_function(z: jax.Array) -> jax.Array:
    """B's function; with more than four inputs, of a fixed orthonormal projection of them."""
    if z.shape[-1] > 4:
        z = z @ np.linalg.qr(np.random.default_rng(0).normal(size=(z.shape[-1], 4)))[0]
    z1, z2, z3, z4 = jnp.moveaxis(z, -1, 0)
    return jnp.sin(1.5 * z1) + 0.5 * z2 * z3 + 0.7 * z1 * jnp.exp(-(z4**2)) + 0.3 * z2**2


def b_rows(key: jax.Array, rows: int, inputs: int = 4, noise_sd: float = B_NOISE_SD) -> Rows:
    clean_key, noise_key, response_key = jax.random.split(key, 3)
    z = jax.random.uniform(clean_key, (rows, inputs), minval=-ROOT_3, maxval=ROOT_3)
    noisy = z + noise_sd * jax.random.normal(noise_key, z.shape)
    return Rows(z, noisy, b_function(z) + 0.1 * jax.random.normal(response_key, (rows,)))


def init_network(key: jax.Array, widths: Sequence[int] = (4, 32, 1)) -> Layers:
    """Weights of variance 1/fan-in, and biases of 0."""
    keys = jax.random.split(key, len(widths) - 1)
    return [
        (jax.random.normal(k, (fan_in, fan_out)) / fan_in**0.5, jnp.zeros(fan_out))
        for k, (fan_in, fan_out) in zip(keys, itertools.pairwise(widths), strict=True)
    ]


def network(
    layers: Layers, inputs: jax.Array, activation: Callable[[jax.Array], jax.Array] = jnp.sin
) -> jax.Array:
    """The outputs, on the last axis."""
    for weights, bias in layers[:-1]:
        inputs = activation(inputs @ weights + bias)
    weights, bias = layers[-1]
    return inputs @ weights + bias


def b_loss(layers: Layers, inputs: jax.Array, response: jax.Array) -> jax.Array:
    return (network(layers, inputs)[..., 0] - response) ** 2 / 2
