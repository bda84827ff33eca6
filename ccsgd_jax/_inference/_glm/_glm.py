"""`glm`: a generalised linear model from a formula and a table with noisy columns."""

import collections
import importlib.util
import sys
from typing import Any

from ccsgd_jax._inference._result import FitResult


def glm(
    formula: str,
    data: Any,
    *,
    family: str = "gaussian",
    omega: Any,
    weights: Any = None,
    offset: Any = None,
    cluster: Any = None,
    estimator: str = "auto",
) -> FitResult:
    """Fit link(E y) = Σ βⱼ·termⱼ, where some columns are measured with error.

    Where Gaussian noise enters a binomial or Poisson model linearly, the estimator is the
    conditional score of Stefanski and Carroll. Otherwise it is the complex correction of the
    family's entire loss. Rows with missing values are dropped and counted.

    Args:
        formula: as in Formulaic, such as `"y ~ x + I(x**2) + x:C(group) + offset(log(t))"`. Noisy
            columns may appear in powers, interactions and smooth transforms. Its terms are
            evaluated as Python code.
        data: a pandas or Polars DataFrame, or a dict of columns.
        family: `"gaussian"`, `"binomial"` (logit link), `"poisson"` or `"gamma"` (log link).
        omega: maps each noisy column to its error: a variance; a variance for each row, as values
            or a column's name; a law from `ccsgd.noise`; or a list of the columns that hold its
            replicate readings, whose mean it then is. A tuple of columns maps to their covariance,
            their joint law, or a list of readings for each.
        weights: a weight for each row, as values or a column's name; for proportions, the trials.
        offset: added to the linear predictor, as values or a column's name.
        cluster: a label for each row, as values or a column's name.
        estimator: `"conditional"` or `"corrected"`, to override the choice.

    Raises:
        FitError: if the data show separation, there is no root, or the correction does not
            converge.

    Examples:
        >>> import numpy as np, ccsgd_jax as ccsgd
        >>> rng = np.random.default_rng(0)
        >>> z = rng.normal(size=20_000)
        >>> data = {"w": z + rng.normal(size=z.size), "y": rng.logistic(size=z.size) < 2 * z}
        >>> result = ccsgd.glm("y ~ w", data, family="binomial", omega={"w": 1.0})
        >>> print(f"{result.naive['w']:.1f} {result.params['w']:.0f}", result.estimator)
        0.7 2 conditional score
    """
    if not all(importlib.util.find_spec(name) for name in ("formulaic", "pandas")):
        raise ImportError("glm needs pandas and Formulaic: pip install 'ccsgd-jax[stats]'")
    from ccsgd_jax._inference._glm._blocks import read_omega
    from ccsgd_jax._inference._glm._columns import NamedColumns
    from ccsgd_jax._inference._glm._design import build_design
    from ccsgd_jax._inference._glm._estimators import Estimation
    from ccsgd_jax._inference._glm._families import FAMILIES
    from ccsgd_jax._inference._glm._formula import Formula

    family = family.lower() if isinstance(family, str) else family
    for name, value, known in [
        ("family", family, list(FAMILIES)),
        ("estimator", estimator, ["auto", "conditional", "corrected"]),
    ]:
        if value not in known:
            raise ValueError(f"{name} must be one of {known}, but is {value!r}.")
    table = NamedColumns(data)
    blocks = read_omega(omega, table)
    columns = [*table.names, *(n for b in blocks for n in b.columns if n not in table.names)]
    caller = sys._getframe(1)
    scope = collections.ChainMap(dict(caller.f_locals), caller.f_globals)
    parsed = Formula.parse(formula, columns, len(table), scope)
    design = build_design(
        parsed, table, family, blocks, weights=weights, offset=offset, cluster=cluster
    )
    return Estimation(design).result(estimator)
