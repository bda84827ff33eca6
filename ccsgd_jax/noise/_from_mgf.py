"""A user's law, from its moment generating function."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from ccsgd_jax.noise._admissibility import CustomLaw
from ccsgd_jax.noise._independent import Independent
from ccsgd_jax.noise._partnerless import ASYMMETRIC, NOT_ENTIRE, check_centred, check_possible
from ccsgd_jax.noise._series import partner_recurrence

_RADII = 0.5 * 1.04 ** np.arange(128)
_CIRCLE = np.exp(2j * np.pi * (np.arange(1024) + 0.5) / 1024)
_MAX_ORDER = 128
_ORDERS = np.arange(_MAX_ORDER + 1)
_FACTORIALS = np.array([float(math.factorial(k)) for k in _ORDERS])


def _evaluate(function: Callable[[Any], Any], s: np.ndarray) -> np.ndarray:
    """`function(s)` in double precision, be it written with NumPy or JAX, and 1 at 0."""
    with jax.enable_x64(True), jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        try:
            return np.where(s == 0, 1, np.asarray(function(s)))
        except TypeError as error:
            raise ValueError(
                "The MGF must accept real and complex arrays. Write it with numpy, jax.numpy or "
                f"scipy.special (iv rather than i0), not math. It raised: {error}"
            ) from error


def _derivatives(on_circles: np.ndarray) -> np.ndarray:
    """The derivatives at 0 by Cauchy's integral, each on the circle that gives it best."""
    with np.errstate(all="ignore"):
        spectra = np.fft.fft(on_circles) / len(_CIRCLE)
        peaks = abs(on_circles).max(axis=1)
        # Negative frequencies are rounding error, until a circle encloses a singularity.
        errors = abs(spectra[:, len(_CIRCLE) // 2 :]).max(axis=1) + 1e-17 * peaks
        usable = np.logical_and.accumulate(errors < 1e-11 * peaks)
    if not usable[0]:
        raise ValueError(
            "The MGF is not analytic near 0 to double precision. Give one formula that holds for "
            "complex arguments too, without abs, real parts or casts to float32."
        )
    best = np.argmin(np.log(errors[usable, None]) - np.log(_RADII[usable, None]) * _ORDERS, axis=0)
    return (spectra[best, _ORDERS] / (_RADII[best] * _CIRCLE[0]) ** _ORDERS).real * _FACTORIALS


class _MgfLaw(CustomLaw):
    """The user's error times `zoom`, which brings its size near 1.

    A function may read variables that change later, so `settle` takes all that is needed from it.
    """

    exact = False

    def __init__(self, function: Callable[[Any], Any], zoom: float) -> None:
        self._function, self._zoom, self._settled = function, zoom, False
        values = self.mgf(_RADII[:, None] * _CIRCLE)
        with np.errstate(all="ignore"):  # The derivatives of M_U and of 1 / M_U at 0.
            self._series = _derivatives(values), _derivatives(1 / values)

    def __hash__(self) -> int:
        return hash(self._series[0].tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _MgfLaw) and np.array_equal(self._series, other._series, True)

    def __repr__(self) -> str:
        return repr(self._function)

    def settle(self) -> None:
        self._known = self.mgf(_CIRCLE / 2)
        if not self.why_no_partner:
            _ = self.trough, self._quantiles
        self._settled = True

    def mgf(self, s: np.ndarray) -> np.ndarray:
        """Taylor's series where it converges to rounding error, and the function further out."""
        if self._settled:
            with np.errstate(all="ignore"):
                terms = self._series[0] / _FACTORIALS * np.asarray(s)[..., None] ** _ORDERS
                total, sizes = terms.sum(axis=-1), abs(terms)
                error = sizes[..., -2:].sum(axis=-1) + 1e-16 * sizes.sum(axis=-1)
            if (error < 1e-13 * abs(total)).all():
                return total
            if not np.array_equal(_evaluate(self._function, _CIRCLE / 2 * self._zoom), self._known):
                raise ValueError(
                    "The MGF is needed far from 0, but the function has changed since FromMGF was "
                    "given it. Bind the variables that it reads, as in `lambda s, b=b: ...`."
                )
        return _evaluate(self._function, s * self._zoom)

    @functools.cached_property
    def obstacle(self) -> str | None:  # type: ignore[override]
        s = 0.5 * 1.01 ** np.arange(1024)
        right, left = self.mgf(s).real, self.mgf(-s).real
        # Past this size a formula may overflow, though the function is finite.
        end = np.argmax(np.r_[np.maximum(right, left)[:-1] > 1e30, True]) + 1
        right, left = right[:end], left[:end]
        if not all(np.isfinite(m).all() and (np.diff(m) > 0).all() for m in (right, left)):
            return NOT_ENTIRE
        return None if np.allclose(right, left, 1e-9, 0) else ASYMMETRIC

    def exact_moments(self, order: int) -> list[Fraction]:
        moments = self._first(self._series[0], order)
        odd, (left, right) = range(1, order + 1, 2), self.mgf(np.array([-1.0, 1.0]))
        for k in odd if math.isclose(left.real, right.real, rel_tol=1e-13) else odd[:1]:
            moments[k] = Fraction(0)
        return moments

    def recurrence(self, size: int) -> np.ndarray:
        inverse = self._first(self._series[1], 2 * size - 2)
        moments = [(1, 0, -1, 0)[k % 4] * moment for k, moment in enumerate(inverse)]
        return partner_recurrence(moments, of_partner=True)

    @staticmethod
    def _first(derivatives: np.ndarray, order: int) -> list[Fraction]:
        if order > _MAX_ORDER:
            raise ValueError(f"An MGF gives moments to order {_MAX_ORDER}, but {order} are needed.")
        return [Fraction(1), *map(Fraction, derivatives[1 : order + 1])]


class FromMGF(Independent):
    """Error with a given M_U(s) = E exp(sU). `admissibility` says whether it has a partner.

    Without one it corrects polynomial losses only. U itself cannot be sampled.

    Args:
        mgf: an elementwise function of real or complex arrays, in NumPy, SciPy or JAX, for an
            error of mean zero. It may be undefined at 0. It must not change later, and is never
            traced: to vary the size of the error, multiply the law by a scale.

    Examples:
        >>> import numpy as np
        >>> from ccsgd_jax import noise
        >>> law = noise.FromMGF(lambda s: np.sinh(3 * s) / (3 * s))
        >>> law.moments(2).round(9)
        array([1., 0., 3.])
        >>> noise.admissibility(law).admissible
        True
    """

    def __init__(self, mgf: Callable[[Any], Any]) -> None:
        if not callable(mgf):
            raise TypeError(f"mgf must be a function of s, but got {mgf!r}.")
        # Coming from above keeps clear of the cancellation that formulae suffer near 0.
        zooms = 2.0 ** np.arange(100, -100, -0.5)
        with np.errstate(all="ignore"):
            right, left = _evaluate(mgf, zooms).real, _evaluate(mgf, -zooms).real
            near_one = (np.minimum(right, left) > 0) & (abs(right + left - 2.5) < 0.4999)
        if not near_one.any():
            raise ValueError(
                f"This law has no partner and no known moments: {NOT_ENTIRE}, nor even finite "
                "and just above 1 near s = 0. For polynomial losses, use noise.StudentT or "
                "noise.Moments."
            )
        zoom = float(zooms[np.argmax(near_one)])
        standard = _MgfLaw(mgf, zoom)
        moments = standard._series[0][:7]
        if abs(moments[0] - 1) > 1e-9:
            raise ValueError(
                f"An MGF is 1 at s = 0, but this function averages {moments[0]:g} around it. It is "
                "either not normalised or not analytic (abs is not)."
            )
        check_possible(moments)
        check_centred(moments[1] / zoom, math.sqrt(moments[2]) / zoom)
        standard.settle()
        super().__init__(standard, 1 / zoom, "scale")
