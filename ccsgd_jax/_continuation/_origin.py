"""Where an operation was written: in which library function, and on which line of the user's."""

import dataclasses
import functools
import linecache
import sysconfig
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jax.extend.core import JaxprEqn

from ccsgd_jax._compat import frames_of

# A file of each library, which tells it from a folder of the user's with the same name.
_LANDMARKS = {
    "jax": "_src/core.py",
    "jaxlib": "xla_client.py",
    "jaxtyping": "_decorator.py",
    "optax": "_src/base.py",
    "flax": "linen/module.py",
    "equinox": "nn/_linear.py",
    "formulaic": "model_spec.py",
    "ccsgd_jax": "_compat.py",
}


def _in_known_library(file: str) -> bool:
    folders = (folder for folder in Path(file).parents if folder.name in _LANDMARKS)
    return any((folder / _LANDMARKS[folder.name]).exists() for folder in folders)


def _is_installed(file: str) -> bool:
    return file.startswith((sysconfig.get_path("stdlib"), "<frozen")) or "-packages" in file


@dataclasses.dataclass(eq=False)
class Origin:
    """An equation and those that enclose it. A traceback stops at the nearest jit."""

    eqn: JaxprEqn
    parent: "Origin | None"

    @functools.cached_property
    def frames(self) -> list[Any]:
        """The call stack, innermost first."""
        return frames_of(self.eqn) + (self.parent.frames if self.parent else [])

    def within(self, functions: Collection[tuple[str, str]]) -> bool:
        """Whether one of these (file suffix, function name) pairs wrote the operation."""
        return any(
            frame.function_name == name and Path(frame.file_name).as_posix().endswith(suffix)
            for frame in self.frames
            for suffix, name in functions
        )

    @functools.cached_property
    def _library_depth(self) -> int:
        """How many calls lie between the operation and the user's line."""
        files = [frame.file_name for frame in self.frames]
        outside = (i for i, f in enumerate(files) if not (_is_installed(f) or _in_known_library(f)))
        return next(outside, len(files))

    @property
    def public_function(self) -> str | None:
        """The activation, layer or loss that holds the operation, if there is one."""
        folders = ("/jax/_src/nn/", "/optax/losses/", "/normalization.py", "/pooling.py")
        names = [
            frame.function_name
            for frame in self.frames[: self._library_depth]
            if any(folder in Path(frame.file_name).as_posix() for folder in folders)
            and not frame.function_name.startswith(("_", "<"))
        ]
        return names[-1].removesuffix(".__call__") if names else None

    @property
    def user_line(self) -> str:
        """The location and text of the innermost line that the user wrote."""
        if self._library_depth == len(self.frames):
            return "an unknown line"
        frame = self.frames[self._library_depth]
        text = linecache.getline(frame.file_name, frame.line_num).strip()
        return f"{frame.file_name}:{frame.line_num}" + (f"\n    {text}" if text else "")
