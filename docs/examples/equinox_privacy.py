"""Train an Equinox network on features that were released with Gaussian privacy noise."""

import equinox as eqx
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


class Network(eqx.Module):
    hidden: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    output: eqx.nn.Linear

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.hidden = eqx.nn.Linear(2, 64, key=first)
        self.norm = eqx.nn.BatchNorm(64, "rows", momentum=0.9, mode="batch")
        self.dropout = eqx.nn.Dropout(0.05)
        self.output = eqx.nn.Linear(64, "scalar", key=second)

    def __call__(self, x, state, key):
        x, state = self.norm(self.hidden(x), state)
        return self.output(self.dropout(jax.nn.relu(x), key=key)), state


params, state = eqx.nn.make_with_state(Network)(jax.random.key(0))


def apply(model, state, x, key, training):
    model = eqx.nn.inference_mode(model, not training)
    over_rows = jax.vmap(model, (0, None, 0), (0, None), axis_name="rows")
    return over_rows(x, state, jax.random.split(key, len(x)))


def loss_fn(model, x, y, *, state, key, training):
    predictions, state = apply(model, state, x, key, training)
    return optax.l2_loss(predictions, y).mean(), state


def predict(model, state, x):
    return apply(model, state, x, jax.random.key(0), training=False)[0]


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
