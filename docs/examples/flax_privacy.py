"""Train a Flax linen network on features that were released with Gaussian privacy noise."""

import flax.linen as nn
import jax
import numpy as np
import optax

import ccsgd_jax as ccsgd

NOISE_SD = 0.5  # Published with the data. Training needs nothing else about the true features.


def outcome(z):
    return np.sin(1.5 * z[:, 0]) + z[:, 1] ** 2


# The curator's side: two features are released with noise, and the outcome as it is.
generator = np.random.default_rng(0)
private = generator.uniform(-2, 2, (10_000, 2))
released = private + NOISE_SD * generator.normal(size=private.shape)
y = outcome(private) + 0.1 * generator.normal(size=len(private))


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.BatchNorm(use_running_average=not training, momentum=0.9)(nn.Dense(64)(x))
        x = nn.Dropout(0.05, deterministic=not training)(nn.relu(x))
        return nn.Dense(1)(x)[:, 0]


variables = Network().init(jax.random.key(0), released[:1], training=False)
params, state = variables["params"], variables["batch_stats"]


def loss_fn(params, x, y, *, state, key, training):
    variables = {"params": params, "batch_stats": state}
    predictions, new = Network().apply(variables, x, training, rngs=key, mutable="batch_stats")
    return optax.l2_loss(predictions, y).mean(), new["batch_stats"]


def predict(params, state, x):
    return Network().apply({"params": params, "batch_stats": state}, x, training=False)


result = ccsgd.train(
    loss_fn,
    params,
    released,
    (y,),
    omega=NOISE_SD**2,
    optimizer=optax.adam(1e-2),
    epochs=4,
    state=state,
)

# People later run the model on their own features, which have no noise.
own = generator.uniform(-2, 2, (5000, 2))
fits = {
    "naive": (result.naive_params, result.naive_state),
    "corrected": (result.params, result.state),
}
errors = {name: np.mean((predict(*fit, own) - outcome(own)) ** 2) for name, fit in fits.items()}
for name, error in errors.items():
    print(f"{name:10} mean squared error on clean features: {error:.4f}")
