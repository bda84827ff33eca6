"""From a loss and its data to rows and a traced objective."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ccsgd_jax._inference._arrays import Layout, as_arrays
from ccsgd_jax._inference._laws import varies_by_row
from ccsgd_jax._inference._objective import Objective
from ccsgd_jax._inference._rows import Rows
from ccsgd_jax._problem import is_array
from ccsgd_jax.noise import Replicates
from ccsgd_jax.noise._omega import as_laws, laws_by_leaf

MOST_PARAMETERS = 2000


def gather_rows(inputs: Any, args: Any, omega: Any, mesh: Mesh | None = None) -> Rows:
    """Find which arrays, the scales of laws among them, have an entry for each row."""
    inputs, args = as_arrays(inputs), as_arrays(args)
    leaves, structure = jax.tree.flatten(inputs)
    if not leaves or not all(is_array(x) and x.ndim and len(x) == len(leaves[0]) for x in leaves):
        raise ValueError(
            "The inputs must be numeric arrays whose first axis counts the rows, but have the "
            f"shapes {[np.shape(x) for x in leaves]}. Pass anything else in `args`."
        )
    laws: list[Any] = laws_by_leaf(as_laws(omega), inputs)
    count, by_row = len(leaves[0]), []
    pooled = []
    for position, law in enumerate(laws):
        if law is None:
            continue
        if leaves[position].dtype.kind != "f":
            leaves[position] = leaves[position].astype(np.float64)
        seen = leaves[position]
        if law.reads_replicates:
            laws[position] = law.for_data(seen)
            if isinstance(law, Replicates) and laws[position] is not law:
                pooled.append(position)
            seen = jax.eval_shape(law.observed, seen)
            if seen.shape[:1] != (count,):
                raise ValueError(
                    "The first axis must count the rows. Stack the readings along axis 1."
                )
        laws[position].components(leaves[position])  # This checks the law's shape.
        by_row += varies_by_row(laws[position], seen.shape)
    by_row += [True] * len(leaves)
    by_row += [is_array(arg) and arg.shape[:1] == (count,) for arg in jax.tree.leaves(args)]
    return Rows((laws, jax.tree.unflatten(structure, leaves), args), by_row, count, mesh, pooled)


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


def check_size(parameters: int, rows: int) -> None:
    if parameters > MOST_PARAMETERS:
        raise ValueError(
            f"The model has {parameters:,} parameters, and standard errors are computed for at "
            f"most {MOST_PARAMETERS:,}. For a large model, use ccsgd.train."
        )
    if rows <= parameters:
        raise ValueError(
            f"Estimating {parameters} parameters with standard errors needs more than {parameters} "
            f"rows, but there are {rows}."
        )
