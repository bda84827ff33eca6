"""Checks that a loss oscillates slowly enough for partners with exponential tails."""

import math
import warnings

import jax
import jax.numpy as jnp

from ccsgd_jax._continuation import Mode, NotAnalyticError, constant_output, locate
from ccsgd_jax._problem import Problem
from ccsgd_jax._runtime import when_positive

# Multiplications in one batch of probes.
_PROBE_WORK = 2**24
_REMEDY = (
    "Lower the frequency (a square doubles it), or pass growth=ccsgd.GrowthControl() for a "
    "bounded, approximate correction."
)


class HeavyTailWarning(RuntimeWarning):
    """The corrected gradient has the right mean but an infinite variance."""


def _load(problem: Problem, values: list[jax.Array]) -> jax.Array:
    """The loss's highest frequency in any noise variable, as a share of the partner's tail rate."""
    mode, loads = Mode(probes_frequency=True), []
    for source in problem.sources:
        component, x = source.component, values[source.position]
        if math.isinf(component.unit.tail_rate):
            continue
        width = math.prod(component.shape) // problem.rows

        def frequency(column: jax.Array, source=source, x=x, width=width) -> jax.Array:  # type: ignore[no-untyped-def]
            probe = jnp.tile(jax.nn.one_hot(column, width, dtype=problem.space.dtype), problem.rows)
            offset = source.component.spread(probe.reshape(source.component.shape))
            operands = [
                mode.pair(value) if node.trait else value
                for node, value in zip(problem.program.inputs, values, strict=True)
            ]
            operands[source.position] = operands[source.position]._replace(
                im=offset.astype(x.dtype)
            )
            return mode.pair(problem.program(mode, operands)[0]).gauge

        columns, together = jnp.arange(width), max(1, int(_PROBE_WORK // problem.program.work))
        if width <= together:
            frequencies = jax.vmap(frequency)(columns)
        else:
            frequencies = jax.lax.map(frequency, columns, batch_size=together)
        loads.append(frequencies.max() / component.unit.tail_rate)
    return jnp.stack(loads).max()


def check_tails(problem: Problem, random_rule: bool) -> tuple[jax.Array, jax.Array] | None:
    """Refuses, fails or warns where the correction has no mean or no variance.

    Returns None if there is nothing to watch while running; otherwise a zero to add to the loss,
    and whether the variance is infinite.
    """
    rates = [source.component.unit.tail_rate for source in problem.sources]
    if not problem.trait.oscillates or all(map(math.isinf, rates)):
        return None
    culprit = problem.trait.culprit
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
    known = constant_output(jax.make_jaxpr(lambda values: _load(problem, values))(problem.values))
    if known is not None:
        if float(known) >= limit:
            raise NotAnalyticError(message(float(known)))
        return None
    load = _load(problem, jax.lax.stop_gradient(problem.values))
    return when_positive(jnp.where(load >= limit, load, 0), report), load >= limit
