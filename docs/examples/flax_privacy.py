"""Train a Flax network on features that were released with Gaussian privacy noise."""

import flax.linen as nn
import jax
import numpy as np
import optax

import ccsgd_jax as ccsgd

NOISE_SD = 0.5  # Published with the data. Training needs nothing else about the true features.


def outcome(z):
    return np.sin(1.5 * z[:, 0]) + z[:, 1] * z[:, 2]


# The curator's side: three features are released with noise, and the outcome as it is.
generator = np.random.default_rng(0)
private = generator.uniform(-2, 2, (50_000, 3))
released = private + NOISE_SD * generator.normal(size=private.shape)
y = outcome(private) + 0.1 * generator.normal(size=len(private))

model = nn.Sequential([nn.Dense(32), nn.silu, nn.Dense(1)])  # ReLU cannot be corrected.


def loss_fn(variables, x, y):
    return optax.l2_loss(model.apply(variables, x)[:, 0], y)


result = ccsgd.train(
    loss_fn,
    model.init(jax.random.key(0), released[:1]),
    released,
    (y,),
    omega=NOISE_SD**2,
    optimizer=optax.adam(1e-2),
    epochs=3,
)

# People later run the model on their own features, which have no noise.
own = generator.uniform(-2, 2, (5000, 3))
for name, variables in [("naive", result.naive_params), ("corrected", result.params)]:
    error = np.mean((model.apply(variables, own)[:, 0] - outcome(own)) ** 2)
    print(f"{name:10} mean squared error on clean features: {error:.4f}")
