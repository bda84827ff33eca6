"""Each row's own term of a loss, also where the loss returns only their mean or their sum."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ccsgd_jax._continuation import Dependence, Mode, Program, continuation
from ccsgd_jax._data._bound_loss import BoundLoss, Constants
from ccsgd_jax._data._dataset import Arrays


def row_losses(
    loss: BoundLoss, weights: optax.Params, batch: Arrays, constants: Constants, shifts: Arrays
) -> jax.Array | None:
    """One value for each row, without any penalty; None if the loss is no sum over its rows."""
    rows = len(batch[0])
    jaxpr = jax.make_jaxpr(lambda shifts: loss.values(weights, batch, constants, shifts))(shifts)
    if (shape := jaxpr.out_avals[0].shape)[:1] == (rows,) or rows == 1:
        values = loss.values(weights, batch, constants, shifts)
        return values.reshape(rows, -1).mean(1, dtype=jnp.float32)
    program = continuation(jaxpr, [Dependence()] * len(shifts))
    sums = [step for step in program.steps if _sums_rows(step, rows)]
    if shape or not sums:
        return None
    totals = [step.outputs[0] for step in sums]
    found = program.only([step.inputs[0] for step in sums] + totals)(Mode(), shifts)
    rest = Program([*program.inputs, *totals], program.outputs, program.steps, effects=False)
    slopes = jax.grad(lambda at: rest(Mode(), [*shifts, *at])[0])(found[len(sums) :])
    terms = (
        slope * part.reshape(rows, -1).sum(1, dtype=jnp.float32)
        for slope, part in zip(slopes, found, strict=False)
    )
    # The slope is 1 in a sum, and 1 / rows or less in a mean.
    is_sum = abs(jnp.stack(slopes)).max() > rows**-0.5
    return sum(terms) * jnp.where(is_sum, 1, rows)


def _sums_rows(step: Any, rows: int) -> bool:
    if step.name != "reduce_sum" or not step.inputs[0].dependence:
        return False
    before, after = step.inputs[0].aval, step.outputs[0].aval
    return (
        before.shape[:1] == (rows,)
        and not after.shape
        and jnp.issubdtype(after.dtype, jnp.floating)
    )
