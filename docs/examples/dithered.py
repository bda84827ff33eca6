"""Fit a curve to inputs that were stored in 3 bits with subtractive dither."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ccsgd_jax as ccsgd

STEPS, BATCH = 2000, 256
SPACING = 1.0  # Eight levels, at ±0.5, ±1.5, ±2.5 and ±3.5.
TRUE = jnp.array([0.5, 1.0, -0.4, 1.0])


def model(params, x):
    return params[0] + params[1] * x + params[2] * x**2 + params[3] * jnp.sin(1.5 * x)


def loss_fn(params, x, y):
    return jnp.mean((model(params, x) - y) ** 2)


# Add a known random offset, round to a level, and take the offset away again. The error is then
# exactly uniform and independent of the input, provided that the quantiser never overloads.
# Plain rounding is only approximately independent uniform noise: its error depends on the input.
generator = np.random.default_rng(0)
z = generator.uniform(-3.5, 3.5, (STEPS, BATCH))
y = model(TRUE, z) + 0.2 * generator.normal(size=z.shape)
dither = generator.uniform(-SPACING / 2, SPACING / 2, z.shape)
codes = np.floor((z + dither) / SPACING).astype(np.int8) + 4
assert codes.min() == 0 and codes.max() == 7
w = (codes - 3.5) * SPACING - dither


def train(omega):
    schedule = optax.cosine_decay_schedule(0.03, STEPS)
    opt = optax.chain(ccsgd.complex_correction(omega, loss_fn=loss_fn), optax.adam(schedule))

    def step(carry, batch):
        params, state = carry
        updates, state = opt.update(None, state, params, inputs=batch[0], args=(batch[1],))
        return (optax.apply_updates(params, updates), state), None

    start = jnp.zeros(4)
    (params, _), _ = jax.lax.scan(step, (start, opt.init(start)), (w, y))
    return params


naive, corrected = train(0.0), train(ccsgd.noise.Uniform(SPACING / 2))
for name, params in [("true", TRUE), ("naive", naive), ("corrected", corrected)]:
    print(f"{name:10}", *(f"{value:7.3f}" for value in params))
