"""The result of `fit`, `curve_fit` and `glm`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ccsgd_jax._inference._plots import Points, plot_curve, plot_path
from ccsgd_jax._inference._solver import Path, Root, Uncertainty, follow
from ccsgd_jax._inference._summary import summarise
from ccsgd_jax._numerics import require_probability


class Model(Protocol):
    """How an interface names its parameters, gives them back, and predicts from them."""

    @property
    def names(self) -> list[str]: ...

    def structured(self, values: np.ndarray, columns: Sequence[str] = ()) -> Any:
        """`values`, whose first axis is the flat parameters, in the form the user knows."""

    def labelled(self, covariance: np.ndarray) -> Any: ...

    @property
    def predict(self) -> Callable[..., Any]:
        """Takes (theta, inputs, margins, **options). `margins` asks for intervals: it is None, or
        a factor of the covariance times a quantile."""


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FitResult:
    """Corrected estimates and their uncertainty.

    `params`, `std_errors` and `naive` are float64, in the form of the starting values for `fit`,
    arrays for `curve_fit`, and Series by term for `glm`. As in SciPy, a result unpacks into
    `params, covariance`.

    Attributes:
        estimator: the estimator's name.
        dropped: how many rows `glm` left out for missing values.
        scatter: the intrinsic scatter (an SD) in the weights of `curve_fit`.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> x, y = [0.1, 0.9, 2.2, 2.9, 4.1, 4.8], [1.0, 3.1, 4.9, 7.2, 8.8, 11.1]
        >>> result = ccsgd.curve_fit(lambda x, a, b: a + b * x, x, y, [0, 1], x_err=0.15)
        >>> result.names, result.conf_int().shape, result.predict([1, 2, 3]).shape
        (['a', 'b'], (2, 2), (3,))
    """

    _root: Root
    _uncertainty: Uncertainty
    _model: Model
    _naive: np.ndarray
    estimator: str
    dropped: int = 0
    scatter: float | None = None
    _notes: tuple[str, ...] = ()
    _points: Points | None = None

    @property
    def params(self) -> Any:
        """The corrected estimates."""
        return self._model.structured(self._root.theta.copy())

    @property
    def naive(self) -> Any:
        """The estimates that ignore the noise."""
        return self._model.structured(self._naive.copy())

    @property
    def std_errors(self) -> Any:
        """Sandwich standard errors. NaN for a parameter that is held by its bound."""
        return self._model.structured(self._std_errors)

    @property
    def covariance(self) -> Any:
        """The sandwich covariance of the flattened estimates, in the order of `names`.

        The row and the column of a parameter that is held by its bound are NaN.
        """
        return self._model.labelled(self._factor @ self._factor.T)

    @property
    def names(self) -> list[str]:
        """The name of each flattened parameter."""
        return list(self._model.names)

    @property
    def rows(self) -> int:
        """How many rows were used."""
        return self._root.equations.rows

    @functools.cached_property
    def path(self) -> Path:
        """The estimates as a growing share of the error variance is corrected.

        It has `.shares` and flattened `.estimates`, and is solved for when first read.
        """
        return follow(self._root.equations, self._root.naive, self._root.box, longest=1 / 16).path

    def conf_int(self, level: float = 0.95) -> Any:
        """Intervals of estimate ± t × standard error: `params` with a last axis (lower, upper)."""
        return self._model.structured(self._intervals(level), ("lower", "upper"))

    def predict(self, inputs: Any, *, level: float | None = None, **options: Any) -> Any:
        """The fitted mean at inputs that are free of error.

        Args:
            inputs: for `glm` a table, and otherwise what the model takes.
            level: if given, a last axis holds (mean, lower, upper), with pointwise confidence
                limits for the mean by the delta method.
            **options: `fit` knows only a loss, so it needs `model=`, a function of
                `(params, inputs)`. `glm` takes `offset=`.
        """
        margins = None if level is None else self._quantile(level) * self._uncertainty.factor
        return self._model.predict(self._root.theta, inputs, margins, **options)

    def summary(self, level: float = 0.95) -> str:
        """A table of the estimates, their intervals and the naive fit."""
        columns = (self._root.theta, self._std_errors, *self._intervals(level).T, self._naive)
        facts = [f"Estimator: {self.estimator}", f"Rows: {self.rows:,}"]
        if self.dropped:
            facts[-1] += f" ({self.dropped:,} dropped for missing values)"
        clusters = self._uncertainty.clusters
        facts.append("Standard errors: sandwich" + (f", {clusters:,} clusters" if clusters else ""))
        if self.scatter is not None:
            facts.append(f"Intrinsic scatter: {self.scatter:.4g}")
        return summarise([*facts, *self._notes], self.names, np.column_stack(columns), level)

    def plot_path(self, names: Sequence[str] | None = None, level: float = 0.95) -> Any:
        """A Matplotlib figure of the estimates, or those in `names`, against the noise scale."""
        return plot_path(self.path, self.names, self._intervals(level), names)

    def plot(self, ax: Any = None, level: float = 0.95) -> Any:
        """Draw a one-input `curve_fit`: data, error bars, curve and band. Returns the axes."""
        naive: Callable[..., Any] = functools.partial(
            self._model.predict, self._naive, margins=None
        )
        return plot_curve(
            self._points, functools.partial(self.predict, level=level), naive, level, ax
        )

    def __iter__(self) -> Iterator[Any]:
        return iter((self.params, self.covariance))

    def __repr__(self) -> str:
        return self.summary()

    @property
    def _factor(self) -> np.ndarray:
        held = self._root.box.touches(self._root.theta)
        return np.where(held[:, None], np.nan, self._uncertainty.factor)

    @property
    def _std_errors(self) -> np.ndarray:
        return np.linalg.norm(self._factor, axis=1)

    def _intervals(self, level: float) -> np.ndarray:
        margins = self._quantile(level) * self._std_errors
        return self._root.theta[:, None] + np.outer(margins, [-1, 1])

    def _quantile(self, level: float) -> float:
        from scipy.special import stdtrit  # Importing SciPy would slow `import ccsgd_jax`.

        require_probability(level=level)
        return float(stdtrit(self._uncertainty.dof, (1 + level) / 2))
