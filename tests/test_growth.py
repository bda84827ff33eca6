import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.flatten_util import ravel_pytree

import ccsgd_jax as ccsgd
from benchmarks import problems
from ccsgd_jax import GrowthControl, rules

LAYERS = problems.init_network(jax.random.key(0), [4, 16, 16, 1])
_, W, Y = problems.b_rows(jax.random.key(1), 40_000, noise_sd=0.5)


def loss_fn(layers, x, y):
    return (problems.network(layers, x, jnp.tanh)[:, 0] - y) ** 2


@jax.jit
def evaluate(growth, variance, loss_scale=1.0, offset=0.0, input_scale=1.0):
    def rescaled(layers, x, y):
        return loss_scale * loss_fn(layers, x / input_scale, y) + offset

    omega = variance * input_scale**2
    loss = ccsgd.corrected_loss(rescaled, omega, rule=rules.MonteCarlo(1), growth=growth)
    value, gradient = jax.value_and_grad(loss)(LAYERS, W[:64] * input_scale, Y[:64], key=0)
    return value, ravel_pytree(gradient)[0]


def test_below_the_cap_control_changes_nothing():
    controlled, free = (evaluate(g, 0.003) for g in (GrowthControl(), GrowthControl.open()))
    np.testing.assert_allclose(controlled[0], free[0], 1e-5)
    np.testing.assert_allclose(controlled[1], free[1], atol=1e-5)


def test_the_penalty_is_in_the_gradient_and_not_in_the_loss():
    loose, tight = evaluate(GrowthControl(), 0.05), evaluate(GrowthControl(cap=0.01), 0.05)
    assert loose[0] == tight[0]
    assert (tight[1] - loose[1]) @ ravel_pytree(LAYERS)[0] > 0.1  # It shrinks the weights.


@given(st.integers(-5, 5), st.floats(-100, 100), st.integers(-4, 4))
def test_control_is_free_of_the_scales_of_loss_and_inputs(loss_power, offset, input_power):
    growth = GrowthControl(cap=0.05)
    scaled = evaluate(growth, 0.25, 10.0**loss_power, offset, 10.0**input_power)[1]
    np.testing.assert_allclose(
        scaled / 10.0**loss_power, evaluate(growth, 0.25, 1.0, 0.0, 1.0)[1], 1e-3, 1e-3
    )


def test_the_penalty_does_not_grow_with_the_number_of_nodes():
    def penalty(draws):
        def gradient(strength):
            growth = GrowthControl(cap=0.05, strength=strength, gives_way=False)
            sines = lambda a, x: jnp.sin(x[:, None] * a).sum(1) ** 2
            loss = ccsgd.corrected_loss(sines, 0.1, rule=rules.MonteCarlo(draws), growth=growth)
            return jax.grad(loss)(jnp.linspace(1, 2, 5), W[:1000, 0], key=0).sum()

        return jnp.diff(jax.jit(jax.vmap(gradient))(jnp.array([1.0, 2.0])))[0]

    assert penalty(4) / penalty(1) == pytest.approx(1, 0.2)


def test_a_controlled_network_beats_naive_training_where_the_open_one_fails():
    @jax.jit
    def clean_error(variance, growth):
        first = ccsgd.complex_correction(variance, loss_fn=loss_fn, growth=growth)
        chain = optax.chain(first, optax.adam(1e-2), ccsgd.polyak_average())

        def step(carry, batch):
            updates, state = chain.update(None, *carry[::-1], inputs=batch[0], args=batch[1:])
            return (optax.apply_updates(carry[0], updates), state), None

        batches = W.reshape(-1, 25, 4), Y.reshape(-1, 25)
        state = lax.scan(step, (LAYERS, chain.init(LAYERS)), batches)[0][1]
        z = problems.b_rows(jax.random.key(2), 2000).clean
        return loss_fn(ccsgd.averaged_params(state), z, problems.b_function(z)).mean()

    naive = clean_error(0.0, GrowthControl.open())
    assert clean_error(0.25, GrowthControl()) < 0.8 * naive
    assert not clean_error(0.25, GrowthControl.open()) < 2 * naive


@pytest.mark.parametrize("options", [{"cap": 0}, {"strength": -1.0}, {"clamp": 1.0}])
def test_settings_out_of_range_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GrowthControl(**options)


def test_layer_norm_with_zero_biases_does_not_run_away():
    model = nn.Sequential([nn.Dense(16), nn.LayerNorm(), nn.gelu, nn.Dense(1)])
    rng = np.random.default_rng(0)
    z = rng.uniform(-2, 2, (3000, 64, 2))
    w, y = z + 0.4 * rng.normal(size=z.shape), np.sin(1.5 * z[..., 0]) + z[..., 1] ** 2
    loss_fn = lambda params, x, y: jnp.mean((model.apply(params, x)[..., 0] - y) ** 2)

    def clean_error(omega):
        correction = ccsgd.complex_correction(omega, loss_fn=loss_fn, growth=ccsgd.GrowthControl())
        opt = optax.chain(correction, optax.adam(3e-3))

        def step(carry, batch):
            params, state = carry
            updates, state = opt.update(None, state, params, inputs=batch[0], args=batch[1:])
            return (optax.apply_updates(params, updates), state), None

        start = model.init(jax.random.key(0), w[0])
        return loss_fn(jax.lax.scan(step, (start, opt.init(start)), (w, y))[0][0], z[:50], y[:50])

    assert clean_error(0.16) < clean_error(0.0) / 2
