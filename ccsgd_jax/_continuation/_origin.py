"""Where an operation was written: in which library function, and on which line of the user's."""

import dataclasses
import functools
import linecache
import sysconfig
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jax.extend.core import JaxprEqn

_LIBRARY_FOLDERS = (
    str(Path(__file__).parents[1]) + "/",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or "-packages" in file or file.startswith("<frozen")


@dataclasses.dataclass(eq=False)
class Origin:
    """An equation and those that enclose it. A traceback stops at the nearest jit."""

    eqn: JaxprEqn
    parent: "Origin | None"

    @functools.cached_property
    def frames(self) -> list[Any]:
        """The call stack, innermost first."""
        traceback = self.eqn.source_info.traceback
        own: list[Any] = list(traceback.frames) if traceback else []
        return own + (self.parent.frames if self.parent else [])

    @functools.cached_property
    def library_calls(self) -> list[tuple[str, str]]:
        """The (file, function) calls between the user's line and the operation."""
        calls = []
        for frame in self.frames:
            if not _is_library(frame.file_name):
                break
            calls.append((Path(frame.file_name).as_posix(), frame.function_name))
        return calls

    def within(self, functions: Collection[tuple[str, str]]) -> bool:
        """Whether one of these (file suffix, function name) pairs wrote the operation."""
        return any(
            name == wanted and file.endswith(suffix)
            for file, name in self.library_calls
            for suffix, wanted in functions
        )

    @property
    def public_function(self) -> str | None:
        """The activation, layer or loss that holds the operation, if there is one."""
        folders = ("/jax/_src/nn/", "/optax/losses/", "/normalization.py", "/pooling.py")
        names = [
            name
            for file, name in self.library_calls
            if any(folder in file for folder in folders) and not name.startswith(("_", "<"))
        ]
        return names[-1].removesuffix(".__call__") if names else None

    @property
    def user_line(self) -> str:
        """The location and text of the innermost line that the user wrote."""
        frame = next((f for f in self.frames if not _is_library(f.file_name)), None)
        if frame is None:
            return "an unknown line"
        text = linecache.getline(frame.file_name, frame.line_num).strip()
        return f"{frame.file_name}:{frame.line_num}" + (f"\n    {text}" if text else "")
