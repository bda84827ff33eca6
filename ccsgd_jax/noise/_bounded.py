"""Bounded laws. `b` is the half-width of the support, and broadcasts against the inputs."""

from typing import Any

from ccsgd_jax.noise._bounded_standards import (
    StandardBeta,
    StandardLevels,
    StandardSigns,
    StandardThreePoint,
    StandardTriangular,
    StandardUniform,
)
from ccsgd_jax.noise._independent import Independent
from ccsgd_jax.noise._scales import as_parameter


class Uniform(Independent):
    """Error uniform on [−b, b]. M_U(s) = sinh(bs) / bs, and V is logistic with scale b/π.

    Args:
        b: the half-width of the support. It broadcasts against the inputs.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.Uniform(3.0).moments(2)
        array([1., 0., 3.])
    """

    def __init__(self, b: Any) -> None:
        super().__init__(StandardUniform(), b, "b")


class TwoPoint(Independent):
    """Error ±b with equal chances. M_U(s) = cosh(bs), and V has density 1 / (2b cosh(πv/2b)).

    Args:
        b: the half-width of the support. It broadcasts against the inputs.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.TwoPoint(2.0).moments(2)
        array([1., 0., 4.])
    """

    def __init__(self, b: Any) -> None:
        super().__init__(StandardSigns(1), b, "b")


class Triangular(Independent):
    """Triangular error on [−b, b], the sum of two `Uniform(b / 2)`. V is a sum of two logistics.

    Args:
        b: the half-width of the support. It broadcasts against the inputs.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.Triangular(6.0).moments(2)
        array([1., 0., 6.])
    """

    def __init__(self, b: Any) -> None:
        super().__init__(StandardTriangular(), b, "b")


class DiscreteUniform(Independent):
    """Error equally likely to be any of `levels` equally spaced values from −b to b.

    Args:
        b: the half-width of the support. It broadcasts against the inputs.
        levels: the number of values, at least 2.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.DiscreteUniform(2.0, levels=5).moments(2)
        array([1., 0., 2.])
    """

    def __init__(self, b: Any, levels: int) -> None:
        count = int(as_parameter(levels, "levels", 2, 2**30, whole=True))
        super().__init__(StandardLevels(count), b, "b")


class Binomial(Independent):
    """Error that is a sum of n independent ±b/n. M_U(s) = cosh(bs/n)ⁿ.

    Args:
        b: the half-width of the support. It broadcasts against the inputs.
        trials: n, at most 1,000.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.Binomial(4.0, trials=4).moments(2)
        array([1., 0., 4.])
    """

    def __init__(self, b: Any, trials: int) -> None:
        count = int(as_parameter(trials, "trials", 1, 1000, whole=True))
        super().__init__(StandardSigns(count), b, "b")


class ThreePoint(Independent):
    """Error 0 with probability p, and otherwise ±b. M_U(s) = p + (1 − p) cosh(bs).

    Args:
        b: the half-width of the support. It broadcasts against the inputs.
        p_zero: p. A partner exists exactly when p ≤ ½.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.ThreePoint(2.0, p_zero=0.25).moments(2)
        array([1., 0., 3.])
    """

    def __init__(self, b: Any, p_zero: float) -> None:
        chance = as_parameter(p_zero, "p_zero", 0, 1 - 1e-9)
        super().__init__(StandardThreePoint(chance), b, "b")


class SymmetricBeta(Independent):
    """Error with density proportional to (b² − u²)^(α − 1). M_U(s) = ₀F₁(; α + ½; b²s²/4).

    Args:
        b: the half-width of the support. It broadcasts against the inputs.
        alpha: α, from 0.001 to 100.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.SymmetricBeta(4.0, alpha=3.5).moments(2)
        array([1., 0., 2.])
    """

    def __init__(self, b: Any, alpha: float) -> None:
        super().__init__(StandardBeta(as_parameter(alpha, "alpha", 1e-3, 100)), b, "b")


class Arcsine(SymmetricBeta):
    """The error of a sinusoid of amplitude b at a random phase: `SymmetricBeta(b, 1/2)`.

    Args:
        b: the half-width of the support. It broadcasts against the inputs.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.Arcsine(2.0).moments(2)
        array([1., 0., 2.])
    """

    def __init__(self, b: Any) -> None:
        super().__init__(b, 0.5)


class Semicircle(SymmetricBeta):
    """Error with density proportional to √(b² − u²): `SymmetricBeta(b, 3/2)`.

    Args:
        b: the half-width of the support. It broadcasts against the inputs.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.Semicircle(2.0).moments(2)
        array([1., 0., 1.])
    """

    def __init__(self, b: Any) -> None:
        super().__init__(b, 1.5)


class Epanechnikov(SymmetricBeta):
    """Error with density proportional to b² − u²: `SymmetricBeta(b, 2)`.

    Args:
        b: the half-width of the support. It broadcasts against the inputs.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.Epanechnikov(5.0).moments(2)
        array([1., 0., 5.])
    """

    def __init__(self, b: Any) -> None:
        super().__init__(b, 2)
