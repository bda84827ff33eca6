"""Train an Equinox network in your own loop, on fresh noisy batches, under growth control."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import ccsgd_jax as ccsgd

NOISE_SD, STEPS, BATCH = 0.4, 4000, 64


def draw(key, rows):
    """Clean inputs, their noisy measurements, and the response."""
    z_key, u_key = jax.random.split(key)
    z = jax.random.uniform(z_key, (rows, 2), minval=-2, maxval=2)
    return z, z + NOISE_SD * jax.random.normal(u_key, z.shape), jnp.sin(1.5 * z[:, 0]) * z[:, 1]


model = eqx.nn.MLP(2, "scalar", 32, 1, jax.nn.gelu, key=jax.random.key(0))
start, static = eqx.partition(model, eqx.is_inexact_array)


def loss_fn(weights, x, y):
    return jnp.mean((jax.vmap(eqx.combine(weights, static))(x) - y) ** 2)


@jax.jit
def fit(omega):
    optimizer = optax.chain(
        ccsgd.complex_correction(omega, loss_fn=loss_fn, growth=ccsgd.GrowthControl()),
        optax.adam(1e-2),
        ccsgd.polyak_average(),
    )

    def step(carry, key):
        (weights, state), (_, w, y) = carry, draw(key, BATCH)
        updates, state = optimizer.update(None, state, weights, inputs=w, args=(y,))
        return (eqx.apply_updates(weights, updates), state), None

    keys = jax.random.split(jax.random.key(1), STEPS)
    (_, state), _ = jax.lax.scan(step, (start, optimizer.init(start)), keys)
    return state


z, w, y = draw(jax.random.key(2), 5000)
for name, omega in [("naive", 0.0), ("corrected", NOISE_SD**2)]:
    weights = ccsgd.averaged_params(fit(omega))
    # In practice only the second figure can be had: it needs no clean inputs.
    estimate = ccsgd.clean_risk(
        loss_fn, weights, w, (y,), omega=NOISE_SD**2, growth=ccsgd.GrowthControl()
    )
    print(f"{name:10} clean risk {loss_fn(weights, z, y):.4f}; from noisy rows {estimate}")
