"""The method in its plainest form: native complex numbers and independent normal draws."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def textbook_loss(loss_fn: Callable[..., jax.Array], factor: Any, draws: int = 1) -> Callable:
    """`f(params, inputs, *args, key)`; `factor` is an SD, a vector of SDs, or L with Ω = L Lᵀ."""

    def corrected(params: Any, inputs: jax.Array, *args: Any, key: jax.Array) -> jax.Array:
        def real_part(v: jax.Array) -> jax.Array:
            return jnp.mean(loss_fn(params, jax.lax.complex(inputs, v), *args).real)

        scale = jnp.asarray(factor, inputs.dtype)
        normal = jax.random.normal(key, (draws, *inputs.shape), inputs.dtype)
        v = normal @ scale.T if scale.ndim == 2 else normal * scale
        return real_part(v[0]) if draws == 1 else jax.vmap(real_part)(v).mean()

    return corrected
