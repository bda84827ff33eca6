"""What a loss needs when its inputs are `noise.Replicates`."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ccsgd_jax._data import Dataset
from ccsgd_jax._inference._solver._equations import Equations
from ccsgd_jax._inference._solver._loss_equations import LossEquations
from ccsgd_jax._inference._solver._nuisance import Nuisance, nudges, nuisance
from ccsgd_jax._inference._solver._root import Root
from ccsgd_jax.noise import Pooled, Replicates, row_covariances


def with_known_covariance(data: Dataset) -> Dataset | None:
    """The means of any readings, with Gaussian noise of their pooled covariance."""
    laws, inputs, args = data.whole
    leaves, structure = jax.tree.flatten(inputs)
    replicated = {i: law for i, law in enumerate(laws) if law and law.reads_replicates}
    for i, law in replicated.items():
        laws[i], leaves[i] = law.of_means(leaves[i]), law.observed(leaves[i])
    omega, means = (jax.tree.unflatten(structure, part) for part in (laws, leaves))
    return Dataset.read(means, args, omega, float64=True) if replicated else None


def lone_readings(root: Root) -> Nuisance | None:
    """The uncertainty of the pooled covariance that rows with one reading rely on.

    The other rows need none: their own contrasts are part of their scores.
    """
    assert isinstance(root.equations, LossEquations)
    return nuisance(root, _nudged(root.equations))


def _nudged(equations: LossEquations) -> Iterator[tuple[np.ndarray, Equations]]:
    laws, inputs, args = equations.data.whole
    leaves, structure = jax.tree.flatten(inputs)
    for position in equations.data.pooled:
        law: Any = laws[position]
        readings = np.atleast_3d(np.moveaxis(leaves[position], law.axis, 1))
        width = readings.shape[2]
        groups = [[j] for j in range(width)] if law.independent else [list(range(width))]
        for group in groups:
            for influence, block in nudges(Pooled.of(readings[..., group])):
                covariance = row_covariances(law.pooled, readings[:, 0])[0]
                covariance[np.ix_(group, group)] = block
                given = covariance if width > 1 else covariance.item()
                nudged = Replicates(law.axis, pooled=given, independent=law.independent)
                omega = jax.tree.unflatten(
                    structure, [*laws[:position], nudged, *laws[position + 1 :]]
                )
                yield influence, equations.on(Dataset.read(inputs, args, omega, float64=True))
