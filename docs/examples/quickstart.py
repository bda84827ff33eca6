"""A nonlinear regression whose input is measured with noise, fitted naively and corrected."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ccsgd_jax as ccsgd

TRUTH = jnp.array([0.5, 2.0, 1.2, -0.4])
NOISE_SD = 0.5


def model(params, z):
    offset, amplitude, frequency, curvature = params
    return offset + amplitude * jnp.sin(frequency * z) + curvature * z**2


def loss_fn(params, inputs, y):
    return optax.l2_loss(model(params, inputs), y)


rng = np.random.default_rng(0)
z = rng.normal(size=(4000, 100))  # 4,000 batches of clean inputs, which training never sees
y = model(TRUTH, z) + 0.3 * rng.normal(size=z.shape)
w = z + NOISE_SD * rng.normal(size=z.shape)


def fit(omega):
    opt = optax.chain(ccsgd.complex_correction(omega), optax.sgd(0.02), ccsgd.polyak_average())

    def step(carry, batch):
        params, state = carry
        w, y = batch
        updates, state = opt.update(None, state, params, loss_fn=loss_fn, inputs=w, args=(y,))
        return (optax.apply_updates(params, updates), state), None

    start = jnp.array([0.0, 1.0, 1.0, 0.0])
    (_, state), _ = jax.lax.scan(step, (start, opt.init(start)), (w, y))
    return ccsgd.averaged_params(state)


naive, corrected = fit(omega=0.0), fit(omega=NOISE_SD**2)

print(f"{'':10}{'offset':>10}{'amplitude':>10}{'frequency':>10}{'curvature':>10}")
for name, params in [("true", TRUTH), ("naive", naive), ("corrected", corrected)]:
    print(f"{name:10}" + "".join(f"{value:10.3f}" for value in params))
