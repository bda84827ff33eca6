"""Checks that a loss oscillates slowly enough for partners with exponential tails."""

import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from ccsgd_jax._continuation import (
    Mode,
    NotAnalyticError,
    Pair,
    Program,
    constant_output,
    locate,
    treats_rows_alike,
    with_slope_bounds,
)
from ccsgd_jax._correction._noisy_loss import NoisyLoss
from ccsgd_jax._correction._tracing import Source
from ccsgd_jax._numerics import guard

# Multiplications in one batch of probes.
_PROBE_WORK = 2**22
_REMEDY = (
    "Lower the frequency (a square doubles it), or pass growth=ccsgd.GrowthControl() for a "
    "bounded, approximate correction."
)


class HeavyTailWarning(RuntimeWarning):
    """The corrected gradient has the right mean but an infinite variance."""


def _frequency(program: Program, values: list[jax.Array], position: int, slopes: Any) -> jax.Array:
    """The loss's highest frequency as the input at `position` moves at these slopes."""
    mode = Mode(probes_frequency=True)
    operands: list[Any] = [
        Pair(value, jnp.zeros_like(value)) if node.dependence else value
        for node, value in zip(program.inputs, values, strict=True)
    ]
    probed = operands[position]
    operands[position] = probed._replace(im=probed.im + slopes.astype(probed.re.dtype))
    return jnp.max(jnp.asarray(mode.pair(program(mode, operands)[0]).frequency))


def _source_load(traced: NoisyLoss, values: list[jax.Array], source: Source) -> jax.Array:
    part, program, dtype = source.component, traced.program, traced.space.dtype
    rate, width = part.standard.tail_rate, math.prod(part.shape) // traced.rows
    together = max(1, int(_PROBE_WORK // program.work))

    def probe(column: jax.Array) -> jax.Array:
        moved = jax.nn.one_hot(jnp.broadcast_to(column, traced.rows), width, dtype=dtype)
        return _frequency(program, values, source.position, part.spread(moved.reshape(part.shape)))

    def highest(columns: jax.Array) -> jax.Array:
        return jax.lax.map(probe, columns, batch_size=min(together, len(columns))).max() / rate

    def every_variable() -> jax.Array:
        in_turn = functools.partial(highest, jnp.arange(width))
        if traced.rows == 1 or not treats_rows_alike(program):
            return in_turn()
        # Where the rows share their scales too, each of them can probe another variable.
        staggered = jnp.arange(-(-width // traced.rows) * traced.rows).reshape(-1, traced.rows)
        generic = jnp.sqrt(jnp.arange(2, width + 2, dtype=dtype)).reshape(part.shape[1:])
        slopes = part.spread(jnp.broadcast_to(generic, part.shape))
        return jax.lax.cond((slopes == slopes[0]).all(), lambda: highest(staggered), in_turn)

    if width <= together:  # Without a loop, a frequency that is fixed is known at trace time.
        return jax.vmap(probe)(jnp.arange(width)).max() / rate
    if not (part.entrywise and (bounding := with_slope_bounds(program))):
        return every_variable()
    scales = abs(part.spread(jnp.ones(part.shape, dtype)))
    bound = _frequency(bounding, values, source.position, scales) / rate
    return jax.lax.cond(bound < 0.5, lambda: bound, every_variable)


def frequency_load(traced: NoisyLoss, values: list[jax.Array]) -> jax.Array:
    """The loss's highest frequency in any noise variable, as a share of the partner's tail rate.

    Below ½, where all is well, it may be a bound instead.
    """
    bounded = [s for s in traced.sources if math.isfinite(s.component.standard.tail_rate)]
    return jnp.stack([_source_load(traced, values, source) for source in bounded]).max()


def check_tails(traced: NoisyLoss, random_rule: bool) -> tuple[jax.Array, jax.Array] | None:
    """Refuses, fails or warns where the correction has no mean or no variance.

    Returns None if there is nothing to watch while running; otherwise a guard's factor for the
    loss, and whether the variance is infinite.
    """
    if not traced.has_frequency_limit:
        return None
    culprit = traced.dependence.culprit
    assert culprit is not None

    def message(load: float) -> str:
        lost, limit = ("mean", 1) if load >= 1 else ("variance", 0.5)
        return (
            f"The loss applies {locate(culprit)}\nIt oscillates {load / limit:.3g} times as fast "
            f"as this bounded noise allows, so the corrected gradient has no finite {lost}. "
            + _REMEDY
        )

    def report(load: float) -> None:
        if load >= 1:
            raise NotAnalyticError(message(load))
        # One text, so that Python shows it once.
        warnings.warn(
            f"The loss applies {locate(culprit)}\nAt the current parameters it oscillates too fast "
            f"for this bounded noise: the corrected gradient has no finite variance. {_REMEDY}",
            HeavyTailWarning,
            stacklevel=1,
        )

    limit = 0.5 if random_rule else 1.0
    known = constant_output(
        jax.make_jaxpr(functools.partial(frequency_load, traced))(traced.values)
    )
    if known is not None:
        if float(known) >= limit:
            raise NotAnalyticError(message(float(known)))
        return None
    load = frequency_load(traced, jax.lax.stop_gradient(traced.values))
    return guard(jnp.where(load >= limit, load, 0), report, 1.0), load >= limit
