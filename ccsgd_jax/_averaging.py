"""Averages of the iterates, as Optax transformations that leave the updates as they are."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from ccsgd_jax._numerics import (
    find_state,
    is_array,
    is_float,
    is_none,
    links_after,
    require_non_negative,
)
from ccsgd_jax._running import Running, add, move_towards, start_at


class AverageState(NamedTuple):
    """The state of `polyak_average` and of `step_weighted_average`.

    Attributes:
        steps: the number of updates, for schedules. Like Optax's, it stops at 2³¹ − 1.
        total: the number of updates, or the sum of their step sizes. It does not stop.
        average: the averaged parameters.
    """

    steps: jax.Array
    total: Running
    average: Running


def polyak_average(power: ArrayLike = 1.0) -> optax.GradientTransformation:
    """Averages the iterates θ_1, ..., θ_t, by default with weights proportional to time.

    The update is θ̄_t = θ̄_{t−1} + (θ_t − θ̄_{t−1})·(power + 1)/(t + power). It works with any
    optimiser and goes last in the chain. Read the average with `averaged_params`.

    Args:
        power: θ_s has a weight that grows as s^power. The default forgets the start, for 4/3 of
            the least asymptotic variance. 0 is the plain Polyak-Ruppert average.

    Examples:
        >>> import ccsgd_jax as ccsgd, optax
        >>> optimizer = optax.chain(optax.sgd(1.0), ccsgd.polyak_average())
        >>> params = 0.0
        >>> state = optimizer.init(params)
        >>> for _ in range(4):  # the iterates are 1, 2, 3, 4
        ...     updates, state = optimizer.update(-1.0, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(f"{ccsgd.averaged_params(state):.3f}")  # (1 + 4 + 9 + 16) / 10
        3.000
    """
    require_non_negative(power=power)

    def update(
        updates: optax.Updates, state: AverageState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, AverageState]:
        _require_params(params, "polyak_average")
        total = add(state.total, 1.0)
        iterate = _where_kept(_moved, state, params, updates)
        average = move_towards(state.average, iterate, newest_share(total.value, power))
        return updates, AverageState(optax.safe_increment(state.steps), total, average)

    return optax.GradientTransformation(start_average, update)


def step_weighted_average(schedule: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """Averages the points where gradients were taken: θ̄_t = Σ η_s θ_{s−1} / Σ η_s, s = 1..t.

    This is the average of which `bounds.sgd_gap` and `bounds.smooth_convex_gap` speak. It goes
    last in the chain. Read it with `averaged_params`.

    Args:
        schedule: the optimiser's own schedule or constant step; η_s is `schedule(s − 1)`.

    Examples:
        >>> import ccsgd_jax as ccsgd, jax.numpy as jnp, optax
        >>> schedule = ccsgd.schedules.inverse_time(1.0)
        >>> optimizer = optax.chain(optax.sgd(schedule), ccsgd.step_weighted_average(schedule))
        >>> params = 0.0
        >>> state = optimizer.init(params)
        >>> for _ in range(2):
        ...     updates, state = optimizer.update(jnp.array(-3.0), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(f"{ccsgd.averaged_params(state):.3f}")  # (1·0 + ½·3) / (1 + ½)
        1.000
    """
    if not callable(schedule):
        require_non_negative(schedule=schedule)

    def update(
        updates: optax.Updates, state: AverageState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, AverageState]:
        _require_params(params, "step_weighted_average")
        step = schedule(state.steps) if callable(schedule) else schedule
        total = add(state.total, step)
        # A warm-up may begin with steps of 0.
        share = step / jnp.where(total.value == 0, 1, total.value)
        average = move_towards(state.average, _where_kept(lambda x: x, state, params), share)
        return updates, AverageState(optax.safe_increment(state.steps), total, average)

    return optax.GradientTransformation(start_average, update)


def averaged_params(state: optax.OptState) -> optax.Params:
    """The average kept by `polyak_average` or `step_weighted_average`, which show an example.

    Args:
        state: the state of the whole optimiser, or any part of it that holds the average.

    Returns:
        A pytree like the parameters. Before the first update it is the initial parameters.
        Integer arrays and keys have their latest values. Leaves that are not arrays, such as an
        Equinox model's activations, are None; `equinox.combine(average, model)` restores them.
    """
    part = find_state(
        state,
        AverageState,
        "The optimiser keeps no average. Put ccsgd.polyak_average() last in its optax.chain, and "
        "pass the optimiser's state here.",
    )
    if not all(isinstance(link, AverageState) for link in links_after(state, part)):
        raise ValueError(
            "The average is followed by other transformations, so it did not see the updates that "
            "were applied. Put it last in the optax.chain."
        )
    return part.average.value


def newest_share(t: ArrayLike, power: ArrayLike) -> jax.Array:
    """The weight of term t in a mean of t terms whose weights grow as s^power."""
    return jnp.divide(power + 1, t + power)


def start_average(params: optax.Params) -> AverageState:
    numbers = jax.tree.map(
        lambda x: x if is_array(x) or isinstance(x, float | complex | np.inexact) else None, params
    )
    return AverageState(jnp.zeros((), jnp.int32), start_at(0.0), start_at(numbers))


def _where_kept(function: Callable[..., Any], state: AverageState, *trees: Any) -> optax.Params:
    """`function` of the leaves that the average holds, since `params` may be a whole model."""
    return jax.tree.map(
        lambda kept, *leaves: None if kept is None else function(*leaves),
        state.average.value,
        *trees,
        is_leaf=is_none,
    )


@jax.numpy_dtype_promotion("standard")
def _moved(leaf: ArrayLike, update: ArrayLike | None) -> optax.Params:
    fixed = update is None or not is_float(jnp.asarray(leaf))
    return leaf if fixed else optax.apply_updates(leaf, update)


def _require_params(params: optax.Params | None, name: str) -> None:
    if params is None:
        raise ValueError(f"{name} needs the parameters. Call update(updates, state, params).")
