"""Laws without a partner. Their moments still correct polynomial losses exactly."""

import dataclasses
import math
from typing import Any, NoReturn

import chex
import jax
import numpy as np
from jax.typing import DTypeLike

from ccsgd_jax.noise._entire import refuse_partner
from ccsgd_jax.noise._independent import Independent
from ccsgd_jax.noise._scales import as_parameter, as_table
from ccsgd_jax.noise._series import from_cumulants
from ccsgd_jax.noise._standard import StandardLaw

ASYMMETRIC = "it is asymmetric, so 1 / M_U is not even, as a real characteristic function must be"
NOT_ENTIRE = "its moment generating function is not finite everywhere"


class _Partnerless(StandardLaw):
    def sample_partner(
        self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike
    ) -> NoReturn:
        refuse_partner(self)

    def partner_rule(self, nodes: int) -> NoReturn:
        refuse_partner(self)


@dataclasses.dataclass(frozen=True)
class _StandardLaplace(_Partnerless):
    why_no_partner = NOT_ENTIRE

    def moments(self, order: int) -> np.ndarray:
        return np.array([0 if k % 2 else math.factorial(k) for k in range(order + 1)], float)

    def mgf(self, s: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.where(abs(s.real) < 1, 1 / (1 - s**2), np.inf)

    def sample(self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return jax.random.laplace(key, shape, dtype)


@dataclasses.dataclass(frozen=True)
class _StandardGamma(_Partnerless):
    alpha: float
    why_no_partner = ASYMMETRIC

    def moments(self, order: int) -> np.ndarray:
        cumulants = [self.alpha * math.factorial(k - 1) if k > 1 else 0 for k in range(order + 1)]
        return np.array(from_cumulants(cumulants), float)

    def mgf(self, s: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.where(s.real < 1, np.exp(-self.alpha * (s + np.log1p(-s))), np.inf)

    def sample(self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return jax.random.gamma(key, self.alpha, shape, dtype) - self.alpha


@dataclasses.dataclass(frozen=True)
class _StandardStudent(_Partnerless):
    df: float
    why_no_partner = NOT_ENTIRE

    def moments(self, order: int) -> np.ndarray:
        if order >= self.df:
            raise ValueError(
                f"Student's t with df = {self.df:g} has no moment of order {order}, so a loss "
                "of that degree has no mean. Use a loss of degree below df."
            )
        ratios = [self.df * j / (self.df - j - 1) for j in range(1, order, 2)]
        return np.array([0.0 if k % 2 else math.prod(ratios[: k // 2]) for k in range(order + 1)])

    def mgf(self, s: np.ndarray) -> np.ndarray:
        from scipy.special import gammaln, kve  # Slow to import, and rarely needed.

        # It is finite only on the imaginary axis, where it is the characteristic function.
        half, x = self.df / 2, abs(s) * math.sqrt(self.df)
        with np.errstate(all="ignore"):
            log = np.log(2 * kve(half, x)) - x + half * np.log(x / 2) - gammaln(half)
        near_normal = np.exp(-(abs(s) ** 2) * self.df / max(self.df - 2, 1) / 2)
        return np.where(s.real == 0, np.where(np.isfinite(log), np.exp(log), near_normal), np.inf)

    def sample(self, key: chex.PRNGKey, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return jax.random.t(key, self.df, shape, dtype)


@dataclasses.dataclass(frozen=True)
class _MomentsLaw(_Partnerless):
    known: tuple[float, ...]
    has_mgf = False
    why_no_partner = "only a few of its moments are known, and they do not determine its MGF"

    def moments(self, order: int) -> np.ndarray:
        if order >= len(self.known):
            raise ValueError(
                f"The moment of order {order} is needed, but noise.Moments was given them only to "
                f"order {len(self.known) - 1}. Give as many as the degree of the loss."
            )
        return np.array(self.known[: order + 1])


def check_centred(mean: float, std: float) -> None:
    """Raises unless the mean is negligible."""
    if abs(mean) > 1e-6 * std:
        raise ValueError(
            f"The error has mean {mean:g}, so it is asymmetric about zero. Subtract its mean "
            "from the inputs, and give the law of the centred error."
        )


def check_possible(moments: np.ndarray) -> None:
    """Raises unless the Hankel matrix of the moments of orders 0, 1, ... is semidefinite."""
    half = np.arange((len(moments) + 1) // 2)
    sizes = np.sqrt(np.maximum(moments[2 * half], 0))
    hankel = moments[half[:, None] + half]
    if not sizes.all() or np.linalg.eigvalsh(hankel / np.outer(sizes, sizes))[0] < -1e-6:
        raise ValueError(
            f"No law of errors has the moments {moments.tolist()}, of orders 0, 1, ...: their "
            "Hankel matrix is not positive. For example, E U⁴ ≥ (E U²)² > 0 must hold."
        )


class Laplace(Independent):
    """Error with density exp(−|u| / scale) / (2·scale), as in the Laplace privacy mechanism.

    It has no partner, so it corrects polynomial losses only.

    Args:
        scale: the sensitivity divided by ε. It broadcasts against the inputs.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.Laplace(1.0).moments(4)
        array([ 1.,  0.,  2.,  0., 24.])
    """

    def __init__(self, scale: Any) -> None:
        super().__init__(_StandardLaplace(), scale, "scale")


class Gamma(Independent):
    """Skewed error scale·(G − α), where G ~ Gamma(α). It corrects polynomial losses only.

    Args:
        scale: broadcasts against the inputs. `-1 * law` is skewed to the left.
        alpha: the shape α. The default gives a centred exponential.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.Gamma(1.0, alpha=2).moments(3)
        array([1., 0., 2., 4.])
    """

    def __init__(self, scale: Any, alpha: float = 1.0) -> None:
        super().__init__(_StandardGamma(as_parameter(alpha, "alpha", 1e-6, 1e6)), scale, "scale")


class StudentT(Independent):
    """Error scale·T, for Student's T. It corrects polynomial losses of degree below `df` only.

    Args:
        scale: broadcasts against the inputs.
        df: the degrees of freedom.

    Examples:
        >>> from ccsgd_jax import noise
        >>> noise.StudentT(1.0, df=4).moments(2)
        array([1., 0., 2.])
    """

    def __init__(self, scale: Any, df: float) -> None:
        super().__init__(_StandardStudent(as_parameter(df, "df", 1, 1e6)), scale, "scale")


class Moments(Independent):
    """Error of which only the first moments are known. It corrects polynomials of that degree.

    Args:
        moments: E U^k for k = 0, 1, 2, ..., as `Law.moments` returns them: 1, 0, the variance, ...

    Examples:
        >>> from ccsgd_jax import noise
        >>> (2 * noise.Moments([1, 0, 1, 0.5])).moments(3)
        array([1., 0., 4., 4.])
    """

    def __init__(self, moments: Any) -> None:
        known = as_table(moments, "moments")
        if len(known) < 3 or abs(known[0] - 1) > 1e-6:
            raise ValueError(
                "Give the moments from order 0 to at least order 2, as in "
                f"noise.Moments([1, 0, variance, third_moment]), but got {known.tolist()}."
            )
        check_possible(known)
        std = math.sqrt(known[2])
        check_centred(known[1], std)
        standard = (known / std ** np.arange(len(known))).tolist()
        super().__init__(_MomentsLaw((1.0, 0.0, *standard[2:])), std, "scale")
