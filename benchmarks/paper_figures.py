"""The figures of problems A and B, drawn from their saved results."""

import numpy as np
from matplotlib.figure import Figure

COLOURS = {
    "naive": "#d55e00",
    "regression calibration": "#8c564b",
    "linear SIMEX": "#e69f00",
    "quadratic SIMEX": "#009e73",
    "rational SIMEX": "#56b4e9",
    "second-order": "#cc79a7",
    "textbook": "#7b52ab",
    "CCSGD": "#0050a0",
    "clean inputs": "#777777",
}


def _log_axes(title, x_label, y_label):
    axes = Figure(figsize=(9, 5), layout="constrained").subplots()
    axes.set(xscale="log", yscale="log", title=title, xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.margins(x=0)
    return axes


def _finished(axes):
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return axes.figure


def figure_a(result):
    title = f"A. Nonlinear-feature regression: mean of {result['runs']} paired runs"
    axes, t = _log_axes(title, "updates", "parameter MSE"), np.array(result["updates"])
    for name, colour in COLOURS.items():
        width = 2.5 if name == "CCSGD" else 1.4
        axes.plot(t, result["last"][name]["mse"], color=colour, linewidth=width, label=name)
        if name in result["asymptotic_squared_bias"]:
            axes.axhline(result["asymptotic_squared_bias"][name], color=colour, ls="--", lw=0.9)
    axes.plot(t, result["average"]["CCSGD"]["mse"], color="black", lw=2.5, label="CCSGD, averaged")
    ours, decade = result["last"]["CCSGD"], t >= t[-1] / 10
    line = t[decade] ** ours["slope"]
    line *= np.exp(np.mean(np.log(np.array(ours["mse"])[decade] / line)))
    label = f"fit to CCSGD: slope {ours['slope']:.3f}".replace("-", "−")
    axes.plot(t[decade], line, color="red", ls=":", lw=1.8, label=label)
    axes.plot([], [], color="black", ls="--", lw=0.9, label="asymptotic squared bias")
    return _finished(axes)


def figure_b(result):
    title = f"B. Sine network: median and 20-80% band of {result['runs']} paired runs"
    axes = _log_axes(title, "observations", "MSE on clean inputs")
    for name, colour in COLOURS.items():
        low, median, high = result["methods"][name]["quantiles_20_50_80"]
        width = 2.5 if name == "CCSGD" else 1.4
        axes.plot(result["observations"], median, color=colour, linewidth=width, label=name)
        axes.fill_between(result["observations"], low, high, color=colour, alpha=0.18, linewidth=0)
    return _finished(axes)
