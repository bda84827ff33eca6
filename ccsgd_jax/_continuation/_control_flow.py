"""Calls, loops and branches, rebuilt around the programs of their bodies."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from ccsgd_jax._compat import bind, scan_counts
from ccsgd_jax._continuation._builder import Builder, Handler
from ccsgd_jax._continuation._dependence import Dependence, RowMixing, is_paired, join
from ccsgd_jax._continuation._graph import GraphNode, PairRule, Program, Step
from ccsgd_jax._continuation._pairs import Mode, Pair, real

Dependences = list[Dependence | None]

# Passes over a loop's body after which a degree that still grows is taken to be unbounded.
_PASSES = 3
# A loop up to this long is followed to its end instead.
_SHORT_LOOP = 17


def _dependences(nodes: Sequence[GraphNode]) -> Dependences:
    return [node.dependence for node in nodes]


def _either(*options: Dependence | None) -> Dependence | None:
    noisy = [dependence for dependence in options if dependence]
    return join(noisy, RowMixing.MIXED) if noisy else None


def _conform(mode: Mode, values: Sequence[Any], dependences: Dependences) -> list[Any]:
    """Gives values one structure, whichever branch or iteration made them."""
    return [
        mode.pair(x) if is_paired(t) else real(x) for x, t in zip(values, dependences, strict=True)
    ]


def add_call(
    builder: Builder,
    eqn: JaxprEqn,
    inputs: list[GraphNode],
    pairs: PairRule,
    dependences: Dependences,
    bodies: Sequence[Program],
    repeats: int = 1,
) -> list[GraphNode]:
    """Adds an equation whose paired rule runs `bodies`."""
    step = Step(eqn.primitive.name, inputs, functools.partial(bind, eqn), pairs)
    step.needs_plain = any(body.needs_plain for body in bodies)
    step.is_layer = any(inner.is_layer for body in bodies for inner in body.steps)
    last = [inner for body in bodies for inner in body.last_steps]
    step.is_controlled = any(inner.is_controlled for inner in last)
    step.is_product = any(inner.is_product for inner in last)
    step.has_effect = any(inner.has_effect for body in bodies for inner in body.steps)
    step.work = repeats * sum(body.work for body in bodies)
    step.footprint = repeats * sum(body.footprint for body in bodies)
    return builder.add(step, [var.aval for var in eqn.outvars], dependences)


def _settle(
    build: Callable[[Dependences], Program], carry: Dependences, length: float = math.inf
) -> tuple[Program, Dependences]:
    """A loop's body, and dependences that hold for its carry at every iteration."""
    for passes in itertools.count(1):
        body = build(carry)
        grown = [
            _either(old, new.dependence) for old, new in zip(carry, body.outputs, strict=False)
        ]
        raised = [
            old and new and dataclasses.replace(old, degree=new.degree)
            for old, new in zip(carry, grown, strict=True)
        ]
        if grown == carry or (grown == raised and passes >= length):
            break
        if passes >= _PASSES and length > _SHORT_LOOP:
            grown = [
                dataclasses.replace(new, degree=math.inf)
                if old and new and new.degree > old.degree
                else new
                for old, new in zip(carry, grown, strict=True)
            ]
        carry = grown
    return body, grown


def _scan(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode]:
    constants, carried = scan_counts(eqn)
    end, params, dependences = constants + carried, eqn.params, _dependences(inputs)

    def sliced(dependence: Dependence | None) -> Dependence | None:
        if dependence is None or dependence.rows < 0:
            return dependence
        return dependence.with_rows(dependence.rows - 1 if dependence.rows else RowMixing.MIXED)

    def build(carry: Dependences) -> Program:
        slices = map(sliced, dependences[end:])
        return builder.subprogram(params["jaxpr"], [*dependences[:constants], *carry, *slices])

    body, carry = _settle(build, dependences[constants:end], params["length"])
    stacked = [
        t.with_rows(t.rows + 1) if t and t.rows >= 0 else t for t in _dependences(body.outputs)
    ]

    def pairs(mode: Mode, operands: Sequence[Any]) -> list[Any]:
        # A share over the cap is a scalar, which a scan cannot slice.
        xs, over_caps = (
            [_with_over_cap(x, None) for x in operands[end:]],
            list(map(_over_cap, operands[end:])),
        )

        def iterate(state: list[Any], x: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results = body(
                mode, [*operands[:constants], *state, *map(_with_over_cap, x, over_caps)]
            )
            return _conform(mode, results[:carried], carry), results[carried:]

        start = _conform(mode, operands[constants:end], carry)
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        state, ys = lax.scan(iterate, start, xs, **options)
        peaks = jax.tree.map(lambda over_cap: over_cap.max(initial=0), list(map(_over_cap, ys)))
        return [*state, *map(_with_over_cap, ys, peaks)]

    outputs = [*carry, *stacked[carried:]]
    return add_call(builder, eqn, inputs, pairs, outputs, [body], params["length"])


def _over_cap(value: Any) -> jax.Array | None:
    return value.over_cap if isinstance(value, Pair) else None


def _with_over_cap(value: Any, over_cap: jax.Array | None) -> Any:
    return value._replace(over_cap=over_cap) if isinstance(value, Pair) else value


def _while(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode]:
    params, dependences = eqn.params, _dependences(inputs)
    first = params["cond_nconsts"]
    end = first + params["body_nconsts"]

    def build(carry: Dependences) -> Program:
        return builder.subprogram(params["body_jaxpr"], [*dependences[first:end], *carry])

    body, carry = _settle(build, dependences[end:])
    test = builder.subprogram(params["cond_jaxpr"], [*dependences[:first], *carry])
    if noisy_test := test.outputs[0].dependence:
        return builder.on_real_parts(eqn, inputs, noisy_test)

    def pairs(mode: Mode, operands: Sequence[Any]) -> list[Any]:
        return lax.while_loop(
            lambda state: test(mode, [*operands[:first], *state])[0],
            lambda state: _conform(mode, body(mode, [*operands[first:end], *state]), carry),
            _conform(mode, operands[end:], carry),
        )

    return add_call(builder, eqn, inputs, pairs, carry, [body])


def _cond(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode] | None:
    if inputs[0].dependence:
        return None
    bodies = [
        builder.subprogram(jaxpr, _dependences(inputs[1:])) for jaxpr in eqn.params["branches"]
    ]
    dependences = list(map(_either, *(_dependences(body.outputs) for body in bodies)))

    def pairs(mode: Mode, operands: Sequence[Any]) -> list[Any]:
        def branch(body: Program) -> list[Any]:
            return _conform(mode, body(mode, operands[1:]), dependences)

        return lax.switch(operands[0], [functools.partial(branch, body) for body in bodies])

    return add_call(builder, eqn, inputs, pairs, dependences, bodies)


def _remat(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode]:
    body = builder.subprogram(eqn.params["jaxpr"], _dependences(inputs))

    def pairs(mode: Mode, operands: Sequence[Any]) -> list[Any]:
        options = {"policy": eqn.params["policy"], "prevent_cse": bool(eqn.params["prevent_cse"])}
        return jax.checkpoint(lambda operands: body(mode, operands), **options)(operands)

    return add_call(builder, eqn, inputs, pairs, _dependences(body.outputs), [body])


def inline_call(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode]:
    (body,) = [eqn.params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in eqn.params]
    return builder.inline(body, inputs)


_CALLS = ("jit", "closed_call", "eval_jaxpr", "composite", "custom_vmap_call", "xla_metadata_call")

HANDLERS: dict[str, list[Handler]] = {
    **{name: [inline_call] for name in _CALLS},
    "scan": [_scan],
    "while": [_while],
    "cond": [_cond],
    "remat2": [_remat],
    "optimization_barrier": [lambda builder, eqn, inputs: inputs],
}
