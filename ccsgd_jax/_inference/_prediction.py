"""Parameters as a pytree, and predictions from a JAX function of them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ccsgd_jax._correction import read_arrays
from ccsgd_jax._inference._solver import FlatParams
from ccsgd_jax._numerics import in_columns, in_float64


@dataclasses.dataclass(frozen=True)
class TreeModel:
    """`function(params, inputs)` is the fitted mean, where the interface knows it."""

    names: list[str]
    params: FlatParams
    function: Callable[..., Any] | None = None
    columns: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)

    def structured(self, values: np.ndarray, columns: Sequence[str] = ()) -> Any:
        return self.params.unflatten(values)

    def labelled(self, covariance: np.ndarray) -> np.ndarray:
        return covariance

    def predict(
        self,
        theta: np.ndarray,
        inputs: Any,
        margins: np.ndarray | None,
        model: Callable[..., Any] | None = None,
    ) -> np.ndarray:
        function = model or self.function
        if function is None:
            raise ValueError(
                "`fit` knows only the loss. Pass the function that predicts, as in "
                "result.predict(inputs, model=lambda params, inputs: ...)."
            )
        inputs = read_arrays(in_columns(inputs, self.columns, "The table"), ())[0]

        def mean(theta: jax.Array) -> jax.Array:
            return function(self.params.unflatten(theta), jax.tree.map(_on_device, inputs))

        with jax.enable_x64(True):
            values = np.array(mean(jax.numpy.asarray(theta)))
            if margins is None:
                return values
            # Reverse mode twice gives the forward derivative, and allows a custom_vjp.
            push = jax.vjp(jax.vjp(mean, theta)[1], np.zeros_like(values))[1]
            (moves,) = jax.vmap(push)((margins.T,))
        return with_limits(values, np.linalg.norm(moves, axis=0))


def with_limits(values: np.ndarray, margin: np.ndarray) -> np.ndarray:
    return np.stack([values, values - margin, values + margin], axis=-1)


def _on_device(leaf: Any) -> Any:
    return jax.numpy.asarray(in_float64(leaf)) if isinstance(leaf, np.ndarray) else leaf
