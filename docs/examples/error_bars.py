"""A damped oscillation through points with error bars. Pass a file name to save the figure."""

import sys

import jax.numpy as jnp
import numpy as np

import ccsgd_jax as ccsgd


def ringdown(t, amplitude, decay, frequency):
    return amplitude * jnp.exp(-decay * t) * jnp.cos(frequency * t)


rng, n = np.random.default_rng(0), 600
true_t = rng.uniform(0, 10, n)
t_err, y_err = rng.uniform(0.1, 0.55, n), rng.uniform(0.05, 0.2, n)
t = rng.normal(true_t, t_err)
y = rng.normal(ringdown(true_t, 2.0, 0.15, 1.5), np.hypot(y_err, 0.15))

result = ccsgd.curve_fit(ringdown, t, y, [1, 0.1, 1.4], x_err=t_err, y_err=y_err)
print(result.summary())
print("\nThe truth is 2, 0.15 and 1.5, with an intrinsic scatter of 0.15.")

if __name__ == "__main__" and sys.argv[1:] and sys.argv[1].endswith((".png", ".pdf", ".svg")):
    result.plot().figure.savefig(sys.argv[1])
