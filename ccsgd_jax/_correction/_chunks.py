"""Sums a rule's nodes in chunks, so that memory is that of one chunk however many there are."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ccsgd_jax._continuation import Mode, Program, hoisted

# A node's loss and its share of units over the cap.
Reading = tuple[jax.Array, Any]

# How many intermediate numbers a chunk holds: about a CPU's cache, or what fills an accelerator.
_CPU_CHUNK, _LARGEST_CHUNK = 2**16, 2**26
_UNROLLED_CHUNKS = 4
# On a CPU, a loop over single nodes is faster than one over a few.
_FEWEST_IN_A_CHUNK = 8


def rows_at_once(numbers_per_row: float, most: int) -> int:
    """`most` rows, halved until all their nodes fit one chunk, if that leaves 256 or more."""
    fitting = _CPU_CHUNK / numbers_per_row
    return min(most, 2 ** int(math.log2(fitting))) if fitting >= 256 else most


def sum_over(total: int, evaluate: Callable[[jax.Array], Reading], loss: Program) -> Reading:
    """The sum of the losses, and the largest share over the cap, of nodes 0, ..., `total` - 1."""
    footprint, on_cpu = max(loss.footprint, 1), jax.default_backend() == "cpu"
    size = (_CPU_CHUNK if on_cpu else _LARGEST_CHUNK) // footprint
    if on_cpu and size < min(total, _FEWEST_IN_A_CHUNK):
        size = 1
    # Inside a loop, XLA's CPU convolutions make a step over ten times slower.
    unroll = on_cpu and any(step.name == "conv_general_dilated" for step in loss.steps)
    if unroll:
        size = max(size, min(math.ceil(total / _UNROLLED_CHUNKS), _LARGEST_CHUNK // footprint))
    chunks = math.ceil(total / max(size, 1))
    size, unroll = math.ceil(total / chunks), unroll and chunks <= _UNROLLED_CHUNKS

    def chunk(number: jax.Array) -> Reading:
        if size == 1:
            return evaluate(number)
        indices = number * size + jnp.arange(size, dtype=jnp.int32)
        losses, over_caps = jax.vmap(evaluate)(jnp.minimum(indices, total - 1))
        return losses.sum(where=indices < total if chunks * size > total else None), over_caps.max()

    if chunks == 1:
        return chunk(jnp.zeros((), jnp.int32))
    numbers = jnp.arange(chunks, dtype=jnp.int32)
    jaxpr = jax.make_jaxpr(chunk)(numbers[0])
    if jaxpr.effects or jax.sharding.get_abstract_mesh().manual_axes:
        # One device's gradient may depend on another's cotangent, so it cannot be taken early.
        redone = jax.checkpoint(lambda _, number: (None, chunk(number)), prevent_cse=False)
        losses, over_caps = lax.scan(redone, None, numbers, unroll=unroll)[1]
        return losses.sum(), over_caps.max()
    shared, program = hoisted(jaxpr)
    return _looped(program, chunks, unroll)(*shared)


def _looped(program: Program, chunks: int, unroll: bool) -> Callable[..., Reading]:
    """The sum of `program(*shared, number)`, whose gradient is summed in the same loop."""

    def run(shared: Sequence[Any], varied: dict[int, jax.Array]) -> tuple[Reading, dict]:
        def chunk(varied: dict[int, jax.Array], number: jax.Array) -> Reading:
            operands = [varied.get(index, value) for index, value in enumerate(shared)]
            loss, over_cap = program(Mode(), [*operands, number])
            return loss, over_cap

        def add(totals: tuple[Reading, dict], number: jax.Array) -> tuple[Any, None]:
            (loss, over_cap), gradient = jax.value_and_grad(chunk, has_aux=True)(varied, number)
            (total, peak), sums = totals
            sums = jax.tree.map(jnp.add, sums, gradient)
            return ((total + loss, jnp.maximum(peak, over_cap)), sums), None

        loss, over_cap = (jnp.zeros((), node.aval.dtype) for node in program.outputs)
        start = ((loss, over_cap), jax.tree.map(_accumulator, varied))
        # The checkpoint costs nothing here, and bounds the memory of higher derivatives.
        step = jax.checkpoint(add, prevent_cse=False)
        return lax.scan(step, start, jnp.arange(chunks, dtype=jnp.int32), unroll=unroll)[0]

    def jvp(shared: Sequence[Any], tangents: Sequence[Any]) -> tuple[Reading, Reading]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        (loss, over_cap), gradient = run(shared, {index: shared[index] for index in moving})
        slope = sum(jnp.sum(gradient[index] * t).real for index, t in moving.items())
        return (loss, over_cap), (jnp.asarray(slope, loss.dtype), jnp.zeros_like(over_cap))

    looped = jax.custom_jvp(lambda *shared: run(shared, {})[0])
    looped.defjvp(jvp, symbolic_zeros=True)
    return looped


def _accumulator(x: jax.Array) -> jax.Array:
    return jnp.zeros_like(x, jnp.promote_types(x.dtype, jnp.float32))
