"""Matplotlib is optional, so it is imported only when a figure is drawn."""

from typing import Any


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need Matplotlib: pip install 'ccsgd-jax[plot]'") from error
    return pyplot
