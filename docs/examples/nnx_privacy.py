"""Train a Flax nnx network on features that were released with Gaussian privacy noise."""

import numpy as np
import optax
from flax import nnx

import ccsgd_jax as ccsgd

NOISE_SD = 0.5  # Published with the data. Training needs nothing else about the true features.


def outcome(z):
    return np.sin(1.5 * z[:, 0]) + z[:, 1] ** 2


# The curator's side: two features are released with noise, and the outcome as it is.
generator = np.random.default_rng(0)
private = generator.uniform(-2, 2, (10_000, 2))
released = private + NOISE_SD * generator.normal(size=private.shape)
y = outcome(private) + 0.1 * generator.normal(size=len(private))


class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.output = nnx.Linear(2, 64, rngs=rngs), nnx.Linear(64, 1, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(64, momentum=0.9, rngs=rngs), nnx.Dropout(0.05)

    def __call__(self, x, training, key=None):
        x = self.norm(self.hidden(x), use_running_average=not training)
        x = self.dropout(nnx.relu(x), deterministic=not training, rngs=key)
        return self.output(x)[:, 0]


graph, params, state = nnx.split(Network(nnx.Rngs(0)), nnx.Param, ...)


def loss_fn(params, x, y, *, state, key, training):
    model = nnx.merge(graph, params, state)
    loss = optax.l2_loss(model(x, training, key), y).mean()
    return loss, nnx.state(model, nnx.Not(nnx.Param))


def predict(params, state, x):
    return nnx.merge(graph, params, state)(x, training=False)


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
