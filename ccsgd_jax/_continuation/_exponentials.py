"""Logarithms, roots and reciprocals of an exponential, which are entire. Log links rest on them."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from ccsgd_jax._continuation._builder import Builder
from ccsgd_jax._continuation._dependence import is_paired
from ccsgd_jax._continuation._graph import GraphNode, Step

_MOVES = frozenset(
    "broadcast_in_dim reshape squeeze transpose slice rev copy convert_element_type pvary".split()
)


class Exponential(NamedTuple):
    """factor × exp(exponent), with a clean factor of the same shape."""

    factor: GraphNode
    exponent: GraphNode


def _moved(step: Step, x: Any) -> Any:
    return step.plain([x])[0]


def as_exponential(builder: Builder, node: GraphNode) -> Exponential | None:
    """The node as an `Exponential`, if it is a product of exponentials and clean values."""
    step = node.step
    if not (step and is_paired(node.dependence) and jnp.issubdtype(node.aval.dtype, jnp.floating)):
        return None
    if step.name == "exp":
        return Exponential(builder.trace(lambda x: jnp.ones_like(x), node), step.inputs[0])
    if step.name in _MOVES and len(step.inputs) == 1:
        inner = as_exponential(builder, step.inputs[0])
        move = functools.partial(_moved, step)
        return inner and Exponential(*(builder.trace(move, part) for part in inner))
    if step.name not in ("mul", "div"):  # A noisy divisor has become a product already.
        return None
    found = {}
    for x in dict.fromkeys(x for x in step.inputs if x.dependence):
        if (inner := as_exponential(builder, x)) is None:
            return None
        found[x] = inner
    factors = [found[x].factor if x in found else x for x in step.inputs]
    exponents = [found[x].exponent for x in step.inputs if x in found]
    factor = builder.trace(lambda *parts: step.plain(parts)[0], *factors)
    return Exponential(
        factor, builder.trace(lambda f, *e: sum(e, jnp.zeros_like(f)), factor, *exponents)
    )


def logarithm(builder: Builder, x: GraphNode) -> GraphNode | None:
    parts = as_exponential(builder, x)
    return parts and builder.trace(lambda factor, exponent: jnp.log(factor) + exponent, *parts)


def power(builder: Builder, x: GraphNode, order: float) -> GraphNode | None:
    parts = as_exponential(builder, x)
    return parts and builder.trace(lambda f, exponent: f**order * jnp.exp(order * exponent), *parts)
