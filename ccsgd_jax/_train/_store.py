"""The file from which an interrupted `train` resumes.

It is a NumPy archive. "index" holds JSON: the format's version, a digest of the job, the history,
and which runs have ended. "<candidate>/<n>" holds the bytes of the nth array of that run.
"""

import copy
import hashlib
import itertools
import json
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import chex
import jax
import numpy as np
from jax.sharding import Mesh

from ccsgd_jax._data import place
from ccsgd_jax._numerics import is_key
from ccsgd_jax._train._result import Record

_FORMAT = 1


class Store:
    """Keeps the history and, given a `path`, the runs. `job` holds all that must not change."""

    def __init__(self, path: str | os.PathLike[str] | None, job: Iterable[chex.ArrayTree]) -> None:
        self.path = None if path is None else Path(path)
        self.history: list[Record] = []
        self._ended: dict[str, bool] = {}
        self._arrays: dict[str, np.ndarray] = {}
        if self.path is None:
            return
        digest = hashlib.blake2b(digest_size=16)
        for leaf in itertools.chain.from_iterable(map(jax.tree.leaves, job)):
            digest.update(_as_bytes(leaf).data)
        self._job = digest.hexdigest()
        if self.path.exists():
            self._load(self.path)
        else:
            self.save({})  # A path that cannot be written fails now, not after the first check.

    def _load(self, path: Path) -> None:
        try:
            with np.load(path) as archive:
                self._arrays = dict(archive)
            index = json.loads(self._arrays.pop("index").tobytes())
            version, job = index["format"], index["job"]
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            version = job = None
        if version != _FORMAT:
            raise ValueError(
                f"{path} is not a checkpoint that this version of train can read. It is left as it "
                "is; give checkpoint= another path."
            )
        if job != self._job:
            raise ValueError(
                f"{path} belongs to a call of train with other data, omega, initial parameters, "
                "epochs, batch size, key or kind of optimiser. Repeat that call, or give "
                "checkpoint= another path."
            )
        self.history, self._ended = [Record(*row) for row in index["history"]], index["ended"]

    def restored(self, name: str, fresh: Any, mesh: Mesh | None) -> Any:
        """The stored run of this name, or a copy of the `fresh` one."""
        run = copy.copy(fresh)
        if name not in self._ended:
            return run
        if self._ended[name]:
            run.progress = None
        leaves, structure = jax.tree.flatten(run)
        found = [_like(leaf, self._arrays[f"{name}/{n}"], mesh) for n, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, found)

    def save(self, runs: dict[str, Any]) -> None:
        if self.path is None or jax.process_index():
            return
        for name, run in runs.items():
            self._ended[name] = run.progress is None
            self._arrays = {k: v for k, v in self._arrays.items() if not k.startswith(f"{name}/")}
            self._arrays |= {
                f"{name}/{n}": _as_bytes(x) for n, x in enumerate(jax.tree.leaves(run))
            }
        index = {"format": _FORMAT, "job": self._job, "history": self.history, "ended": self._ended}
        # An interruption leaves either the old file or the new one.
        partial = self.path.with_name(self.path.name + ".partial")
        with partial.open("wb") as file:
            np.savez(
                file,
                index=np.frombuffer(json.dumps(index).encode(), np.uint8),
                allow_pickle=False,
                **self._arrays,
            )
        partial.replace(self.path)


def _as_bytes(leaf: Any) -> np.ndarray:
    array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
    return np.frombuffer(
        array.astype(np.int64).tobytes() if type(leaf) is int else array.tobytes(), np.uint8
    )


def _like(leaf: Any, stored: np.ndarray, mesh: Mesh | None) -> Any:
    if type(leaf) is int:
        return int(stored.view(np.int64)[0])
    if is_key(leaf):
        words = _like(jax.random.key_data(leaf), stored, mesh)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
    array = stored.view(leaf.dtype).reshape(leaf.shape)
    return place(array, mesh) if isinstance(leaf, jax.Array) else array
