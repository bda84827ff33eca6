"""Checks that a loss oscillates slowly enough for partners with exponential tails."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ccsgd_jax._continuation import Mode, NotAnalyticError, constant_output, locate
from ccsgd_jax._correction._noisy_loss import NoisyLoss
from ccsgd_jax._correction._tracing import Source
from ccsgd_jax._numerics import when_positive

# Multiplications in one batch of probes.
_PROBE_WORK = 2**22
_REMEDY = (
    "Lower the frequency (a square doubles it), or pass growth=ccsgd.GrowthControl() for a "
    "bounded, approximate correction."
)


class HeavyTailWarning(RuntimeWarning):
    """The corrected gradient has the right mean but an infinite variance."""


def _frequency(
    problem: NoisyLoss, values: list[jax.Array], source: Source, column: jax.Array
) -> jax.Array | None:
    """The loss's highest frequency in the variable `column`, which may differ by row."""
    mode, component = Mode(probes_frequency=True), source.component
    width = math.prod(component.shape) // problem.rows
    probe = jax.nn.one_hot(jnp.broadcast_to(column, problem.rows), width, dtype=problem.space.dtype)
    operands: list[Any] = [
        mode.pair(value) if node.dependence else value
        for node, value in zip(problem.program.inputs, values, strict=True)
    ]
    probed = operands[source.position]
    offset = component.spread(probe.reshape(component.shape)).astype(probed.re.dtype)
    operands[source.position] = probed._replace(im=probed.im + offset)
    return mode.pair(problem.program(mode, operands)[0]).gauge


def _highest(problem: NoisyLoss, frequency: Callable[..., Any], columns: jax.Array) -> jax.Array:
    together = max(1, int(_PROBE_WORK // problem.program.work))
    # Without a loop, what does not depend on the parameters is known at trace time.
    if len(columns) <= together:
        return jax.vmap(frequency)(columns).max()
    return jax.lax.map(frequency, columns, batch_size=together).max()


def _source_load(
    problem: NoisyLoss, values: list[jax.Array], source: Source, key: jax.Array
) -> jax.Array:
    frequency = functools.partial(_frequency, problem, values, source)
    rate, rows = source.component.standard.tail_rate, problem.rows
    width = math.prod(source.component.shape) // rows

    def every_entry() -> jax.Array:
        return _highest(problem, frequency, jnp.arange(width)) / rate

    if rows == 1 or width * problem.program.work <= _PROBE_WORK:
        return every_entry()
    # Rows mostly share their frequencies, so each screens different columns, new at each step.
    slots = jnp.arange(math.ceil(width / rows) * rows).reshape(-1, rows)
    screened = _highest(problem, frequency, (slots + jax.random.randint(key, (), 0, width)) % width)
    return jax.lax.cond(screened >= rate / 2, every_entry, lambda: screened / rate)


def frequency_load(problem: NoisyLoss, values: list[jax.Array], key: jax.Array) -> jax.Array:
    """The loss's highest frequency in any noise variable, as a share of the partner's tail rate."""
    bounded = [s for s in problem.sources if math.isfinite(s.component.standard.tail_rate)]
    return jnp.stack([_source_load(problem, values, source, key) for source in bounded]).max()


def check_tails(
    problem: NoisyLoss, random_rule: bool, key: jax.Array
) -> tuple[jax.Array, jax.Array] | None:
    """Refuses, fails or warns where the correction has no mean or no variance.

    Returns None if there is nothing to watch while running; otherwise a zero to add to the loss,
    and whether the variance is infinite.
    """
    rates = [source.component.standard.tail_rate for source in problem.sources]
    if not problem.dependence.oscillates or all(map(math.isinf, rates)):
        return None
    culprit = problem.dependence.culprit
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
        jax.make_jaxpr(functools.partial(frequency_load, problem))(problem.values, key)
    )
    if known is not None:
        if float(known) >= limit:
            raise NotAnalyticError(message(float(known)))
        return None
    load = frequency_load(problem, jax.lax.stop_gradient(problem.values), key)
    return when_positive(jnp.where(load >= limit, load, 0), report), load >= limit
