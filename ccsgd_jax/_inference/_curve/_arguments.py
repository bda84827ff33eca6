"""The arguments of `curve_fit`, in the forms that SciPy takes."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._inference._solver import Box
from ccsgd_jax._numerics import (
    Labels,
    aligned,
    as_floats,
    axes_of,
    is_list_of_numbers,
    labels_of,
    require,
    require_non_negative,
)
from ccsgd_jax.noise import Columns, Gaussian, Law


@dataclasses.dataclass(frozen=True)
class Curve:
    """`f(x, *p)`, for inputs with their rows first. SciPy puts the rows of several inputs last."""

    f: Callable[..., Any]
    rows_last: bool

    def __call__(self, params: jax.Array, x: jax.Array) -> jax.Array:
        values = self.predict(params, x.T if self.rows_last else x)
        if values.size != len(x):
            raise ValueError(
                f"f must return one value for each point, but gave the shape {values.shape} for "
                f"{len(x)}. It must take all its data from x; give a column without error as a "
                "further input."
            )
        return values.reshape(len(x))

    def predict(self, params: jax.Array, x: Any) -> jax.Array:
        return jnp.asarray(self.f(jnp.asarray(x, float), *params))

    def loss(self, params: jax.Array, x: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
        return weights * (self(params, x) - y) ** 2

    def loss_apart(
        self, params: jax.Array, x: jax.Array, y: jax.Array, weights: jax.Array, exact: Any
    ) -> jax.Array:
        """`f` gets a tuple of inputs, so that the `exact` ones may be compared or be indices."""
        inputs = tuple(exact.get(position, column) for position, column in enumerate(x.T))
        return weights * (jnp.reshape(self.f(inputs, *params), len(x)) - y) ** 2


def read_points(x: Any, y: Any, x_err: Any, *beside: Any) -> tuple[Any, Any, Law, bool, Labels]:
    """x with its rows first, y, x's law, whether the user's x has its rows last, and the labels.

    `beside` are the other arguments that may have an entry for each point.
    """
    if turned := hasattr(x, "iloc") and x.shape[1:] == np.shape(y):  # A frame in SciPy's layout.
        x, x_err = x.T, x_err.T if hasattr(x_err, "iloc") else x_err
    inputs, others = (jax.tree.leaves(v, is_list_of_numbers) for v in (x, (y, x_err, beside)))
    labels = rows = labels_of(inputs, others, np.shape(y)[:1])
    if axes_of(x):
        labels = Labels.of(x, rows)
    elif len(inputs) > 1 and all(names := [getattr(part, "name", None) for part in inputs]):
        labels = rows._replace(columns=names)
    x, y = (as_floats(aligned(v, rows, (), name), name) for name, v in (("x", x), ("y", y)))
    x = x.T if turned else x
    if y.ndim != 1:
        raise ValueError(f"y must be one-dimensional, but has the shape {y.shape}.")
    replicates = isinstance(x_err, Law) and x_err.reads_replicates
    if x.ndim not in (1, 2, 2 + replicates) or len(y) not in (x.shape[0], x.shape[-1]):
        raise ValueError(
            f"x has the shape {x.shape}, but y has {len(y)} points. Give x as ({len(y)},), or as "
            f"(k, {len(y)}) for k inputs."
        )
    require("y", y, np.isfinite, "finite (drop the points with missing values)")
    if not replicates:
        require("x", x, np.isfinite, "finite (drop the points with missing values)")
    rows_last = x.ndim == 2 and x.shape[1] == len(y) and not replicates
    x = np.ascontiguousarray(x.T if rows_last else x)
    labels = labels._replace(shape=x.shape[:1] + x.shape[1 + replicates :])
    return x, y, _law(x_err, labels, rows_last), rows_last or x.ndim == 3, rows


def off_the_origin(x: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Move a 0 without error, among values with error, by far less than rounding.

    The complex form of a power or a root has no value at 0, although the real one has.
    """
    if not (variances == 0).any():
        return x
    columns = x.reshape(len(x), -1)
    stuck = (columns == 0) & (variances == 0) & variances.any(axis=0)
    return np.where(stuck, 1e-60 * np.abs(columns).max(axis=0), columns).reshape(x.shape)


def _law(x_err: Any, labels: Labels, rows_last: bool) -> Law:
    shape = labels.shape
    if isinstance(x_err, Law):
        return x_err.matched(labels)
    if len(shape) == 1:
        return Gaussian(std=read_errors(x_err, "x_err", labels))
    if isinstance(x_err, tuple | list) and len(x_err) == shape[1]:
        one_input = labels._replace(shape=shape[:1], columns=None)
        if any(isinstance(entry, Law) for entry in x_err):
            return Columns([_law(entry, one_input, False) for entry in x_err]).matched(labels)
        return Gaussian(std=np.column_stack([read_errors(e, "x_err", one_input) for e in x_err]))
    std = labels.match(as_floats(x_err, "x_err"), axes_of(x_err), "x_err")
    require_non_negative(x_err=std)
    std = std.T if rows_last and not axes_of(x_err) else std
    if std.shape not in ((), shape[1:], (1, shape[1]), (shape[0], 1), shape):
        raise ValueError(
            f"For {shape[1]} inputs, x_err must be one SD, one entry for each input, or an array "
            f"shaped like x, but it has the shape {np.shape(x_err)}."
        )
    return Gaussian(std=std)


def read_errors(errors: Any, name: str, labels: Labels) -> np.ndarray:
    """One SD for each point."""
    rows, std = labels.shape[0], as_floats(0.0 if errors is None else errors, name)
    std = labels.match(std, axes_of(errors), name)
    require_non_negative(**{name: std})
    if std.shape not in ((), (1,), (rows,)):
        raise ValueError(
            f"{name} must be one SD, or one for each of the {rows} points, but has the shape "
            f"{std.shape}."
        )
    return np.broadcast_to(std, rows)


def _by_name(values: Any, what: str, names: list[str]) -> np.ndarray:
    """A value for each parameter. Those of a Series are matched to the names that `f` gives."""
    axes = axes_of(values) if names else ()
    return Labels((1, len(names)), columns=names).match(as_floats(values, what), axes, what)


def read_parameters(
    f: Callable[..., Any], p0: Any, bounds: Any
) -> tuple[np.ndarray, Box, list[str]]:
    """The starting values, their bounds, and the names that `f` gives them."""
    positional = [
        parameter.name
        for parameter in inspect.signature(f).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ][1:]
    start = np.ones(len(positional)) if p0 is None else _by_name(p0, "p0", positional).ravel()
    try:
        inspect.signature(f).bind(None, *start)
    except TypeError as error:
        raise ValueError(
            f"f cannot be called as f(x, *p0) with {len(start)} values: {error}"
        ) from None
    if hasattr(bounds, "lb"):
        bounds = bounds.lb, bounds.ub
    limits = [_by_name(b, "bounds", positional[: len(start)]) for b in bounds or Box()]
    try:
        lower, upper = (np.broadcast_to(b, start.shape) for b in limits)
    except ValueError:
        raise ValueError(
            f"bounds must be (lower, upper), each one number or {len(start)} of them."
        ) from None
    if not (lower < upper).all():
        raise ValueError("Each lower bound must be below its upper bound. Use ±np.inf for none.")
    if p0 is None:
        start = np.clip(start, lower, upper)
    if ((start < lower) | (start > upper)).any():
        raise ValueError(f"p0 = {start.tolist()} lies outside the bounds.")
    names = positional[: len(start)] + [f"p{j}" for j in range(len(positional), len(start))]
    return start, Box(lower, upper), names
