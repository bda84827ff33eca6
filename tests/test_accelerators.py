"""The training step lowers for CUDA and TPU in real arithmetic, and stays on the device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ccsgd_jax as ccsgd
from benchmarks import step
from ccsgd_jax import rules

MODELS = ["linear 10", "poisson 10", "sin 8-32-1", "silu 32-128-128-1", "convolution 16x16x3"]


def training_step(name):
    model = step.MODELS[name]
    growth = ccsgd.GrowthControl() if model.controlled else None
    correction = ccsgd.complex_correction(0.1, loss_fn=model.loss, growth=growth)
    opt = optax.chain(correction, optax.adam(1e-3), ccsgd.polyak_average())

    @jax.jit
    def update(params, state, x, y):
        updates, state = opt.update(None, state, params, inputs=x, args=(y,))
        return optax.apply_updates(params, updates), state

    params, x, y, _ = step.arguments(model, 8)
    return update, (params, opt.init(params), x, y)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_export(name, platform):
    update, arguments = training_step(name)
    module = jax.export.export(update, platforms=[platform])(*arguments).mlir_module()
    assert re.search("stablehlo.(dot_general|convolution)", module)
    assert "complex<" not in module
    assert not re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed)", module)


def test_a_steady_step_makes_no_transfer():
    update, (params, state, x, y) = training_step("silu 32-128-128-1")
    params, state = update(params, state, x, y)
    with jax.transfer_guard("disallow"):
        _, state = update(params, state, x, y)
    assert ccsgd.diagnostics(state).steps == 2


@pytest.mark.parametrize("mantissa_bits", [10, 7], ids=["TF32", "bfloat16"])
@pytest.mark.parametrize("rule", [None, rules.MonteCarlo(1)], ids=str)
def test_rounded_products_bias_the_correction_no_more_than_a_plain_gradient(mantissa_bits, rule):
    """A CPU has no such products, so their operands are rounded by hand, in both passes."""
    rng = np.random.default_rng(0)
    z, y = jnp.float32(rng.normal(size=(32, 4))), jnp.float32(rng.normal(size=32))
    params = [jnp.float32(rng.normal(size=shape) / 2) for shape in [(4, 8), 8]]

    def network(bits):
        rounded = lambda x: lax.reduce_precision(x, 8, bits)
        dot = lambda x, weights: rounded(rounded(x) @ rounded(weights))
        return lambda params, x: (dot(jnp.sin(dot(x, params[0])), params[1]) - y) ** 2

    def gradients(key):
        w = z + 0.3 * jax.random.normal(key, z.shape)
        losses = [network(mantissa_bits), network(23)]
        losses = [lambda p, f=f: f(p, w).mean() for f in losses] + [
            lambda p, f=f: ccsgd.corrected_loss(f, 0.09, rule=rule)(p, w, key=key) for f in losses
        ]
        return jnp.stack([jax.grad(loss)(params)[0].ravel() for loss in losses])

    draws = jax.jit(jax.vmap(gradients))(jax.random.split(jax.random.key(0), 3000))
    plain, corrected = draws[:, 0] - draws[:, 1], draws[:, 2] - draws[:, 3]
    error = np.linalg.norm(corrected.std(0)) / 3000**0.5
    # The corrected gradient is larger than the attenuated one, and so is its rounding.
    growth = np.linalg.norm(draws[:, 3].mean(0)) / np.linalg.norm(draws[:, 1].mean(0))
    assert (
        np.linalg.norm(corrected.mean(0)) < 1.5 * growth * np.linalg.norm(plain.mean(0)) + 2 * error
    )
