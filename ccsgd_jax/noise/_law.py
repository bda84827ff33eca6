"""The law of an error, and sums and multiples of laws."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ccsgd_jax._numerics import Axes, Labels, axes_of
from ccsgd_jax.noise._scales import as_real, check_broadcast, noisy_columns, scale_columns
from ccsgd_jax.noise._series import from_cumulants, to_cumulants
from ccsgd_jax.noise._standard import Component, Term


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

    # The labels that this law's own array came with. They are no part of the pytree.
    _axes: Axes = ()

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

    def sample(self, key: chex.PRNGKey, shape: Any = (), dtype: DTypeLike = float) -> jax.Array:
        """Draws the error U on inputs of this shape."""
        if self.reads_replicates:
            raise ValueError("noise.Replicates does not know its variance. Sample a Gaussian.")
        return self._draw(key, shape, dtype, partner=False)

    def sample_partner(
        self, key: chex.PRNGKey, shape: Any = (), dtype: DTypeLike = float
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

    def matched(self, labels: Labels) -> "Law":
        """This law, with whatever was labelled in the order of inputs that have these labels."""
        return self._map_laws(lambda law: law.matched(labels))

    def for_data(self, inputs: jax.Array) -> "Law":
        """This law, with what it has to estimate taken from a whole data set, not each batch."""
        return self._map_laws(lambda law: law.for_data(inputs))

    def of_means(self, inputs: jax.Array, reading: "Law | None" = None) -> "Law":
        """The law of the error on `observed(inputs)`, given that on one `reading` or pooling it."""
        return self._map_laws(lambda law: law.of_means(inputs, reading))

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

    def _draw(self, key: chex.PRNGKey, shape: Any, dtype: DTypeLike, partner: bool) -> jax.Array:
        working = jnp.result_type(dtype, jnp.float32)
        inputs = jnp.asarray(shape) if getattr(shape, "ndim", 0) else jnp.zeros(shape, working)
        parts = [part for part in self.components(inputs) if not part.vanishing]
        total = jnp.zeros_like(self.observed(inputs), working)
        for part, subkey in zip(parts, jax.random.split(key, len(parts)), strict=True):
            draw = part.standard.sample_partner if partner else part.standard.sample
            total += part.spread(draw(subkey, part.shape, working))
        return total.astype(jax.dtypes.canonicalize_dtype(dtype))

    def __add__(self, other: "Law") -> "Law":
        return Sum(self, other)

    def __radd__(self, other: Any) -> "Law":
        return self if isinstance(other, int) and other == 0 else self + other  # sum() starts at 0

    def __mul__(self, scale: ArrayLike) -> "Law":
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


def check_law(law: Any) -> Law:
    """Returns `law`, or raises if it is not one."""
    if not isinstance(law, Law):
        raise TypeError(
            f"Expected a law from ccsgd_jax.noise, but got {law!r}. For a variance or a "
            "covariance, write noise.Gaussian(cov=...)."
        )
    return law


class Sum(Law):
    """`first + second`: the sum of two independent errors."""

    _children = ("first", "second")

    def __init__(self, first: Law, second: Law) -> None:
        self.first, self.second = check_law(first), check_law(second)
        if first.reads_replicates and second.reads_replicates:
            raise ValueError(
                "Only one term of a sum can be noise.Replicates: it already accounts for all "
                "the error that differs between readings."
            )

    @property
    def reads_replicates(self) -> bool:
        return self.first.reads_replicates or self.second.reads_replicates

    def observed(self, inputs: jax.Array) -> jax.Array:
        return self.second.observed(self.first.observed(inputs))

    def components(self, inputs: jax.Array) -> list[Component]:
        observed = self.observed(inputs)
        return [
            part
            for law in (self.first, self.second)
            for part in law.components(inputs if law.reads_replicates else observed)
        ]

    def _terms(self, matrix: np.ndarray | None) -> list[Term]:
        return self.first._terms(matrix) + self.second._terms(matrix)


class Scaled(Law):
    """`scale * law`: the error times a scale that broadcasts against what the loss sees."""

    _children = ("scale", "law")
    _static = ("vanishes",)

    def __init__(self, scale: Any, law: Law) -> None:
        self.scale, self.law = as_real(scale, "The multiplier of a law"), law
        self.vanishes, self._axes = noisy_columns(self.scale) == (), axes_of(scale)

    def matched(self, labels: Labels) -> Law:
        if (scale := labels.match(self.scale, self._axes, "omega")) is self.scale:
            return super().matched(labels)
        return Scaled(scale, self.law.matched(labels))

    @property
    def reads_replicates(self) -> bool:
        return self.law.reads_replicates

    def observed(self, inputs: jax.Array) -> jax.Array:
        return self.law.observed(inputs)

    def components(self, inputs: jax.Array) -> list[Component]:
        check_broadcast(np.shape(self.scale), np.shape(self.observed(inputs)))
        parts = self.law.components(inputs)
        return [] if self.vanishes else [self._scaled(part) for part in parts]

    def _terms(self, matrix: np.ndarray | None) -> list[Term]:
        scale = np.asarray(self.scale, float)
        if self.vanishes:
            return []
        if matrix is not None:
            return self.law._terms(scale_columns(matrix, scale))
        return [(standard, scale[..., None] * sizes) for standard, sizes in self.law._terms(None)]

    def _scaled(self, part: Component) -> Component:
        def spread(variables: jax.Array) -> jax.Array:
            return jnp.asarray(self.scale, variables.dtype) * part.spread(variables)

        return dataclasses.replace(part, spread=spread)
