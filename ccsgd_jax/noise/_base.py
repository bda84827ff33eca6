"""What the rest of the package needs to know about an error law."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ccsgd_jax.noise._series import from_cumulants, to_cumulants


class StandardLaw(abc.ABC):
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

    def sample(self, key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        """Independent draws of U."""
        raise ValueError(
            "This law cannot be sampled from what is known of it. To simulate its errors, give "
            "its probabilities to noise.Table."
        )

    def mgf(self, s: np.ndarray) -> np.ndarray:
        """E exp(sU). Where it is finite everywhere, `s` may be complex."""
        raise ValueError("A few moments do not determine an MGF. Use noise.FromMGF or noise.Table.")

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
    """One independent summand of the noise on an array: `spread` of i.i.d. `standard` variables.

    Attributes:
        standard: the law of each variable.
        shape: the shape of the array of variables.
        spread: maps that array to one shaped like the observed inputs.
        by_row: whether `spread` maps row r of the variables to row r of the inputs alone.
        linear: whether `spread` is linear. If not, it may only be given draws of the partner.
    """

    standard: StandardLaw
    shape: tuple[int, ...]
    spread: Callable[[jax.Array], jax.Array]
    by_row: bool
    linear: bool = True


# Independent copies of a standard variable, and their coefficients along the last axis.
Term = tuple[StandardLaw, np.ndarray]


class Law(abc.ABC):
    """The law of the error on one array of inputs. Every law is a pytree.

    `law + law` is the law of the sum of two independent errors, and `scale * law` that of the
    error times `scale`.

    Examples:
        >>> import jax
        >>> from ccsgd_jax import noise
        >>> law = noise.Uniform(3.0) + 2 * noise.Gaussian(std=0.5)
        >>> law.moments(2)
        array([1., 0., 4.])
        >>> law.sample_partner(jax.random.key(0), (100, 3)).shape
        (100, 3)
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

    def sample(self, key: jax.Array, shape: Any = (), dtype: DTypeLike = float) -> jax.Array:
        """Draws the error U on inputs of this shape."""
        if self.reads_replicates:
            raise ValueError("noise.Replicates does not know its variance. Sample a Gaussian.")
        return self._draw(key, shape, dtype, partner=False)

    def sample_partner(
        self, key: jax.Array, shape: Any = (), dtype: DTypeLike = float
    ) -> jax.Array:
        """Draws V, with φ_V = 1 / M_U. `Replicates` takes the readings in place of a shape."""
        if self.reads_replicates and not getattr(shape, "ndim", 0):
            raise ValueError("noise.Replicates needs the array of readings in place of a shape.")
        return self._draw(key, shape, dtype, partner=True)

    def moments(self, order: int) -> np.ndarray:
        """E U^k for k = 0, ..., order along the first axis, for each entry that has a scale."""
        if order < 0:
            raise ValueError(f"order must be 0 or more, but is {order}.")
        cumulants: list[Any] = [0.0] * (order + 1)
        for standard, coefficients in self._terms(None):
            for k, cumulant in enumerate(to_cumulants(standard.moments(order))):
                cumulants[k] = cumulants[k] + cumulant * (coefficients**k).sum(axis=-1)
        return np.stack(np.broadcast_arrays(*from_cumulants(cumulants)), dtype=float)

    def mgf(self, s: ArrayLike, *, joint: bool = False) -> np.ndarray:
        """M_U(s) = E exp(sU) entry by entry or, if `joint`, E exp(s·U) over the last axis."""
        points = np.asarray(s) * np.float64(1)
        if joint:
            terms = [(u, c[..., 0, :]) for u, c in self._terms(points[..., None, :])]
        else:
            terms = [(u, c * points[..., None]) for u, c in self._terms(None)]
        one = np.ones(points.shape[:-1] if joint else points.shape)
        return math.prod((standard.mgf(at).prod(axis=-1) for standard, at in terms), start=one)

    def for_data(self, inputs: jax.Array) -> "Law":
        """This law, with what it has to estimate taken from a whole data set, not each batch."""
        return self._map_laws(lambda law: law.for_data(inputs))

    def _map_laws(self, change: Callable[["Law"], "Law"]) -> Self:
        """A copy in which `change` is applied to the laws that this one is made of."""
        return jax.tree.map(
            lambda child: change(child) if isinstance(child, Law) else child,
            self,
            is_leaf=lambda node: isinstance(node, Law) and node is not self,
        )

    def _terms(self, matrix: np.ndarray | None) -> list[Term]:
        """Each entry of `matrix @ U`, or of U, as a sum of independent variables."""
        raise ValueError(f"The error of {type(self).__name__} has no known moments or MGF.")

    def _draw(self, key: jax.Array, shape: Any, dtype: DTypeLike, partner: bool) -> jax.Array:
        working = jnp.result_type(dtype, jnp.float32)
        inputs = jnp.asarray(shape) if getattr(shape, "ndim", 0) else jnp.zeros(shape, working)
        parts = self.components(inputs)
        total = jnp.zeros_like(self.observed(inputs), working)
        for part, subkey in zip(parts, jax.random.split(key, len(parts)), strict=True):
            draw = part.standard.sample_partner if partner else part.standard.sample
            total += part.spread(draw(subkey, part.shape, working))
        return total.astype(jax.dtypes.canonicalize_dtype(dtype))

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
