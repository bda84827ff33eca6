"""Sums and multiples of laws."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax.noise._base import Component, Law, Term
from ccsgd_jax.noise._scales import as_real, check_broadcast, noisy_columns, scale_columns


def check_law(law: Any) -> Law:
    """Returns `law`, or raises if it is not one."""
    if not isinstance(law, Law):
        raise TypeError(
            f"Expected a law from ccsgd_jax.noise, but got {law!r}. For a variance or a "
            "covariance, write noise.Gaussian(cov=...)."
        )
    return law


class Sum(Law):
    """`first + second`: the sum of two independent errors."""

    _children = ("first", "second")

    def __init__(self, first: Law, second: Law) -> None:
        self.first, self.second = check_law(first), check_law(second)
        if first.reads_replicates and second.reads_replicates:
            raise ValueError(
                "Only one term of a sum can be noise.Replicates: it already accounts for all "
                "the error that differs between readings."
            )

    @property
    def reads_replicates(self) -> bool:
        return self.first.reads_replicates or self.second.reads_replicates

    def observed(self, inputs: jax.Array) -> jax.Array:
        return self.second.observed(self.first.observed(inputs))

    def components(self, inputs: jax.Array) -> list[Component]:
        observed = self.observed(inputs)
        return [
            part
            for law in (self.first, self.second)
            for part in law.components(inputs if law.reads_replicates else observed)
        ]

    def _terms(self, matrix: np.ndarray | None) -> list[Term]:
        return self.first._terms(matrix) + self.second._terms(matrix)


class Scaled(Law):
    """`scale * law`: the error times a scale that broadcasts against what the loss sees."""

    _children = ("scale", "law")
    _static = ("vanishes",)

    def __init__(self, scale: Any, law: Law) -> None:
        self.scale, self.law = as_real(scale, "The multiplier of a law"), law
        self.vanishes = noisy_columns(self.scale) == ()

    @property
    def reads_replicates(self) -> bool:
        return self.law.reads_replicates

    def observed(self, inputs: jax.Array) -> jax.Array:
        return self.law.observed(inputs)

    def components(self, inputs: jax.Array) -> list[Component]:
        check_broadcast(np.shape(self.scale), np.shape(self.observed(inputs)))
        parts = self.law.components(inputs)
        return [] if self.vanishes else [self._scaled(part) for part in parts]

    def _terms(self, matrix: np.ndarray | None) -> list[Term]:
        scale = np.asarray(self.scale, float)
        if self.vanishes:
            return []
        if matrix is not None:
            return self.law._terms(scale_columns(matrix, scale))
        return [(standard, scale[..., None] * sizes) for standard, sizes in self.law._terms(None)]

    def _scaled(self, part: Component) -> Component:
        def spread(variables: jax.Array) -> jax.Array:
            return jnp.asarray(self.scale, variables.dtype) * part.spread(variables)

        return dataclasses.replace(part, spread=spread)
