"""What a loss needs when its inputs are `noise.Replicates`."""

from collections.abc import Iterator

import jax
import numpy as np

from ccsgd_jax._inference._solver._chunked import Rows
from ccsgd_jax._inference._solver._equations import Equations
from ccsgd_jax._inference._solver._loss_equations import LossEquations
from ccsgd_jax._inference._solver._nuisance import Nuisance, Pooled, nuisance
from ccsgd_jax._inference._solver._root import Root
from ccsgd_jax._inference._solver._setup import gather_rows
from ccsgd_jax.noise import Gaussian, Replicates, row_covariances


def with_known_covariance(rows: Rows) -> Rows | None:
    """The means of any readings, with Gaussian noise of their pooled covariance."""
    laws, inputs, args = rows.tree
    leaves, structure = jax.tree.flatten(inputs)
    positions = [i for i, law in enumerate(laws) if law and law.reads_replicates]
    for i in positions:
        (covariance,), leaves[i] = row_covariances(laws[i], leaves[i]), laws[i].observed(leaves[i])
        std = np.sqrt(np.diag(covariance)).reshape(leaves[i].shape[1:])
        laws[i] = Gaussian(covariance) if leaves[i].ndim == 2 else Gaussian(std=std)
    omega = jax.tree.unflatten(structure, laws)
    return (
        gather_rows(jax.tree.unflatten(structure, leaves), args, omega, rows.mesh)
        if positions
        else None
    )


def lone_readings(root: Root) -> Nuisance | None:
    """The uncertainty of the pooled covariance that rows with one reading rely on.

    The other rows need none: their own contrasts are part of their scores.
    """
    assert isinstance(root.equations, LossEquations)
    return nuisance(root, _nudged(root.equations))


def _nudged(equations: LossEquations) -> Iterator[tuple[np.ndarray, Equations]]:
    rows = equations.data
    laws, inputs, args = rows.tree
    leaves, structure = jax.tree.flatten(inputs)
    for position in rows.pooled:
        law, readings = (
            laws[position],
            np.atleast_3d(np.moveaxis(leaves[position], laws[position].axis, 1)),
        )
        width = readings.shape[2]
        groups = [[j] for j in range(width)] if law.independent else [list(range(width))]
        for group in groups:
            for influence, block in Pooled.of(readings[..., group]).nudges():
                covariance = row_covariances(law.pooled, readings[:, 0])[0]
                covariance[np.ix_(group, group)] = block
                given = covariance if width > 1 else covariance.item()
                nudged = Replicates(law.axis, pooled=given, independent=law.independent)
                omega = jax.tree.unflatten(
                    structure, [*laws[:position], nudged, *laws[position + 1 :]]
                )
                yield influence, equations.on(gather_rows(inputs, args, omega, rows.mesh))
