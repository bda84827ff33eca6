"""Compiled programs, reused only while they are right, and kept in bounded numbers."""

import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from ccsgd_jax._compat import all_constants, embedding_constants, small_program_options
from ccsgd_jax._numerics import is_key

# A call of `train` or `fit` uses 5 to 25 programs, and each holds a few megabytes.
_KEPT_PROGRAMS = 64


def fingerprint(traced: Any) -> bytes:
    """A digest of a traced function's text, and of the constants that the text leaves out."""
    digest = hashlib.blake2b(str(traced).encode())
    for constant in all_constants(traced):
        numbers = jax.random.key_data(constant) if is_key(constant) else constant
        digest.update(np.asarray(numbers).tobytes())
    return digest.digest()


class Compiled:
    """`function(*static, ...)` under jit. `small` suits programs that reduce many small arrays."""

    def __init__(
        self, function: Callable[..., Any], *static: Hashable, small: bool = False
    ) -> None:
        self.static = static
        self._jitted, self._current, self._executables = _entry(function, static, small)

    def __call__(self, *arguments: Any) -> Any:
        with self._tracing_this_one():
            return self._jitted(*arguments)

    def trace(self, *arguments: Any) -> Any:
        with self._tracing_this_one():
            return self._jitted.trace(*arguments)

    def executable(self, size: int, *arguments: Any) -> Any:
        """The program for arguments like these, of which `size` tells the shapes apart.

        Unlike a jitted function, it never runs the user's code again.
        """
        if size not in self._executables:
            with self._tracing_this_one():
                self._executables[size] = self._jitted.lower(*arguments).compile()
        return self._executables[size]

    def _tracing_this_one(self) -> Any:
        self._current[:] = self.static  # An equal loss from an earlier call may have changed since.
        return embedding_constants()


def by_shapes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jax.jit`, but each set of shapes counts against the limit on kept programs."""

    def ignoring_shapes(shapes: Hashable, *arguments: Any) -> Any:
        return function(*arguments)

    @functools.wraps(function)
    def compiled(*arguments: Any) -> Any:
        shapes = tuple(map(np.shape, jax.tree.leaves(arguments)))
        return Compiled(ignoring_shapes, shapes)(*arguments)

    return compiled


@functools.lru_cache(maxsize=_KEPT_PROGRAMS)
def _entry(function: Callable[..., Any], static: tuple[Hashable, ...], small: bool) -> Any:
    # JAX frees a program with its function, but keeps static arguments, and all that they hold.
    current, options = list(static), small_program_options() if small else None
    return jax.jit(lambda *rest: function(*current, *rest), compiler_options=options), current, {}
