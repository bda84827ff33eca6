"""What the rest of the package needs to know about an error law."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike


class Unit(abc.ABC):
    """A fixed, centred law of one real variable U. Hashable, and never traced."""

    @abc.abstractmethod
    def moments(self, order: int) -> np.ndarray:
        """E U^k for k = 0, ..., order."""

    @abc.abstractmethod
    def sample_partner(self, key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        """Independent draws of V, whose characteristic function is 1 / M_U."""

    @abc.abstractmethod
    def partner_rule(self, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        """The ascending nodes and the weights of the Gauss rule for V."""

    @property
    def why_no_partner(self) -> str | None:
        """The reason that V does not exist, as a clause for an error message; else None."""
        return None

    @property
    def tail_rate(self) -> float:
        """E exp(sV) is finite exactly when |s| is below this."""
        return math.inf

    def inverse_moments(self, order: int) -> np.ndarray:
        """The moments of a formal X that makes those of U + X vanish. X = iV if V exists."""
        moments, inverse = self.moments(order), [1.0]
        for n in range(1, order + 1):
            inverse.append(-sum(math.comb(n, k) * moments[n - k] * inverse[k] for k in range(n)))
        return np.array(inverse)


@dataclasses.dataclass(frozen=True)
class Component:
    """One independent summand of the noise on an array: `spread` of i.i.d. `unit` variables.

    Attributes:
        unit: the law of each variable.
        shape: the shape of the array of variables.
        spread: maps that array to one shaped like the observed inputs.
        by_row: whether `spread` maps row r of the variables to row r of the inputs alone.
        linear: whether `spread` is linear. If not, it may only be given draws of the partner.
    """

    unit: Unit
    shape: tuple[int, ...]
    spread: Callable[[jax.Array], jax.Array]
    by_row: bool
    linear: bool = True


class Law(abc.ABC):
    """The law of the error on one array of inputs. Every law is a pytree.

    `law + law` is the law of the sum of two independent errors, and `scale * law` that of the
    error times `scale`.
    """

    # The attributes that are the pytree's children, and those that are its hashable remainder.
    _children: ClassVar[tuple[str, ...]] = ()
    _static: ClassVar[tuple[str, ...]] = ()

    # NumPy and pandas then leave `scale * law` to `__rmul__`.
    __array_ufunc__ = None
    __pandas_priority__ = 5000

    @abc.abstractmethod
    def components(self, inputs: jax.Array) -> list[Component]:
        """The independent summands of the error on `inputs`, whose shape is checked here.

        Columns known to be free of error get no variables, so the list may be empty.
        """

    def observed(self, inputs: jax.Array) -> jax.Array:
        """What the loss sees."""
        return inputs

    @property
    def reads_replicates(self) -> bool:
        """Whether `observed` averages readings, instead of returning the inputs."""
        return False

    def __add__(self, other: "Law") -> "Law":
        from ccsgd_jax.noise._algebra import Sum

        return Sum(self, other)

    def __radd__(self, other: Any) -> "Law":
        return self if isinstance(other, int) and other == 0 else self + other  # sum() starts at 0

    def __mul__(self, scale: ArrayLike) -> "Law":
        from ccsgd_jax.noise._algebra import Scaled

        return Scaled(scale, self)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)!r}" for name in self._children + self._static)
        return f"{type(self).__name__}({', '.join(fields)})"

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in self._children]
        return children, tuple(getattr(self, name) for name in self._static)

    @classmethod
    def _unflatten(cls, static: Any, children: Iterable[Any]) -> Self:
        law = object.__new__(cls)  # JAX passes placeholders, which `__init__` would refuse.
        vars(law).update(zip(cls._static + cls._children, (*static, *children), strict=True))
        return law
