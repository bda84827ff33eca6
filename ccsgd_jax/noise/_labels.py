"""Matches an omega from pandas to the columns that it names."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np


def matched(omega: Any, inputs: Any) -> Any:
    """`omega`, with whatever is labelled in the order of the data frame that it describes."""
    if not any(hasattr(leaf, "iloc") for leaf in jax.tree.leaves(omega)):
        return omega
    if isinstance(omega, dict) and isinstance(inputs, dict):
        return {key: matched(part, inputs.get(key)) for key, part in omega.items()}
    if all(type(tree) in (list, tuple) for tree in (omega, inputs)) and len(omega) == len(inputs):
        return type(omega)(map(matched, omega, inputs))
    return in_order_of(getattr(inputs, "columns", ()), omega)


def in_order_of(columns: Iterable[Any], omega: Any) -> Any:
    """A Series of variances or a DataFrame of covariances, matched to `columns` by its labels.

    Labels that name none of the columns, such as 0, 1, ..., are read by position.
    """
    columns = [str(name) for name in columns]
    if not hasattr(omega, "iloc"):
        return omega
    axes = [[str(label) for label in axis] for axis in omega.axes]
    numbered = axes[-1] == list(map(str, range(len(columns)))) and set(columns) != set(axes[-1])
    if numbered or set(columns).isdisjoint(axes[-1]):
        return omega
    if omega.ndim == 2 and set(columns).isdisjoint(axes[0]):
        axes[0] = axes[1]
    if not all(labels.count(name) == 1 for labels in axes for name in columns):
        raise ValueError(
            f"omega is labelled {axes[-1][:30]}, but each of the columns {columns[:30]} must be "
            "among its labels once. Give 0 for a column without error."
        )
    return omega.to_numpy()[np.ix_(*([labels.index(name) for name in columns] for labels in axes))]
