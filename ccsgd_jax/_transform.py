"""The corrected gradient as an Optax transformation, and its running diagnostics."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ccsgd_jax._continuation import GrowthControl
from ccsgd_jax._correction import (
    SAME_STEP,
    History,
    NoisyLoss,
    check_options,
    estimate,
    guard_incoming,
    headroom,
    read_batch,
    require_first_in_chain,
    require_outside,
    warn_if_pending,
    warn_once,
)
from ccsgd_jax._numerics import (
    as_key,
    as_parameters,
    combine,
    find_state,
    from_words,
    is_array,
    is_float,
    partition,
)
from ccsgd_jax.noise import as_laws
from ccsgd_jax.rules import Rule

# The running means weigh about this many of the latest steps.
_MEMORY = 100
# A pass over a larger matrix would be a noticeable share of a step.
_WATCHED_IN_FULL = 4096
# `CorrectionState.heavy_tailed` holds a share if its top bit is set, in steps of 1 / _WHOLE.
_IS_SHARE, _WHOLE = np.uint32(2**31), 2**30


class CorrectionState(NamedTuple):
    """The state of `complex_correction`: plain arrays, which any checkpoint format can hold.

    A new field would make stored states unreadable, so two fields have a second use in the runs
    that have no need of their first. Read them with `diagnostics`.

    Attributes:
        key: the two words of the random key.
        count: the steps taken, modulo 2³².
        loss: the running mean of the corrected loss, over finite steps.
        controlled: the running share of steps at which growth control acted. While the run is
            `exact`, the running headroom of the loss over its floor instead.
        exact: whether every step so far was unbiased.
        nonfinite: how many steps had a loss or a gradient that was not finite.
        heavy_tailed: how many steps had an infinite variance. Under growth control, which does not
            count them, the running share of the correction that was withheld instead.
    """

    key: jax.Array
    count: jax.Array  # type: ignore[assignment]
    loss: jax.Array
    controlled: jax.Array
    exact: jax.Array
    nonfinite: jax.Array
    heavy_tailed: jax.Array


class _Readings(NamedTuple):
    """What one step adds to the state. None marks a reading that this run does not take."""

    loss: Any
    controlled: Any
    heavy_tailed: Any
    applied: Any
    headroom: Any


def complex_correction(
    omega: Any,
    *,
    loss_fn: Callable[..., Any] | None = None,
    key: int | chex.PRNGKey = 0,
    rule: Rule | None = None,
    growth: GrowthControl | None = None,
    axis_name: Hashable | Sequence[Hashable] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Emits the corrected gradient Re ∇ℓ(θ; W + iV), whose mean is the clean-input gradient.

    It goes first in a chain, and takes the gradient itself:
    `update(None, state, params, loss_fn=, inputs=, args=, omega=)`. `args` is a tuple of further
    arguments, and `omega` overrides the noise for one batch. Gradients may be passed in place of
    None, but they must be the plain gradients of `loss_fn`, since they are replaced.

    Args:
        omega: the error on `inputs`: a variance, a vector of variances or a covariance matrix
            over the last axis, a law from `ccsgd.noise`, or a pytree prefix of these with `None`
            for clean leaves.
        loss_fn: `loss_fn(params, inputs, *args)`, unless it is given to `update`. It returns a
            scalar for the batch, or one value for each row.
        key: a seed or a JAX key, for V.
        rule: how the mean over V is taken. By default an unbiased rule is chosen.
        growth: a `GrowthControl`, to accept an approximate correction.
        axis_name: the axes of `pmap` or `shard_map` that split the batch. The gradient is
            averaged over them. `()` says that each device trains a model of its own.

    Raises:
        NotAnalyticError: when `update` is traced, if the loss cannot be corrected as asked.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import ccsgd_jax as ccsgd
        >>> def loss_fn(slope, x, y):
        ...     return optax.l2_loss(slope * x, y)
        >>> opt = optax.chain(ccsgd.complex_correction(0.25, loss_fn=loss_fn), optax.sgd(1.0))
        >>> slope, w, y = jnp.array(1.0), jnp.array([1.0]), jnp.array([1.0])
        >>> updates, state = opt.update(None, opt.init(slope), slope, inputs=w, args=(y,))
        >>> print(updates)  # The plain gradient is 0: noise has flattened the slope.
        0.25
    """
    check_options(rule, growth)
    laws, default_loss = as_laws(omega), loss_fn
    names = axis_name if isinstance(axis_name, tuple | list) else [axis_name]
    axes = () if axis_name is None else tuple(names)

    def init(params: optax.Params) -> CorrectionState:
        require_outside(optax.MultiSteps)  # Its update would fail before it came to ours.
        return CorrectionState(
            key=jax.random.key_data(jax.random.fold_in(as_key(key), 0)),
            count=jnp.zeros((), jnp.uint32),
            loss=jnp.zeros((), jnp.float32),
            controlled=jnp.zeros((), jnp.float32),
            exact=jnp.ones((), bool),
            nonfinite=jnp.zeros((), jnp.uint32),
            heavy_tailed=jnp.zeros((), jnp.uint32),
        )

    def update(
        updates: optax.Updates | None,
        state: CorrectionState,
        params: optax.Params | None = None,
        *,
        loss_fn: Callable[..., Any] | None = None,
        inputs: chex.ArrayTree = None,
        args: Sequence[Any] = (),
        omega: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, CorrectionState]:
        loss_fn = default_loss if loss_fn is None else loss_fn
        _check_call(params, loss_fn, inputs, axis_name)
        assert loss_fn is not None
        require_outside(optax.apply_if_finite)
        # The generator gives unrelated streams for different keys, so the count needs no hashing.
        step_key = from_words(state.key + jnp.array([0, 1], jnp.uint32) * state.count)
        if axes:
            step_key = jax.random.fold_in(step_key, lax.axis_index(axes))
        trainable, fixed = partition(as_parameters(params), is_float)
        if not jax.tree.leaves(trainable):
            raise ValueError("params holds no floating-point array. Write 0.0 for 0, and so on.")
        batch = read_batch(laws if omega is None else omega, inputs, args)
        # A replicated parameter's gradient would be summed over devices before the mean.
        trainable, varying = jax.tree.map(
            lambda x: _varying(x, axes) if is_array(x) else x, (trainable, batch.inputs)
        )

        def traced_at(trainable: optax.Params) -> NoisyLoss:
            return NoisyLoss(loss_fn, combine(trainable, fixed), batch._replace(inputs=varying))

        def objective(trainable: optax.Params) -> tuple[jax.Array, tuple[bool, int, _Readings]]:
            traced = traced_at(trainable)
            result = estimate(traced, rule, growth, step_key, _history(state))
            readings = _Readings(
                loss=result.loss if result.unblended is None else result.unblended,
                controlled=result.controlled,
                heavy_tailed=result.heavy_tailed,
                applied=None if growth is None or not growth.gives_way else result.applied,
                headroom=headroom(traced, result.loss) if result.exact else None,
            )
            return result.loss, (result.exact, traced.batch_size, readings)

        def plain_objective(trainable: optax.Params) -> tuple[jax.Array, float]:
            traced = traced_at(trainable)
            return traced.plain_loss(), traced.program.rounding

        gradients, (exact, rows, readings) = jax.grad(objective, has_aux=True)(trainable)
        if jax.tree.leaves(updates):  # flax.nnx turns None into an empty State
            plain, precision = jax.grad(plain_objective, has_aux=True)(trainable)
            gradients = guard_incoming(gradients, updates, plain, precision, axes)
        elif updates is not SAME_STEP:
            require_first_in_chain()
        gradients, readings = _device_mean((gradients, readings), axes)
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x) if is_array(x) else None, fixed)
        return combine(gradients, zeros), _advance(state, gradients, exact, rows, readings)

    return optax.GradientTransformationExtraArgs(init, update)


class Diagnostics(NamedTuple):
    """What `complex_correction` has seen. Running means weigh about the latest 100 steps.

    Attributes:
        steps: how many updates were made.
        loss: the running corrected loss, without the penalty of growth control.
        exact: whether every step was unbiased for the clean gradient.
        controlled: the running share of steps at which some unit was over the cap.
        nonfinite: how many steps had a loss or a gradient that was not finite.
        heavy_tailed: how many steps oscillated too fast for bounded noise to give a variance.
        applied: the running share of the correction that was applied. It is 1 unless growth
            control gave way, and at 0 training is naive.
    """

    steps: jax.Array
    loss: jax.Array
    exact: jax.Array
    controlled: jax.Array
    nonfinite: jax.Array
    heavy_tailed: jax.Array
    applied: jax.Array

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!s}" for name, value in self._asdict().items())


def diagnostics(state: optax.OptState) -> Diagnostics:
    """Reads the diagnostics from the state of an optimiser that holds `complex_correction`.

    It works under jit.

    Examples:
        >>> import optax
        >>> import ccsgd_jax as ccsgd
        >>> opt = optax.chain(ccsgd.complex_correction(0.25), optax.sgd(0.1))
        >>> print(ccsgd.diagnostics(opt.init(1.0)))
        steps=0, loss=0.0, exact=True, controlled=0.0, nonfinite=0, heavy_tailed=0, applied=1.0
    """
    part = find_state(
        state,
        CorrectionState,
        "This state holds no complex_correction. Pass the state of a chain that starts with it.",
    )
    warn_if_pending(part.controlled, part.count)
    return Diagnostics(
        steps=part.count,
        loss=part.loss,
        exact=part.exact,
        controlled=_controlled(part),
        nonfinite=part.nonfinite,
        heavy_tailed=_heavy_tailed(part),
        applied=1 - _withheld(part),
    )


def _controlled(state: CorrectionState) -> jax.Array:
    return jnp.where(state.exact, 0, state.controlled)


def _heavy_tailed(state: CorrectionState) -> jax.Array:
    return jnp.where(state.heavy_tailed < _IS_SHARE, state.heavy_tailed, 0)


def _withheld(state: CorrectionState) -> jax.Array:
    return (jnp.maximum(state.heavy_tailed, _IS_SHARE) - _IS_SHARE).astype(jnp.float32) / _WHOLE


def _history(state: CorrectionState) -> History:
    return History(state.loss, _withheld(state), state.count.astype(jnp.float32))


def _check_call(params: optax.Params, loss_fn: Any, inputs: chex.ArrayTree, axis_name: Any) -> None:
    for name, value in {"params": params, "loss_fn": loss_fn, "inputs": inputs}.items():
        if value is None:
            raise ValueError(
                f"complex_correction takes the gradient itself, and was given no `{name}`. Call "
                "opt.update(None, state, params, loss_fn=loss_fn, inputs=w, args=(y,)). Where "
                "arguments cannot be passed, as in TrainState, use corrected_loss instead."
            )
    masked = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    if any(isinstance(node, optax.MaskedNode) for node in masked):
        raise ValueError(
            "complex_correction needs all the parameters, but optax.partition or optax.masked hid "
            "some. Put it first: optax.chain(complex_correction(omega), optax.partition(...))."
        )
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if manual and axis_name is None:
        raise ValueError(
            f"This update runs inside pmap or shard_map, over the axes {manual}, so replicas would "
            "drift apart. Give complex_correction the axis_name that splits the batch, or "
            "axis_name=() if each device trains its own model."
        )


def _varying(x: Any, axes: tuple[Hashable, ...]) -> Any:
    """x, typed as differing along those of `axes` that belong to a device mesh."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    known = jax.typeof(x).manual_axis_type.varying
    missing = tuple(axis for axis in axes if axis in manual and axis not in known)
    return lax.pcast(x, missing, to="varying") if missing else x


def _device_mean(tree: chex.ArrayTree, axes: tuple[Hashable, ...]) -> Any:
    if not axes:
        return tree
    return lax.pmean(jax.tree.map(lambda x: _varying(jnp.asarray(x) * 1.0, axes), tree), axes)


def _watched(gradient: jax.Array) -> jax.Array:
    """The entries to test. A bad cotangent spoils whole columns, and a bad activation the loss."""
    large = gradient.ndim > 1 and gradient.size > _WATCHED_IN_FULL
    return gradient[0] if large and not any(jax.typeof(gradient).sharding.spec) else gradient


@jax.numpy_dtype_promotion("standard")
def _advance(
    state: CorrectionState, gradients: chex.ArrayTree, exact: bool, rows: int, readings: _Readings
) -> CorrectionState:
    loss = lax.stop_gradient(readings.loss).astype(jnp.float32)
    watched = map(_watched, jax.tree.leaves(gradients))
    finite = jnp.isfinite(sum((jnp.sum(part.real, dtype=jnp.float32) for part in watched), loss))
    share = 1 / jnp.clip(state.count - state.nonfinite + 1, 1, _MEMORY).astype(jnp.float32)

    def follow(mean: jax.Array, value: Any) -> jax.Array:
        return jnp.where(finite, mean + share * (value - mean), mean)

    controlled = follow(_controlled(state), readings.controlled > 0)
    if readings.headroom is not None:
        running = jnp.where(state.exact, follow(state.controlled, readings.headroom), 0)
        if rows > 1:  # A call to the host makes a loop over single rows many times slower.
            running = warn_once(state.controlled, running, state.count)
        controlled = jnp.where(state.exact, running, controlled)
    heavy_tailed = _heavy_tailed(state) + (readings.heavy_tailed > 0)
    if readings.applied is not None:
        withheld = follow(_withheld(state), 1 - jnp.float32(readings.applied))
        heavy_tailed = _IS_SHARE + (_WHOLE * withheld).astype(jnp.uint32)
    return CorrectionState(
        key=state.key,
        count=state.count + 1,
        loss=follow(state.loss, loss),
        controlled=controlled,
        exact=state.exact & exact,
        nonfinite=state.nonfinite + ~finite,
        heavy_tailed=heavy_tailed,
    )
