"""Laws that are a scale times independent variables."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._numerics import Labels, axes_of
from ccsgd_jax.noise._law import Law
from ccsgd_jax.noise._scales import (
    as_scale,
    check_broadcast,
    noisy_columns,
    place_columns,
    scale_columns,
)
from ccsgd_jax.noise._standard import Component, StandardLaw, Term


class Independent(Law):
    """An independent error on each entry: `scale` times a `standard` variable."""

    _children = ("scale",)
    _static = ("standard", "columns")

    def __init__(self, standard: StandardLaw, scale: Any, name: str) -> None:
        self.standard = standard
        self.scale = as_scale(scale, name)
        self.columns, self._axes = noisy_columns(self.scale), axes_of(scale)

    def matched(self, labels: Labels) -> Law:
        scale = labels.match(self.scale, self._axes, "omega")
        return self if scale is self.scale else Independent(self.standard, scale, "omega")

    def components(self, inputs: jax.Array) -> list[Component]:
        shape = np.shape(inputs)
        check_broadcast(np.shape(self.scale), shape)
        if self.columns == ():
            return []
        columns = self.columns if len(shape) > 1 else None  # A lone axis counts rows.

        def spread(variables: jax.Array) -> jax.Array:
            if columns:
                variables = place_columns(variables, columns, shape[-1])
            return variables * jnp.asarray(self.scale, variables.dtype)

        drawn = (*shape[:-1], len(columns)) if columns else shape
        return [Component(self.standard, drawn, spread, by_row=len(shape) > 0, entrywise=True)]

    def _terms(self, matrix: np.ndarray | None) -> list[Term]:
        scale = np.asarray(self.scale, float)
        if self.columns == ():
            return []
        return [
            (self.standard, scale[..., None] if matrix is None else scale_columns(matrix, scale))
        ]
