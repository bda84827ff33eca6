"""The continuation of each elementary function, with its derivative formed from the same terms.

Results end in a division where they can: XLA stores a quotient, but repeats a cheaper result in
every kernel that reads it, and keeps all of its ingredients alive for the backward pass.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import wofz

from ccsgd_jax._continuation._dependence import Kind
from ccsgd_jax._numerics import sincos, tan_ratio

Complex = tuple[jax.Array, jax.Array]
ValueAndSlope = tuple[Complex, Complex]


class Danger(enum.Enum):
    """Which displacement of the argument growth control must limit."""

    IMAGINARY = enum.auto()
    ANY = enum.auto()  # the real part too: exp(-z²) grows through it
    RELATIVE = enum.auto()  # any, as a share of the distance to the singularity at zero


@dataclasses.dataclass(frozen=True)
class Function:
    """An analytic function of one variable.

    Attributes:
        plain: the function on real arrays.
        formula: its value and derivative at a + ib.
        kind: its class, when its argument is affine in the inputs.
        reach: the displacement at which it meets a pole or grows large.
        danger: what that displacement is.
        oscillates: whether it grows exponentially along the imaginary axis.
    """

    plain: Callable[[jax.Array], jax.Array]
    formula: Callable[[jax.Array, jax.Array], ValueAndSlope]
    kind: Kind
    reach: float
    danger: Danger = Danger.IMAGINARY
    oscillates: bool = False

    def __call__(self, a: jax.Array, b: jax.Array, clamped: bool = False) -> Complex:
        """The value at a + ib. `clamped` promises that |b| is within the reach."""
        formula = _CLAMPED.get(self.formula, self.formula) if clamped else self.formula
        return _holomorphic(formula, a, b)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _holomorphic(formula: Callable, a: jax.Array, b: jax.Array) -> Complex:
    return formula(a, b)[0]


@_holomorphic.defjvp
def _holomorphic_jvp(formula: Callable, primals: Complex, tangents: Complex) -> ValueAndSlope:
    value, slope = formula(*primals)
    return value, _times(slope, tangents)


def _times(z: Complex, w: Complex) -> Complex:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _scaled(factor: float | jax.Array, z: Complex) -> Complex:
    return factor * z[0], factor * z[1]


def _inverse(a: jax.Array, b: jax.Array) -> Complex:
    # Dividing by the larger part first keeps the squares in range.
    shrink = 1 / lax.stop_gradient(jnp.maximum(jnp.abs(a), jnp.abs(b)))
    a, b = a * shrink, b * shrink
    return _scaled(shrink / (a * a + b * b), (a, -b))


def _modulus(a: jax.Array, b: jax.Array) -> jax.Array:
    larger = lax.stop_gradient(jnp.maximum(jnp.abs(a), jnp.abs(b)))
    divisor = jnp.where(larger > 0, larger, 1)
    return larger * jnp.sqrt((a / divisor) ** 2 + (b / divisor) ** 2)


def _sinh_cosh(x: jax.Array) -> Complex:
    rise, square = jnp.exp(x), x * x
    # A series keeps small arguments accurate, on which gradients near zero weights rest.
    series = x + x * square * (1 / 6 + square * (1 / 120))
    small = square < 3 * jnp.finfo(x.dtype).eps ** (1 / 3)
    sinh = jnp.where(small, series, 0.5 * rise - 0.5 / rise)
    return sinh, rise - sinh


def _exp(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    sin, cos = sincos(b, True)
    value = _scaled(jnp.exp(a), (cos, sin))
    return value, value


def _expm1(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    sin, cos = sincos(b / 2, True)
    rise, size = jnp.expm1(a), jnp.exp(a)
    dip, im = 2 * size * sin * sin, 2 * size * sin * cos
    return (rise - dip, im), (size - dip, im)


def _sin(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    (sin, cos), (sinh, cosh) = sincos(a), _sinh_cosh(b)
    return (sin * cosh, cos * sinh), (cos * cosh, -sin * sinh)


def _cos(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    sin, cos = _sin(a, b)
    return cos, _scaled(-1, sin)


def _sinh(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    (sinh, cosh), (sin, cos) = _sinh_cosh(a), sincos(b, True)
    return (sinh * cos, cosh * sin), (cosh * cos, sinh * sin)


def _cosh(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    sinh, cosh = _sinh(a, b)
    return cosh, sinh


def _tanh(a: jax.Array, b: jax.Array, clamped: bool = False) -> ValueAndSlope:
    t, (p, q) = jnp.tanh(a), tan_ratio(b, clamped)
    norm = q * q + (t * p) ** 2
    re, im = t * (q * q + p * p) / norm, p * q * (1 - t * t) / norm
    return (re, im), (1 - re * re + im * im, -2 * re * im)


def _logistic(a: jax.Array, b: jax.Array, clamped: bool = False) -> ValueAndSlope:
    negative, (p, q) = a < 0, tan_ratio(0.5 * b, clamped)
    odds = jnp.exp(jnp.where(negative, a, -a))
    plus, minus = (1 + odds) * q, (1 - odds) * p
    norm = plus * plus + minus * minus
    re = jnp.where(negative, odds * (plus * q - minus * p), plus * q + minus * p) / norm
    im = 2 * odds * p * q / norm
    return (re, im), (re - re * re + im * im, im - 2 * re * im)


def _log1p(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    small = jnp.abs(a) + jnp.abs(b) < 0.5
    near = 0.5 * jnp.log1p(jnp.where(small, a * (2 + a) + b * b, 0))
    (far, angle), slope = _log(1 + a, b)
    return (jnp.where(small, near, far), angle), slope


def _softplus(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    sign = jnp.where(a < 0, -1, 1).astype(a.dtype)
    size, (sin, cos) = jnp.exp(-sign * a), sincos(b, True)
    re, im = size * cos, -sign * size * sin
    rest = 0.5 * jnp.log1p(2 * re + size * size), jnp.arctan2(im, 1 + re)
    value = jnp.where(sign > 0, a, 0) + rest[0], jnp.where(sign > 0, b, 0) + rest[1]
    return value, _logistic(a, b)[0]


def _log(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    return (jnp.log(_modulus(a, b)), jnp.arctan2(b, a)), _inverse(a, b)


def _reciprocal(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    value = _inverse(a, b)
    return value, _scaled(-1, _times(value, value))


def _sqrt(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    major = jnp.sqrt(0.5 * (_modulus(a, b) + jnp.abs(a)))
    minor = 0.5 * b / jnp.where(major > 0, major, 1)
    value = jnp.where(a < 0, jnp.abs(minor), major), jnp.where(a < 0, jnp.copysign(major, b), minor)
    return value, _scaled(0.5, _inverse(*value))


def _rsqrt(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    value = _inverse(*_sqrt(a, b)[0])
    return value, _scaled(-0.5, _times(value, _inverse(a, b)))


def _erfc(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    # erfc z = exp(-z²) w(iz) in the right half plane, where w is bounded; erfc(-z) = 2 - erfc z.
    sign = jnp.where(a < 0, -1, 1).astype(a.dtype)
    bell = _exp(b * b - a * a, -2 * a * b)[0]
    faddeeva = wofz(lax.complex(-sign * b, sign * a))
    re, im = _scaled(sign, _times(bell, (faddeeva.real, faddeeva.imag)))
    return (1 - sign + re, im), _scaled(-2 / math.sqrt(math.pi), bell)


def _erf(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    (re, im), slope = _erfc(a, b)
    return (1 - re, -im), _scaled(-1, slope)


_GELU_LINEAR = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_gate(a: jax.Array, b: jax.Array) -> ValueAndSlope:
    re, im = _scaled(_GELU_CUBIC, _times((a, b), (a, b)))
    value, slope = _tanh(*_times((a, b), (_GELU_LINEAR + re, im)))
    return value, _times(slope, (_GELU_LINEAR + 3 * re, 3 * im))


_CLAMPED: dict[Callable, Callable] = {
    f: functools.partial(f, clamped=True) for f in (_tanh, _logistic)
}
_ENTIRE, _SINGULAR, _PI = Kind.EXPONENTIAL, Kind.SINGULAR, math.pi

FUNCTIONS = {
    "exp": Function(jnp.exp, _exp, _ENTIRE, _PI, Danger.ANY),
    "expm1": Function(jnp.expm1, _expm1, _ENTIRE, _PI, Danger.ANY),
    "sinh": Function(jnp.sinh, _sinh, _ENTIRE, _PI, Danger.ANY),
    "cosh": Function(jnp.cosh, _cosh, _ENTIRE, _PI, Danger.ANY),
    "sin": Function(jnp.sin, _sin, _ENTIRE, _PI, oscillates=True),
    "cos": Function(jnp.cos, _cos, _ENTIRE, _PI, oscillates=True),
    "erf": Function(lax.erf, _erf, Kind.FAST_GROWTH, _PI / 2),
    "erfc": Function(lax.erfc, _erfc, Kind.FAST_GROWTH, _PI / 2),
    "tanh": Function(jnp.tanh, _tanh, _SINGULAR, _PI / 2),
    "logistic": Function(lax.logistic, _logistic, _SINGULAR, _PI),
    "softplus": Function(jax.nn.softplus, _softplus, _SINGULAR, _PI),
    # The tanh inside the approximate GELU. Its reach is that of the exact GELU's erfc(-x/√2).
    "gelu": Function(
        lambda x: jnp.tanh(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)),
        _gelu_gate,
        _SINGULAR,
        _PI / math.sqrt(2),
    ),
    # The exp inside a softmax: within π/2 of the real line, a sum of them cannot vanish.
    "softmax": Function(jnp.exp, _exp, _SINGULAR, _PI / 2),
    "log": Function(jnp.log, _log, _SINGULAR, 1, Danger.RELATIVE),
    "log1p": Function(jnp.log1p, _log1p, _SINGULAR, 1, Danger.RELATIVE),
    "sqrt": Function(jnp.sqrt, _sqrt, _SINGULAR, 1, Danger.RELATIVE),
    "rsqrt": Function(lax.rsqrt, _rsqrt, _SINGULAR, 1, Danger.RELATIVE),
    "division": Function(jnp.reciprocal, _reciprocal, _SINGULAR, 1, Danger.RELATIVE),
}
