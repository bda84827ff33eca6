"""Writes powers, quotients and the like in terms of products and elementary functions."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ccsgd_jax._continuation._builder import Builder, Handler
from ccsgd_jax._continuation._dependence import is_paired
from ccsgd_jax._continuation._graph import GraphNode

from . import _exponentials

_LARGEST_POWER = 64


def _is_complex(node: GraphNode) -> bool:
    return jnp.issubdtype(node.aval.dtype, jnp.complexfloating)


def _argument_of(name: str, node: GraphNode) -> GraphNode | None:
    """x, if the node is name(x) and x can be continued."""
    if node.step and node.step.name == name and is_paired(node.step.inputs[0].dependence):
        return node.step.inputs[0]
    return None


def _squared(builder: Builder, x: GraphNode) -> GraphNode | None:
    """x² where x is an absolute value or a root, whose square is smoother than itself."""
    if radicand := _argument_of("sqrt", x):
        return radicand
    if signed := _argument_of("abs", x):
        parts = (jnp.real, jnp.imag) if _is_complex(signed) else (lambda z: z,)
        return builder.trace(
            lambda z: functools.reduce(lax.add, [p(z) ** 2 for p in parts]), signed
        )
    return None


def _reciprocal(builder: Builder, x: GraphNode) -> GraphNode:
    return _exponentials.power(builder, x, -1) or builder.function("division", x)


def _integer_power(builder: Builder, x: GraphNode, power: int) -> GraphNode | None:
    if power == 0:
        return builder.trace(lambda x: jnp.ones_like(x), x)
    if power % 2 == 0 and (square := _squared(builder, x)):
        return _integer_power(builder, square, power // 2)
    if not is_paired(x.dependence) or (power < 0 and _is_complex(x)):
        return None
    if power < 0:
        x, power = _reciprocal(builder, x), -power
    if power == 1:
        return x
    even = _integer_power(builder, builder.trace(lambda x: x * x, x), power // 2)
    assert even is not None
    return builder.trace(lax.mul, even, x) if power % 2 else even


def _one(node: GraphNode | None) -> list[GraphNode] | None:
    return None if node is None else [node]


def _integer_pow(
    builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]
) -> list[GraphNode] | None:
    return _one(_integer_power(builder, inputs[0], eqn.params.get("y", 2)))


def _mul(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode] | None:
    left, right = inputs
    signed = _argument_of("abs", left)
    same = left is right or (signed is not None and signed is _argument_of("abs", right))
    return _one(_squared(builder, left)) if same else None


def _whole_powers(builder: Builder, base: GraphNode, exponent: GraphNode) -> GraphNode | None:
    """base ** exponent, if the exponents are whole numbers known at trace time."""
    value = builder.constant(exponent)
    if value is None:
        return None
    value = np.asarray(value)
    if np.iscomplexobj(value) or np.any(value % 1) or np.any(np.abs(value) > _LARGEST_POWER):
        return None
    powers = [int(power) for power in np.unique(value)]
    terms = [_integer_power(builder, base, power) for power in powers]
    if None in terms:
        return None

    def choose(*terms: jax.Array) -> jax.Array:
        result = jnp.broadcast_to(terms[0], np.broadcast_shapes(base.aval.shape, value.shape))
        for power, term in zip(powers[1:], terms[1:], strict=True):
            result = jnp.where(value == power, term, result)
        return result

    return builder.trace(choose, *filter(None, terms))


def _pow(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode] | None:
    base, exponent = inputs
    if whole := _whole_powers(builder, base, exponent):
        return [whole]
    if _is_complex(base) or any(
        node.dependence and not is_paired(node.dependence) for node in inputs
    ):
        return None
    log = builder.trace(jnp.log, base)
    product = builder.trace(lambda log, y: log * y.astype(log.dtype), log, exponent)
    # Control of the logarithm already bounds a clean power of it.
    controlled = exponent.dependence is not None or _argument_of("log", log) is None
    return [builder.function("exp", product, controlled=controlled)]


def _div(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode] | None:
    numerator, denominator = inputs
    if not is_paired(denominator.dependence):
        return None
    if _is_complex(denominator):
        return [builder.trace(lambda z, w: z * w.conj() * (1 / abs(w) ** 2), *inputs)]
    return [builder.trace(lax.mul, numerator, _reciprocal(builder, denominator))]


def _log_of_exp(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode] | None:
    return _one(_exponentials.logarithm(builder, inputs[0]))


def _root_of_exp(
    builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]
) -> list[GraphNode] | None:
    return _one(
        _exponentials.power(builder, inputs[0], 0.5 if eqn.primitive.name == "sqrt" else -0.5)
    )


def _elementary(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode] | None:
    (x,), name = inputs, eqn.primitive.name
    if not is_paired(x.dependence):
        return None
    if not _is_complex(x):
        return [builder.function(name, x)]
    if name == "exp":
        return [builder.trace(_complex_exp, x)]
    return builder.refuse(eqn, inputs, f"{name} of a complex array")


def _complex_exp(z: jax.Array) -> jax.Array:
    size = jnp.exp(z.real)
    return lax.complex(size * jnp.cos(z.imag), size * jnp.sin(z.imag))


def _reduce_prod(x: jax.Array, axes: tuple[int, ...], **_: object) -> jax.Array:
    for axis in sorted(axes, reverse=True):
        while (length := x.shape[axis]) > 1:
            first, second, odd = lax.split(x, (length // 2, length // 2, length % 2), axis)
            x = lax.concatenate([first * second, odd], axis) if length % 2 else first * second
        x = x.squeeze(axis) if length else 1 + x.sum(axis)
    return x


def _cumprod(x: jax.Array, axis: int, reverse: bool) -> jax.Array:
    return lax.associative_scan(lax.mul, x, reverse=reverse, axis=axis)


def _polynomial(x: jax.Array, *coefficients: jax.Array, **_: object) -> jax.Array:
    *rest, last = coefficients
    return functools.reduce(lambda total, c: total * x + c, rest[::-1], last + jnp.zeros_like(x))


def _defined_as(definition: Callable[..., jax.Array], with_params: bool = False) -> Handler:
    def handler(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode]:
        params = eqn.params if with_params else {}
        return [builder.trace(functools.partial(definition, **params), *inputs)]

    return handler


_DEFINITIONS: dict[str, Callable[..., jax.Array]] = {
    "exp2": lambda x: jnp.exp(x * math.log(2)),
    "exp2m1": lambda x: jnp.expm1(x * math.log(2)),
    "log2": lambda x: jnp.log(x) / math.log(2),
    "log2p1": lambda x: jnp.log1p(x) / math.log(2),
    "sinpi": lambda x: jnp.sin(x * math.pi),
    "cospi": lambda x: jnp.cos(x * math.pi),
    "tan": lambda x: jnp.sin(x) / jnp.cos(x),
    "atanh": lambda x: (jnp.log1p(x) - jnp.log1p(-x)) / 2,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "fma": lambda x, y, z: x * y + z,
    "fmuladd": lambda x, y, z: x * y + z,
}
_ELEMENTARY = "exp expm1 sinh cosh sin cos erf erfc tanh logistic log1p"

HANDLERS: dict[str, list[Handler]] = {
    **{name: [_elementary] for name in _ELEMENTARY.split()},
    **{name: [_defined_as(definition)] for name, definition in _DEFINITIONS.items()},
    "sqrt": [_root_of_exp, _elementary],
    "rsqrt": [_root_of_exp, _elementary],
    "log": [_log_of_exp, _elementary],
    "integer_pow": [_integer_pow],
    "square": [_integer_pow],
    "mul": [_mul],
    "pow": [_pow],
    "div": [_div],
    "reduce_prod": [_defined_as(_reduce_prod, with_params=True)],
    "cumprod": [_defined_as(_cumprod, with_params=True)],
    "polynomial": [_defined_as(_polynomial, with_params=True)],
}
