"""Check that a loss adds up over rows, which the sandwich and the chunks both rely on."""

import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np

from ccsgd_jax._data import replicate
from ccsgd_jax._inference._solver._chunked import Chunk, Rows, chunk_size
from ccsgd_jax._inference._solver._objective import Objective, compiled, each_row

_REMEDY = (
    "Write it as a mean or a sum of one term for each row, plus any penalty, or return those terms "
    "(for a weighted mean, weight × term). Pass every array that has one entry for each row in "
    "`inputs` or `args`, and do not close over it."
)


class Reduction(NamedTuple):
    """Whether a loss sums its rows instead of averaging, and adds a penalty to the sum."""

    summed: bool = False
    penalised: bool = False


def find_reduction(
    objective: Objective, rows: Rows, theta: np.ndarray, chunks: int | None = None
) -> Reduction | None:
    """Compare the loss of batches with that of their rows. None if it is not finite at `theta`."""
    size = chunk_size(len(theta) + rows.width)
    try:
        surveys = [
            _survey(objective, theta, chunk)
            for _, chunk in itertools.islice(rows.chunks(size), chunks)
        ]
    except (TypeError, ValueError) as error:
        raise ValueError(f"The loss fails on a subset of the rows ({error}). {_REMEDY}") from error
    batch, mean, magnitude, twice, once = np.array(surveys).T
    if not np.isfinite(batch).all():
        return None
    length = size * (1 if rows.mesh is None else rows.mesh.size)
    for summed in (False, True):
        excess = 2 * once - (twice if summed else 2 * twice)
        gap = batch / (length if summed else 1) - (mean - excess * (1 - 1 / length))
        if (np.abs(gap) <= 1e-6 * magnitude).all():
            return Reduction(summed, bool((np.abs(excess) > 1e-11 * np.abs(once)).any()))
    raise ValueError(
        "The rows of this loss interact: its value on a batch is neither the mean nor the sum of "
        f"its values on single rows. {_REMEDY}"
    )


@functools.partial(compiled, static_argnums=(0,))
def _survey(objective: Objective, theta: jax.Array, chunk: Chunk) -> jax.Array:
    def plain(by_row: list[jax.Array]) -> jax.Array:
        return objective.plain(theta, by_row, chunk.shared)

    singles = each_row(plain)(chunk.by_row)
    twice = plain([jax.numpy.concatenate([leaf[:1]] * 2) for leaf in chunk.by_row])
    parts = [plain(chunk.by_row), singles.mean(), abs(singles).mean(), twice, singles[0]]
    return replicate(jax.numpy.stack(parts), objective.mesh)
