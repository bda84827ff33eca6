"""Figures of a result. Matplotlib is imported only when one is drawn."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ccsgd_jax._inference._solver import Path
from ccsgd_jax._numerics import pyplot

_MOST_PANELS = 24
_MOST_POINTS = 2000


class Points(NamedTuple):
    """Data of one input, with error SDs."""

    x: np.ndarray
    y: np.ndarray
    x_err: np.ndarray
    y_err: np.ndarray


def plot_path(
    path: Path, names: list[str], intervals: np.ndarray, chosen: Sequence[str] | None
) -> Any:
    chosen = names if chosen is None else [chosen] if isinstance(chosen, str) else list(chosen)
    if not 0 < len(chosen) <= _MOST_PANELS or not set(chosen) <= set(names):
        raise ValueError(f"Pass names= with 1 to {_MOST_PANELS} of the parameters {names[:50]}.")
    width = min(len(chosen), 3)
    height = math.ceil(len(chosen) / width)
    figure = pyplot().figure(figsize=(3.4 * width, 2.6 * height + 0.3), layout="constrained")
    for panel, name in enumerate(chosen, start=1):
        ax = figure.add_subplot(height, width, panel)
        values, interval = path.estimates[:, names.index(name)], intervals[names.index(name)]
        ax.plot(path.shares, values, color="C0")
        ax.plot(0, values[0], "o", color="C7")
        ax.errorbar(1, values[-1], np.ptp(interval) / 2, fmt="o", color="C0", capsize=3)
        ax.set_title(name, parse_math=False)
    figure.supxlabel("Share of the error variance corrected", fontsize="medium")
    return figure


def plot_curve(
    points: Points | None,
    band: Callable[[np.ndarray], np.ndarray],
    naive: Callable[[np.ndarray], np.ndarray],
    level: float,
    ax: Any,
) -> Any:
    if points is None:
        raise ValueError("plot() draws a curve_fit of one input. Use plot_path() or predict().")
    ax = ax or pyplot().subplots(layout="constrained")[1]
    x, y, x_err, y_err = (part[:: math.ceil(len(points.x) / _MOST_POINTS)] for part in points)
    label = "data" if len(x) == len(points.x) else f"data ({len(x):,} of {len(points.x):,})"
    alpha = float(np.clip(8 / np.sqrt(len(x)), 0.15, 1))
    ax.errorbar(x, y, y_err, x_err, ".", color="C7", lw=0.6, alpha=alpha, zorder=1, label=label)
    grid = np.linspace(points.x.min(), points.x.max(), 300)
    mean, lower, upper = band(grid).T
    ax.plot(grid, naive(grid), "--", color="C1", label="naive")
    ax.plot(grid, mean, color="C0", label="corrected")
    ax.fill_between(grid, lower, upper, color="C0", alpha=0.3, lw=0, label=f"{100 * level:g}% band")
    ax.set(xlabel="x", ylabel="y")
    ax.legend()
    return ax
