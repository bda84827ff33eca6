"""Ordinary training at its best: averaged iterates, early stopping and weight decay."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import ccsgd_jax as ccsgd

# A fit is scored this often in its epochs, and is also given this many times as many.
CHECKS, LONGER = 20, 3


def calibrated(noisy: np.ndarray, variance: float) -> np.ndarray:
    """Regression calibration. A direction that varies less than its error is set to its mean."""
    values, vectors = np.linalg.eigh(np.cov(noisy.T))
    shrinkage = vectors * np.maximum(1 - variance / values, 0) @ vectors.T
    return (noisy.mean(0) + (noisy - noisy.mean(0)) @ shrinkage).astype(noisy.dtype)


def _optimizer(rate, decay):
    matrices = functools.partial(jax.tree.map, lambda x: x.ndim > 1)
    adam = optax.adamw(rate, weight_decay=decay, mask=matrices)
    return optax.chain(adam, ccsgd.polyak_average(power=2))  # as in `train`


@functools.partial(jax.jit, static_argnums=0)
def _stretch(loss_fn, rate, decay, carry, batches, held_out):
    def step(carry, batch):
        params, state = carry
        gradient = jax.grad(lambda p: jnp.mean(loss_fn(p, *batch)))(params)
        updates, state = _optimizer(rate, decay).update(gradient, state, params)
        return (optax.apply_updates(params, updates), state), None

    carry = lax.scan(step, carry, batches)[0]
    average = ccsgd.averaged_params(carry[1])
    return carry, average, jnp.mean(loss_fn(average, *held_out))


def stopped_fits(loss_fn, start, inputs, response, *, rate, epochs, batch, seed, decay=0.0):
    """The fits with the least held-out loss within `epochs`, and within `LONGER` times as many."""
    random, held = np.random.default_rng(seed), min(len(inputs) // 10, 10_000)
    rows = len(inputs) - held
    order = np.concatenate([held + random.permutation(rows) for _ in range(LONGER * epochs)])
    steps = -(-epochs * rows // (batch * CHECKS))
    carry, checks = (start, _optimizer(rate, decay).init(start)), []
    for part in np.resize(order, (LONGER * CHECKS, steps, batch)):
        data = (inputs[part], response[part]), (inputs[:held], response[:held])
        carry, *check = _stretch(loss_fn, rate, decay, carry, *data)
        checks.append(check)
    return [min(some, key=lambda check: check[1])[0] for some in (checks[:CHECKS], checks)]
