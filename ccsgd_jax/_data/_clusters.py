"""Which rows belong together."""

from typing import Any

import numpy as np

from ccsgd_jax._numerics import Labels, axes_of


def cluster_labels(cluster: Any, rows: Labels) -> np.ndarray:
    """One label for each row, in the data's order. Text is trimmed, and what is blank is None."""
    if axes := axes_of(cluster):
        cluster = getattr(cluster, "iloc", cluster)[rows.row_order(axes[0], "cluster")]
    labels = np.asarray(cluster, object if isinstance(cluster, list | tuple) else None)
    if labels.shape != rows.shape[:1]:
        raise ValueError(
            f"cluster needs one label for each of the {rows.shape[0]} rows, but has shape "
            f"{labels.shape}."
        )
    is_missing = getattr(cluster, "isna", lambda: labels != labels)
    if (missing := np.asarray(is_missing()) | np.ma.getmask(cluster)).any():
        labels = np.where(missing, np.array(None), labels)
    if labels.dtype.kind not in "OSUT":
        return labels
    cells = (x.strip() or None if isinstance(x, str | bytes) else x for x in labels.tolist())
    return np.fromiter(cells, object, len(labels))


def cluster_codes(labels: np.ndarray) -> np.ndarray:
    """Numbers the clusters of `cluster_labels` from 0."""
    if labels.dtype != object:
        codes = np.unique(labels, return_inverse=True)[1]
    else:
        known: dict[Any, int] = {}
        codes = np.array([known.setdefault(label, len(known)) for label in labels])
        if None in known or 0 < sum(isinstance(label, str) for label in known) < len(known):
            raise ValueError(
                "cluster has missing or blank labels, or both text and numbers. Drop or relabel "
                "those rows."
            )
    if not codes.any():
        raise ValueError("cluster has only one label. Clustered errors need many clusters.")
    return codes
