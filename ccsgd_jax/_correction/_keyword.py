"""Lets `f(..., key=key)` pass through transformations that forward only positional arguments.

`nnx.grad` and its kin bind a call to the function's signature, and refuse it if a keyword is left.
No ordinary signature has a position after `*args`, so this one makes its own.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple


class _PositionalKey(NamedTuple):
    """Marks the last positional argument as the key."""

    key: Any


class _BoundByPosition(inspect.BoundArguments):
    @property
    def args(self) -> tuple[Any, ...]:
        return (*super().args, _PositionalKey(self.arguments["key"]))

    @property
    def kwargs(self) -> dict[str, Any]:
        return {}


class _Signature(inspect.Signature):
    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        args, kwargs = _with_keyword(args, kwargs)
        return _BoundByPosition(self, super().bind(*args, **kwargs).arguments)


def _with_keyword(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    if args and isinstance(args[-1], _PositionalKey):
        return args[:-1], {**kwargs, "key": args[-1].key}
    return args, kwargs


def accepts_key_by_position(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function whose only keyword-only parameter is `key`."""

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _with_keyword(args, kwargs)
        return function(*args, **kwargs)

    wrapped.__signature__ = _Signature.from_callable(function)  # type: ignore[attr-defined]
    return wrapped
