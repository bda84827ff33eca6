"""`curve_fit`: a curve through points with errors in x and y."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ccsgd_jax._continuation import NotAnalyticError
from ccsgd_jax._data import BoundLoss, Dataset, cluster_codes, cluster_labels
from ccsgd_jax._inference._curve._arguments import (
    Curve,
    off_the_origin,
    read_errors,
    read_parameters,
    read_points,
)
from ccsgd_jax._inference._curve._weights import LeastSquares, Variances, inverse_variances, tangent
from ccsgd_jax._inference._plots import Points
from ccsgd_jax._inference._prediction import TreeModel
from ccsgd_jax._inference._result import FitResult
from ccsgd_jax._inference._solver import (
    FlatParams,
    LossEquations,
    bind_flat,
    candidate_rules,
    descend,
    estimator_name,
    lone_readings,
    minimise,
    sandwich,
    solve_checked,
)
from ccsgd_jax._numerics import axes_of, column_names, require_non_negative
from ccsgd_jax.noise import row_covariances

# Any weights give a consistent fit, so they need not be iterated far.
_REWEIGHTINGS = 5
_SETTLED = 0.01


def curve_fit(
    f: Callable[..., Any],
    x: Any,
    y: Any,
    p0: Any = None,
    *,
    x_err: Any,
    y_err: Any = None,
    bounds: Any = None,
    scatter: float | None = None,
    cluster: Any = None,
) -> FitResult:
    """Fit y = f(true x, *p) to points whose x is measured with error.

    It solves the complex correction of Σ wᵢ (yᵢ − f(xᵢ))², with the weights
    wᵢ = 1 / (y_errᵢ² + scatter² + x_errᵢ² · mean f′²). Unlike orthogonal distance regression,
    this is consistent on curves and under intrinsic scatter.

    Args:
        f: `f(x, *p)`, as in `scipy.optimize.curve_fit`, but written with `jax.numpy`.
        x: of shape (n,), or (k, n) for k inputs.
        y: of shape (n,).
        p0: starting values. By default, all ones.
        x_err: the SD of x's error, as a number or one for each point; zeros are allowed. Or a law
            from `ccsgd.noise`. For several inputs, a tuple with one of these for each, an array
            like x, or one law for rows of k values.
        y_err: the SD of y's error, as a number or one for each point. It only sets the weights.
        bounds: `(lower, upper)`, each a number or one for each parameter.
        scatter: the SD of y around the curve beyond `y_err`. By default it is estimated.
        cluster: a label for each point. Points with the same label may be dependent.

    Raises:
        FitError: if there is no root, or the correction does not converge.

    Examples:
        >>> import numpy as np, jax.numpy as jnp, ccsgd_jax as ccsgd
        >>> rng = np.random.default_rng(0)
        >>> z = rng.normal(size=5000)
        >>> x, y = z + rng.normal(0, 0.4, 5000), 2 * np.sin(1.2 * z) + rng.normal(0, 0.2, 5000)
        >>> result = ccsgd.curve_fit(lambda x, a, k: a * jnp.sin(k * x), x, y, [1, 1], x_err=0.4)
        >>> print(result.naive.round(1), result.params.round(1))
        [1.8 1. ] [2.  1.2]
    """
    columns = column_names(x) if axes_of(x) and len(x) == len(y) else {}
    x, y, law, rows_last, labels = read_points(x, y, x_err, y_err, cluster)
    known = read_errors(y_err, "y_err", labels) ** 2
    start, box, names = read_parameters(f, p0, bounds)
    require_non_negative(scatter=scatter or 0)
    codes = None if cluster is None else cluster_codes(cluster_labels(cluster, labels))
    curve, flat = Curve(f, rows_last), FlatParams.of(start)
    with jax.enable_x64(True):
        variances = Variances(known, row_covariances(law.for_data(x), x), scatter)
        by_input = np.diagonal(variances.of_x, axis1=1, axis2=2)
        x = x if law.reads_replicates else off_the_origin(x, by_input)
        data = functools.partial(Dataset.read, x, omega=law, float64=True)
        points = data(())
        model = functools.partial(tangent, bind_flat(curve, flat, points, inner=f), points)
        weights = inverse_variances(known)
        theta = descend(LeastSquares(model, y, weights), start, box)
        loss, extra = _traced_loss(curve, data, y, flat, x, by_input)
        weighting = variances.reweigh(model(theta), ~box.touches(theta), weights, y)
        for _ in range(_REWEIGHTINGS):
            weights = weighting.weights
            candidates = candidate_rules(loss, data((y, weights, *extra)), start)
            naive = minimise(candidates[0].equations, theta, box, names)
            root, theta = solve_checked(candidates, naive, box), naive.theta
            assert isinstance(root.equations, LossEquations)
            squares = root.equations.losses(root.evaluated_at, naive.basis) / weights
            at, free = model(root.theta), ~box.touches(root.theta)
            weighting = variances.reweigh(at, free, weights, y, squares)
            if np.abs(np.log(weighting.weights / weights)).max() < _SETTLED:
                break
        # With few points, the plain sandwich is too small: residuals shrink by their leverage.
        inflation = 1 / (1 - weighting.leverages) if codes is None else None
        uncertainty = sandwich(root, codes, inflation=inflation, nuisance=lone_readings(root))
        seen = np.asarray(law.observed(x))  # type: ignore[arg-type]
    x_sd = np.broadcast_to(np.sqrt(variances.of_x[:, 0, 0]), len(y))
    return FitResult(
        root,
        uncertainty,
        TreeModel(names, flat, curve.predict, columns),
        naive.theta,
        estimator_name(root, "weighted least squares"),
        scatter=weighting.scatter,
        _points=Points(seen, y, x_sd, np.sqrt(known)) if seen.ndim == 1 else None,
    )


def _traced_loss(
    curve: Curve,
    data: Callable[..., Dataset],
    y: np.ndarray,
    flat: FlatParams,
    x: np.ndarray,
    by_input: np.ndarray,
) -> tuple[BoundLoss, tuple[Any, ...]]:
    """The weighted loss, and the arguments that it takes after y and the weights.

    `by_input` holds the error variances, with a column for each input.
    """
    loss = bind_flat(curve.loss, flat, points := data((y, y)), inner=curve.f)
    exact = np.flatnonzero(~by_input.any(axis=0)).tolist()
    if exact and curve.rows_last and x.ndim == 2:
        try:
            candidate_rules(loss, points, flat.start)
        except NotAnalyticError:
            columns = {position: x[:, position] for position in exact}
            with contextlib.suppress(TypeError, AttributeError):  # f may need a true array.
                apart = bind_flat(curve.loss_apart, flat, data((y, y, columns)), inner=curve.f)
                return apart, (columns,)
    return loss, ()
