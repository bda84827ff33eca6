"""`curve_fit`: a curve through points with errors in x and y."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ccsgd_jax._continuation import NotAnalyticError
from ccsgd_jax._inference._curve._arguments import (
    Curve,
    off_the_origin,
    read_errors,
    read_parameters,
    read_points,
)
from ccsgd_jax._inference._curve._weights import Tangent, Variances, inverse_variances, tangent
from ccsgd_jax._inference._plots import Points
from ccsgd_jax._inference._prediction import TreeModel
from ccsgd_jax._inference._result import FitResult
from ccsgd_jax._inference._solver import (
    Box,
    LossEquations,
    Objective,
    Rows,
    candidate_rules,
    cluster_codes,
    estimator_name,
    flatten,
    gather_rows,
    lone_readings,
    minimise,
    sandwich,
    solve_checked,
    trace,
)
from ccsgd_jax._numerics import require_non_negative
from ccsgd_jax.noise import Law, row_covariances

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
    x, y, law, rows_last = read_points(x, y, x_err)
    known = read_errors(y_err, "y_err", len(y)) ** 2
    start, box, names = read_parameters(f, p0, bounds)
    require_non_negative(scatter=scatter or 0)
    codes, curve = cluster_codes(cluster, len(y)), Curve(f, rows_last)
    with jax.enable_x64(True):
        start, layout, _ = flatten(start)
        rows = gather_rows(x, (), law)
        variances = Variances(known, row_covariances(rows.tree[0][0], x), scatter)
        by_input = np.diagonal(variances.of_x, axis1=1, axis2=2)
        if not law.reads_replicates and (moved := off_the_origin(x, by_input)) is not x:
            x, rows = moved, gather_rows(moved, (), law)
        model = functools.partial(tangent, trace(curve, layout, start, rows, f), rows)
        weights = inverse_variances(known)
        theta = _least_squares(model, y, weights, start, box)
        objective, extra = _traced_loss(curve, x, y, law, start, by_input)
        weighting = variances.reweigh(model(theta), ~box.touches(theta), weights, y)
        for _ in range(_REWEIGHTINGS):
            weights = weighting.weights
            candidates = candidate_rules(
                objective, gather_rows(x, (y, weights, *extra), law), start
            )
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
        TreeModel(names, layout, curve.predict),
        naive.theta,
        estimator_name(root, "weighted least squares"),
        scatter=weighting.scatter,
        _points=Points(seen, y, x_sd, np.sqrt(known)) if seen.ndim == 1 else None,
    )


def _traced_loss(
    curve: Curve, x: np.ndarray, y: np.ndarray, law: Law, start: np.ndarray, by_input: np.ndarray
) -> tuple[Objective, tuple[Any, ...]]:
    """The weighted loss, and the arguments that it takes after y and the weights.

    `by_input` holds the error variances, with a column for each input.
    """

    def traced(loss: Callable[..., Any], *extra: Any) -> tuple[Objective, Rows]:
        rows = gather_rows(x, (y, np.ones(len(y)), *extra), law)
        return trace(loss, flatten(start)[1], start, rows, curve.f), rows

    objective, rows = traced(curve.loss)
    exact = np.flatnonzero(~by_input.any(axis=0)).tolist()
    if exact and curve.rows_last and x.ndim == 2:
        try:
            candidate_rules(objective, rows, start)
        except NotAnalyticError:
            columns = {position: x[:, position] for position in exact}
            with contextlib.suppress(TypeError, AttributeError):  # f may need a true array.
                return traced(curve.loss_apart, columns)[0], (columns,)
    return objective, ()


def _least_squares(
    model: Callable[[np.ndarray], Tangent],
    y: np.ndarray,
    weights: np.ndarray,
    start: np.ndarray,
    box: Box,
) -> np.ndarray:
    """SciPy's own search, so that starting values that work there find the same minimum here."""
    from scipy.optimize import least_squares

    root_weights, latest = np.sqrt(weights), {}

    def residuals(theta: np.ndarray) -> np.ndarray:
        latest[0] = theta.copy(), model(theta)
        return root_weights * (latest[0][1].values - y)

    def jacobian(theta: np.ndarray) -> np.ndarray:
        if not np.array_equal(theta, latest[0][0]):
            residuals(theta)
        return root_weights[:, None] * latest[0][1].by_params

    if not (np.isfinite(residuals(start)).all() and np.isfinite(jacobian(start)).all()):
        return start  # `minimise` explains.
    method = "trf" if np.isfinite(np.array(box)).any() else "lm"
    with np.errstate(all="ignore"):
        found = least_squares(residuals, start, jacobian, box, method, x_scale="jac", gtol=1e-14)
    return found.x
