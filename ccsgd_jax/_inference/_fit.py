"""`fit`: corrected estimates with standard errors, for any loss."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from ccsgd_jax._data import (
    Additivity,
    BoundLoss,
    Constants,
    Dataset,
    arranged,
    chunk_size,
    chunks,
    cluster_codes,
    cluster_labels,
    find_additivity,
    mesh_of_rows,
    on_mesh,
)
from ccsgd_jax._inference._prediction import TreeModel
from ccsgd_jax._inference._result import FitResult
from ccsgd_jax._inference._solver import (
    Box,
    FitError,
    FlatParams,
    bind_flat,
    candidate_rules,
    estimator_name,
    lone_readings,
    minimise,
    sandwich,
    solve_checked,
)
from ccsgd_jax._numerics import is_list_of_numbers

_REMEDY = (
    "Write it as a mean or a sum of one term for each row, plus any penalty, or return those terms "
    "(for a weighted mean, weight × term). Pass every array that has one entry for each row in "
    "`inputs` or `args`, and do not close over it."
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
    args = args if isinstance(args, tuple | list) and not is_list_of_numbers(args) else (args,)
    data, mesh = Dataset.read(inputs, args, omega, float64=True), mesh_of_rows(mesh)
    flat = FlatParams.of(arranged(params, data))
    codes = None if cluster is None else cluster_codes(cluster_labels(cluster, data.labels))
    with jax.enable_x64(True):
        loss, start = bind_flat(loss_fn, flat, data, mesh), flat.start
        survey = functools.partial(_additivity, loss, data)
        # A penalty may vanish at the starting values, so look just beside them first.
        beside = start + 1e-3 * np.cos(np.arange(len(start)))
        assumed = survey(beside, 1) or survey(start, 1) or Additivity()
        while True:
            candidates = candidate_rules(loss, data, start, assumed)
            try:
                naive = minimise(candidates[0].equations, start, Box(), flat.names)
            except FitError:
                _refuse_missing(data)
                raise
            # At a perfect fit the losses are only rounding, so this too is just beside it.
            found = survey(naive.theta * (1 + 1e-6 * np.cos(np.arange(len(start))))) or assumed
            if assumed.penalised or not found.penalised:
                break
            assumed = found
        root = solve_checked(candidates, naive, Box())
        uncertainty = sandwich(root, codes, nuisance=lone_readings(root))
    model = TreeModel(flat.names, flat, columns=data.columns)
    return FitResult(root, uncertainty, model, naive.theta, estimator_name(root, "the loss"))


def _additivity(
    loss: BoundLoss, data: Dataset, theta: np.ndarray, count: int | None = None
) -> Additivity | None:
    """The sandwich and the chunks both rely on it. `count` limits the chunks that are tested."""
    parts = itertools.islice(chunks(data, chunk_size(len(theta) + data.width), loss.mesh), count)
    try:
        with on_mesh(loss.mesh):
            found = find_additivity(
                loss, theta, (x for _, x in parts), Constants(None, data.shared)
            )
    except (TypeError, ValueError) as error:
        raise ValueError(f"The loss fails on a subset of the rows ({error}). {_REMEDY}") from error
    if found and not found.holds:
        raise ValueError(
            "The rows of this loss interact: its value on a batch is neither the mean nor the sum "
            f"of its values on single rows. {_REMEDY}"
        )
    return found


def _refuse_missing(data: Dataset) -> None:
    replicated = any(law and law.reads_replicates for law in data.whole.laws)
    if not replicated and len(rows := data.incomplete_rows()):
        raise ValueError(
            f"Row {rows[0]} of the data is missing or infinite. Drop such rows before the fit."
        ) from None
