"""`fit`: corrected estimates with standard errors, for any loss."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ccsgd_jax._inference._prediction import TreeModel
from ccsgd_jax._inference._result import FitResult
from ccsgd_jax._inference._solver import (
    Box,
    FitError,
    Reduction,
    Rows,
    candidate_rules,
    cluster_codes,
    estimator_name,
    find_reduction,
    flatten,
    gather_rows,
    in_float64,
    lone_readings,
    minimise,
    sandwich,
    solve_checked,
    trace,
)


def fit(
    loss_fn: Callable[..., Any],
    params: Any,
    inputs: Any,
    args: Any = (),
    *,
    omega: Any,
    cluster: Any = None,
    mesh: Mesh | None = None,
) -> FitResult:
    """Estimate the parameters that would minimise a loss on inputs free of error.

    The estimate solves Σᵢ ∇ E Re ℓ(θ; Wᵢ + iV) = 0. It is the root that is joined to the naive
    fit, followed as more and more of the noise is corrected. The rule for E is checked against a
    finer one at the solution. The fit is deterministic, and runs in float64 whatever JAX's
    settings are.

    Args:
        loss_fn: `loss_fn(params, inputs, *args)` gives one value for each row, or their mean or
            sum, with or without a penalty. Rows must not interact.
        params: starting values for the naive fit, as any pytree.
        inputs: the measured inputs, an array or a pytree of arrays with the rows first.
        args: further arguments. An array as long as the inputs is taken to have an entry for each
            row.
        omega: the error, as a variance, variances by column, a covariance, a law from
            `ccsgd.noise`, or a pytree prefix of these with None for clean inputs.
        cluster: a label for each row. Rows with the same label may be dependent.
        mesh: devices over which to share the rows. Across processes, each calls `fit` with the
            same NumPy arrays, or with global `jax.Array`s sharded by row.

    Raises:
        FitError: if there is no root, or the correction does not converge.
        NotAnalyticError: if the loss has a kink in the noisy inputs.

    Examples:
        >>> import numpy as np, jax.numpy as jnp, ccsgd_jax as ccsgd
        >>> rng = np.random.default_rng(0)
        >>> z = rng.normal(size=5000)
        >>> w, y = z + rng.normal(0, 0.5, 5000), rng.poisson(np.exp(0.8 * z))
        >>> def loss_fn(p, w, y):
        ...     return ccsgd.losses.poisson(p["a"] + p["b"] * w, y)
        >>> result = ccsgd.fit(loss_fn, {"a": 0, "b": 0}, w, (y,), omega=0.25)
        >>> print(f"{result.naive['b']:.1f} {result.params['b']:.1f}")
        0.6 0.8
    """
    # A list of numbers is one array, but a list of arrays is several arguments.
    args = in_float64(args)
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    with jax.enable_x64(True):
        start, layout, names = flatten(params)
        rows = gather_rows(inputs, args, omega, mesh)
        codes = cluster_codes(cluster, rows.count)
        objective = trace(loss_fn, layout, start, rows)
        survey = functools.partial(find_reduction, objective, rows)
        # A penalty may vanish at the starting values, so look just beside them first.
        beside = start + 1e-3 * np.cos(np.arange(len(start)))
        assumed = survey(beside, chunks=1) or survey(start, chunks=1) or Reduction()
        while True:
            candidates = candidate_rules(objective, rows, start, assumed)
            try:
                naive = minimise(candidates[0].equations, start, Box(), names)
            except FitError:
                _refuse_missing(rows)
                raise
            found = survey(naive.theta) or assumed
            if assumed.penalised or not found.penalised:
                break
            assumed = found
        root = solve_checked(candidates, naive, Box())
        uncertainty = sandwich(root, codes, nuisance=lone_readings(root))
    model = TreeModel(names, layout)
    return FitResult(root, uncertainty, model, naive.theta, estimator_name(root, "the loss"))


def _refuse_missing(rows: Rows) -> None:
    laws = rows.tree[0]
    if any(law and law.reads_replicates for law in laws):
        return
    for leaf in rows.by_row:
        if isinstance(leaf, np.ndarray) and not np.isfinite(leaf).all():
            raise ValueError(
                f"Row {np.argwhere(~np.isfinite(leaf))[0, 0]} of the data is missing or infinite. "
                "Drop such rows before the fit."
            ) from None
