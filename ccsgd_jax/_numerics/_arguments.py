"""Checks on arguments that several interfaces share."""

from collections.abc import Callable

import jax
import numpy as np
from numpy.typing import ArrayLike


def require(
    name: str, value: ArrayLike, holds: Callable[[np.ndarray], ArrayLike], wanted: str
) -> None:
    """Refuses `value` unless it is finite and `holds` throughout. A traced value passes."""
    if isinstance(value, jax.core.Tracer):
        return
    try:
        numbers = np.asarray(value, dtype=float)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be {wanted}, but is {value!r}.") from None
    valid = np.isfinite(numbers) & np.asarray(holds(numbers))
    if not valid.all():
        verb = "holds" if numbers.ndim else "is"
        raise ValueError(f"{name} must be {wanted}, but {verb} {numbers[~valid][0]:g}.")


def require_positive(**values: ArrayLike) -> None:
    for name, value in values.items():
        require(name, value, lambda x: x > 0, "a positive number")


def require_non_negative(**values: ArrayLike) -> None:
    for name, value in values.items():
        require(name, value, lambda x: x >= 0, "a number that is 0 or more")


def require_count(**values: ArrayLike) -> None:
    for name, value in values.items():
        require(name, value, lambda x: (x >= 1) & (x == np.floor(x)), "a whole number, 1 or more")


def require_probability(**values: ArrayLike) -> None:
    for name, value in values.items():
        require(name, value, lambda x: (x > 0) & (x < 1), "strictly between 0 and 1")


def require_tuple(args: object) -> None:
    if not isinstance(args, tuple | list):
        raise ValueError("args must be a tuple of the loss's further arguments: write args=(y,).")
