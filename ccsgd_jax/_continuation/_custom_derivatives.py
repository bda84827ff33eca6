"""Honours a user's `custom_jvp` or `custom_vjp` by continuing its backward pass as well."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ccsgd_jax._compat import bind
from ccsgd_jax._continuation._builder import Builder, Handler
from ccsgd_jax._continuation._control_flow import add_call, inline_call
from ccsgd_jax._continuation._dependence import Dependence, Kind, RowMixing, is_paired, join
from ccsgd_jax._continuation._graph import GraphNode, Program
from ccsgd_jax._continuation._pairs import Mode, Pair, largest, real


def _inexact(nodes: Sequence[GraphNode], start: int = 0) -> list[int]:
    return [
        i for i, x in enumerate(nodes) if i >= start and jnp.issubdtype(x.aval.dtype, jnp.inexact)
    ]


def _backward_jaxpr(eqn: JaxprEqn, forward: Program, varied: list[int], results: list[int]) -> Any:
    """(operands, cotangents of `results`) -> cotangents of the `varied` operands."""

    def backward(operands: list[Any], cotangents: list[Any]) -> tuple[Any, ...]:
        def call(*values: Any) -> list[Any]:
            changed = dict(zip(varied, values, strict=True))
            outputs = bind(eqn, [changed.get(i, operand) for i, operand in enumerate(operands)])
            return [outputs[i] for i in results]

        return jax.vjp(call, *(operands[i] for i in varied))[1](cotangents)

    avals = [node.aval for node in forward.inputs], [forward.outputs[i].aval for i in results]
    return jax.make_jaxpr(backward)(*avals)


def _keeps_rows(forward: Program, backward: Program, varied: list[int]) -> bool:
    if any(node.dependence and node.dependence.rows < 0 for node in forward.outputs):
        return False
    for index, cotangent in zip(varied, backward.outputs, strict=True):
        operand, slope = forward.inputs[index].dependence, cotangent.dependence
        if slope and (slope.rows != operand.rows if operand else slope.rows < RowMixing.SUMMED):
            return False
    return True


def _batched_like(results: Any, operands: Any) -> Any:
    """`results`, batched by every vmap that batches an operand.

    A real part can be the same at every node. JAX would then sum its cotangent over the nodes, and
    run the backward pass on that sum once for each node. XLA removes the selection.
    """
    leaves = [
        x for x in jax.tree.leaves(operands) if jnp.issubdtype(jnp.result_type(x), jnp.floating)
    ]
    anything = functools.reduce(jnp.logical_or, (jnp.isnan(x).any() for x in leaves))
    return jax.tree.map(lambda x: jnp.where(anything, x, x), results)


def _custom(builder: Builder, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode] | None:
    dependences = [node.dependence for node in inputs]
    forward = builder.subprogram(eqn.params["call_jaxpr"], dependences)
    seen = [
        dependence
        for dependence in (*dependences, *(node.dependence for node in forward.outputs))
        if dependence
    ]
    if not all(map(is_paired, seen)):
        return builder.on_real_parts(eqn, inputs, join(seen))

    varied, results = _inexact(inputs, eqn.params["num_consts"]), _inexact(forward.outputs)
    jaxpr = _backward_jaxpr(eqn, forward, varied, results)
    # A rule often calls its own function, of which the backward pass needs only the value.
    by_value = {name: [*builder.handlers[name][:-1], inline_call] for name in HANDLERS}
    only_cotangents = [None] * len(inputs) + [Dependence()] * len(results)
    in_cotangents = builder.subprogram(jaxpr, only_cotangents, **by_value)
    if not all(node.dependence.affine for node in in_cotangents.outputs if node.dependence):
        return builder.refuse(eqn, inputs, "custom derivative")

    # A cotangent counts for no degree: the loss outside this call accounts for it.
    outputs = [forward.outputs[i].dependence for i in results]
    cotangents = [
        Dependence(degree=0, rows=dependence.rows if dependence else RowMixing.MIXED)
        for dependence in outputs
    ]
    backward = builder.subprogram(jaxpr, [*dependences, *cotangents], **by_value)
    slopes = [
        dataclasses.replace(node.dependence, degree=node.dependence.degree + (t.degree if t else 0))
        for node, t in zip(backward.outputs, (dependences[i] for i in varied), strict=True)
        if node.dependence
    ]
    whole = dataclasses.replace(join([*seen, *slopes], RowMixing.MIXED), true_gradient=False)
    if whole.kind == Kind.NOT_ANALYTIC:
        return builder.on_real_parts(eqn, inputs, whole)
    keeps_rows = _keeps_rows(forward, backward, varied)
    dependences_out = [
        whole.with_rows(
            node.dependence.rows
            if keeps_rows and node.dependence
            else min(whole.rows, RowMixing.MIXED)
        )
        if index in results
        else None
        for index, node in enumerate(forward.outputs)
    ]

    def primal(mode: Mode, operands: list[Any]) -> list[Any]:
        values = forward(mode, operands)
        paired = [mode.pair(x) if i in results else x for i, x in enumerate(values)]
        return _batched_like(paired, (mode, operands))

    def pull_back(saved: tuple[Mode, list[Any]], given: list[Any]) -> tuple[None, list[Any]]:
        mode, operands = saved
        # The cotangent (g, h) of a pair stands for the complex number g - ih.
        pulled = [mode.pair(given[i].re)._replace(im=-given[i].im) for i in results]
        answers: list[Any] = [None] * len(operands)
        for index, value in zip(varied, backward(mode, [*operands, *pulled]), strict=True):
            operand = operands[index]
            answers[index] = real(value)
            if isinstance(operand, Pair):
                zeros = jax.tree.map(jnp.zeros_like, operand)
                answers[index] = zeros._replace(re=real(value), im=-mode.pair(value).im)
        return None, answers

    call = jax.custom_vjp(primal)
    call.defvjp(lambda mode, operands: (primal(mode, operands), (mode, operands)), pull_back)

    def pairs(mode: Mode, operands: Sequence[Any]) -> list[Any]:
        if mode.probes_frequency:  # The backward pass may oscillate faster than the function.
            values = primal(mode, list(operands))
            ones = [mode.pair(jnp.ones_like(values[i].re)) for i in results]
            slopes = [mode.pair(x).frequency for x in backward(mode, [*operands, *ones])]
            highest = largest([jnp.max(x, initial=0) for x in slopes if x is not None])
            return [
                x._replace(frequency=largest([x.frequency, highest])) if i in results else x
                for i, x in enumerate(values)
            ]
        # The cotangents carry the row weights already.
        return call(dataclasses.replace(mode, row_weights=None), list(operands))

    return add_call(builder, eqn, inputs, pairs, dependences_out, [forward, backward])


HANDLERS: dict[str, list[Handler]] = {"custom_jvp_call": [_custom], "custom_vjp_call": [_custom]}
