"""Steps that apply an elementary function, under growth control where it is asked for."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ccsgd_jax._compat import magnitude
from ccsgd_jax._continuation._dependence import Culprit, Dependence, Kind
from ccsgd_jax._continuation._functions import FUNCTIONS, Danger
from ccsgd_jax._continuation._graph import GraphNode, Step
from ccsgd_jax._continuation._growth import clamp_only, restrain
from ccsgd_jax._continuation._origin import Origin
from ccsgd_jax._continuation._pairs import Mode, Pair

_FUNCTION_COST = 20  # in multiplications


class _Site(NamedTuple):
    """What is fixed about one application of a function."""

    name: str
    danger: Danger | None  # None if something else keeps the argument safe
    rows: int
    affine: bool


def _control(
    site: _Site, mode: Mode, a: jax.Array, b: jax.Array, observed: jax.Array | None
) -> tuple:
    """The argument under growth control, and its `Pair.over_cap`."""
    assert mode.growth is not None
    reach = FUNCTIONS[site.name].reach
    settings = reach, mode.growth, mode.node_size

    def hold(offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        if mode.pushes:
            return restrain(offset, *settings, site.rows, site.affine)
        return clamp_only(offset, *settings)

    if site.danger == Danger.IMAGINARY:
        return a, *hold(b)
    assert observed is not None
    observed, unit = observed.astype(a.dtype), jnp.ones((), a.dtype)
    if site.danger == Danger.RELATIVE:
        distance = observed + 1 if site.name == "log1p" else observed
        unit = jnp.where(distance == 0, 1, distance)
    # Masked entries are infinite, and have no displacement.
    finite = jnp.isfinite(observed)
    shift, turn = jnp.where(finite, a - observed, 0) / unit, b / unit
    limit = mode.growth.clamp * reach
    held_turn, over = hold(turn)
    held_shift = jnp.clip(shift, -limit, limit)
    if site.danger == Danger.RELATIVE and not site.name.startswith("log"):
        # Past the clamp, a divisor grows with the excess. Otherwise a layer whose variance nearly
        # vanishes would put out huge values, which a network learns to exploit.
        excess = 2 * jax.nn.relu(abs(shift) - limit) + jax.nn.relu(abs(turn) - limit)
        held_shift = hold(shift)[0] + excess
    return jnp.where(finite, observed + unit * held_shift, a), unit * held_turn, over


# Under jit, layers of one shape are traced and differentiated once.
@functools.partial(jax.jit, static_argnums=0)
def _apply(site: _Site, mode: Mode, z: Pair) -> Pair:
    function, dtype = FUNCTIONS[site.name], jnp.promote_types(z.re.dtype, jnp.float32)
    a, b, over_cap = z.re.astype(dtype), z.im.astype(dtype), None
    controlled = site.danger is not None and mode.growth is not None
    if controlled:
        a, b, over_cap = _control(site, mode, a, b, z.plain)
    re, im = function(a, b, clamped=controlled)
    return Pair(re.astype(z.re.dtype), im.astype(z.re.dtype), over_cap=over_cap)


def function_step(
    name: str, x: GraphNode, origin: Origin, controlled: bool
) -> tuple[Step, Dependence]:
    """The step that applies `FUNCTIONS[name]` to x, and the dependence of its result."""
    function, argument = FUNCTIONS[name], x.dependence
    assert argument is not None
    kind = function.kind if argument.affine else max(function.kind, Kind.FAST_GROWTH)
    dependence = argument.nonlinear().at_least(kind, Culprit(name, origin))
    dependence = dataclasses.replace(
        dependence, oscillates=dependence.oscillates or function.oscillates
    )
    danger = function.danger
    if danger == Danger.ANY and argument.affine:
        danger = Danger.IMAGINARY  # V does not move the real part of an affine argument
    site = _Site(name, danger if controlled else None, argument.rows, argument.affine)
    needs_plain = controlled and danger != Danger.IMAGINARY

    def pairs(mode: Mode, operands: Sequence[Pair]) -> list[Pair]:
        (z,) = operands
        z = Pair(z.re, z.im, z.plain if needs_plain else None)
        result = _apply(site, dataclasses.replace(mode, row_weights=None), z)
        if mode.probes_frequency and function.oscillates:
            # Outside the jit, so that a frequency which is a constant can be seen to be one.
            frequency = magnitude(lax.stop_gradient(z.im))
            result = result._replace(frequency=frequency.astype(jnp.float32))
        return [result]

    step = Step(name, [x], lambda operands: [function.plain(*operands)], pairs)
    step.needs_plain, step.work = needs_plain, _FUNCTION_COST * x.size
    step.is_controlled = controlled
    return step, dependence
