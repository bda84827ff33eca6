"""From a loss and its data to rows and a traced objective."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ccsgd_jax._data import count_rows, mark_rows
from ccsgd_jax._inference._solver._chunked import Rows
from ccsgd_jax._inference._solver._layout import Layout, in_float64
from ccsgd_jax._inference._solver._objective import Objective
from ccsgd_jax.noise import Replicates, as_laws, laws_by_leaf, matched

MOST_PARAMETERS = 2000


def gather_rows(inputs: Any, args: Any, omega: Any, mesh: Mesh | None = None) -> Rows:
    """Find which arrays, the scales of laws among them, have an entry for each row."""
    omega, inputs, args = matched(omega, inputs), in_float64(inputs), in_float64(args)
    count, (leaves, structure) = count_rows(inputs), jax.tree.flatten(inputs)
    laws: list[Any] = laws_by_leaf(as_laws(omega), inputs)
    pooled = []
    for position, law in enumerate(laws):
        if law is None:
            continue
        if leaves[position].dtype.kind != "f":
            leaves[position] = leaves[position].astype(np.float64)
        if law.reads_replicates:
            laws[position] = law.for_data(leaves[position])
            if isinstance(law, Replicates) and laws[position] is not law:
                pooled.append(position)
    data = (laws, jax.tree.unflatten(structure, leaves), args)
    return Rows(data, mark_rows(*data), count, mesh, pooled)


def trace(
    function: Callable[..., Any], layout: Layout, theta: np.ndarray, rows: Rows, *known_by: Any
) -> Objective:
    """`known_by` are the user's functions inside `function`."""
    check_size(len(theta), rows.count)
    try:
        return Objective.of(function, layout, theta, rows, *known_by)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The model must be written with jax.numpy, so that it can be differentiated and "
            "continued to complex inputs. Replace numpy, math and scipy functions by their "
            "jax.numpy or jax.scipy namesakes (np.exp by jnp.exp), and `if` by jnp.where."
        ) from error


def check_size(parameters: int, rows: float, subject: str = "The model") -> None:
    if parameters > MOST_PARAMETERS:
        raise ValueError(
            f"{subject} has {parameters:,} parameters, and standard errors are computed for at "
            f"most {MOST_PARAMETERS:,}. For a large model, use ccsgd.train."
        )
    if rows <= parameters:
        raise ValueError(
            f"Estimating {parameters} parameters with standard errors needs more than {parameters} "
            f"rows, but there are {rows}."
        )
