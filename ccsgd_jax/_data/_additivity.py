"""Whether a function of many rows is made of its values on single rows."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ccsgd_jax._data._bound_loss import BoundLoss, Constants
from ccsgd_jax._data._compiled import Compiled
from ccsgd_jax._data._dataset import Arrays
from ccsgd_jax._data._devices import replicate
from ccsgd_jax._numerics import is_float


class Additivity(NamedTuple):
    """How a batch's loss is made of one term for each row.

    Attributes:
        holds: whether it is their mean or their sum, with or without a penalty.
        summed: whether it is their sum.
        penalised: whether a penalty weighs less on each row as the batch grows.
    """

    holds: bool = True
    summed: bool = False
    penalised: bool = False


def agree(together: Any, alone: Any, size: Any, eps: float = float(np.finfo(float).eps)) -> bool:
    """Whether values from a batch and from fewer rows differ only by rounding, beside `size`."""
    with np.errstate(all="ignore"):
        return not np.any(abs(together - alone) > np.clip(3 * eps**0.5, 1e-6, 3e-2) * size)


def each_row(function: Callable[..., Any]) -> Callable[..., Any]:
    """Map `function` over the rows of its arguments, which it sees as batches of one."""
    return lambda *data: jax.vmap(function)(*jax.tree.map(lambda leaf: leaf[:, None], data))


def on_copies(loss: Callable[[Arrays], jax.Array], batch: Arrays, copies: int) -> jax.Array:
    """The losses of the batch repeated 1, ..., `copies` times."""
    return jnp.stack(
        [loss([jnp.concatenate([x] * k) for x in batch]) for k in range(1, copies + 1)]
    )


def penalty(once: Any, twice: Any, summed: bool) -> Any:
    """The part of a one-row loss that a longer batch counts once, not once for each row."""
    return 2 * once - (twice if summed else 2 * twice)


def find_additivity(
    loss: BoundLoss, weights: optax.Params, batches: Iterable[Arrays], constants: Constants
) -> Additivity | None:
    """Compares the loss of batches with that of their rows. None if it is not finite."""
    survey, found, eps = Compiled(_survey, loss, small=True), [], 0.0
    for batch in batches:
        found.append(survey(weights, batch, constants))
        eps, rows = eps or _precision((weights, batch)), len(batch[0])
    together, mean, size, once, twice = np.array(found, float).T
    if not np.isfinite(together).all():
        return None
    for summed in (False, True):
        excess = penalty(once, twice, summed)
        expected = mean - excess * (1 - 1 / rows)
        if np.isfinite(expected).all() and agree(together / rows**summed, expected, size, eps):
            return Additivity(
                True, summed, bool((abs(excess) > eps ** (2 / 3) * (abs(once) + size)).any())
            )
    return Additivity(holds=False)


def grows_with_copies(
    loss: BoundLoss, weights: optax.Params, batch: Arrays, constants: Constants
) -> bool:
    """Whether a loss whose rows interact is a sum: each copy of the batch adds as much to it."""
    once, twice, thrice = np.array(Compiled(_copies, loss)(weights, batch, constants), float)
    grows = not agree(twice, once, abs(once), _precision((weights, batch)))
    return grows and bool(abs(thrice - 2 * twice + once) < abs(twice - once) / 10)


def _survey(loss: BoundLoss, weights: optax.Params, batch: Arrays, constants: Constants) -> Any:
    def plain(rows: Arrays) -> jax.Array:
        return loss.plain(weights, rows, constants)

    singles, first = each_row(plain)(batch), on_copies(plain, [x[:1] for x in batch], 2)
    return replicate(
        jnp.hstack([plain(batch), singles.mean(), abs(singles).mean(), first]), loss.mesh
    )


def _copies(loss: BoundLoss, weights: optax.Params, batch: Arrays, constants: Constants) -> Any:
    return replicate(on_copies(lambda x: loss.plain(weights, x, constants), batch, 3), loss.mesh)


def _precision(tree: chex.ArrayTree) -> float:
    dtypes = [jax.dtypes.canonicalize_dtype(x.dtype) for x in jax.tree.leaves(tree) if is_float(x)]
    return max(float(jnp.finfo(dtype).eps) for dtype in [jnp.result_type(float), *dtypes])
