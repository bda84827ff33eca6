"""Which rows belong together."""

from typing import Any

import numpy as np

from ccsgd_jax._numerics import Labels


def cluster_labels(cluster: Any, rows: Labels) -> np.ndarray:
    """One label for each row, in the data's order. Text is trimmed, and what is blank is None."""
    cluster = rows.in_row_order(cluster, "cluster")
    labels = np.asarray(cluster, object if isinstance(cluster, list | tuple) else None)
    if labels.dtype.kind == "f" and hasattr(cluster, "to_list"):
        labels = np.array(cluster.to_list(), object)  # Whole numbers with gaps, unrounded.
    if labels.shape != rows.shape[:1]:
        raise ValueError(
            f"cluster needs one label for each of the {rows.shape[0]} rows, but has shape "
            f"{labels.shape}."
        )
    if labels.dtype.kind in "biu" and not np.ma.is_masked(cluster):
        return labels
    pairs = zip(labels.tolist(), np.broadcast_to(np.ma.getmask(cluster), labels.shape), strict=True)
    return np.fromiter((None if masked else _tidy(x) for x, masked in pairs), object, len(labels))


def _tidy(label: Any) -> Any:
    if isinstance(label, str | bytes):
        return label.strip() or None
    # NaN and NaT differ from themselves, and pandas' NA does not know.
    return label if isinstance(same := label == label, bool | np.bool_) and same else None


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
