"""The text table of a result."""

from collections.abc import Sequence

import numpy as np


class _Text(str):
    """A string that a prompt or a notebook shows as it would print."""

    __repr__ = str.__str__


def summarise(facts: Sequence[str], names: Sequence[str], table: np.ndarray, level: float) -> str:
    """`table` has the columns estimate, standard error, lower, upper and naive."""
    tail = 50 * (1 - level)
    cells = [["", "estimate", "std error", f"[{tail:g}%", f"{100 - tail:g}%]", "naive"]]
    for name, (estimate, error, lower, upper, naive) in zip(names, table, strict=True):
        # Enough digits to resolve the standard error, also on top of a large offset.
        ratio = abs(estimate) / error if error > 0 else 1.0
        digits = int(np.clip(np.log10(max(ratio, 1.0)) + 3, 4, 12))
        estimate, lower, upper, naive = (
            f"{v:#.{digits}g}" for v in (estimate, lower, upper, naive)
        )
        spread = ["at bound", "", ""] if np.isnan(error) else [f"{error:#.3g}", lower, upper]
        cells.append([name, *(cell.rstrip(".") for cell in (estimate, *spread, naive))])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    ]
    return _Text("\n".join([*facts, "", *lines]))
