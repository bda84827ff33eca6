"""The corrected gradient as an Optax transformation, and its running diagnostics."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax

from ccsgd_jax._continuation import GrowthControl
from ccsgd_jax._correction import (
    SAME_STEP,
    Estimate,
    NoisyLoss,
    check_options,
    estimate,
    guard_incoming,
    read_batch,
    require_first_in_chain,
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


class CorrectionState(NamedTuple):
    """The state of `complex_correction`: plain arrays, which any checkpoint format can hold.

    Attributes:
        key: the two words of the random key.
        count: the steps taken, modulo 2³².
        loss: the running mean of the corrected loss, over finite steps.
        controlled: the running share of steps at which growth control acted.
        exact: whether every step so far was unbiased.
        nonfinite: how many steps had a loss or a gradient that was not finite.
        heavy_tailed: how many steps had an infinite variance.
    """

    key: jax.Array
    count: jax.Array  # type: ignore[assignment]
    loss: jax.Array
    controlled: jax.Array
    exact: jax.Array
    nonfinite: jax.Array
    heavy_tailed: jax.Array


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

        def objective(trainable: optax.Params) -> tuple[jax.Array, Estimate]:
            result = estimate(traced_at(trainable), rule, growth, step_key)
            return result.loss, result

        def plain_objective(trainable: optax.Params) -> tuple[jax.Array, float]:
            traced = traced_at(trainable)
            return traced.plain_loss(), traced.program.rounding

        gradients, result = jax.grad(objective, has_aux=True)(trainable)
        if jax.tree.leaves(updates):  # flax.nnx turns None into an empty State
            plain, precision = jax.grad(plain_objective, has_aux=True)(trainable)
            gradients = guard_incoming(gradients, updates, plain, precision, axes)
        elif updates is not SAME_STEP:
            require_first_in_chain()
        readings = result.loss, result.controlled, result.heavy_tailed
        gradients, readings = _device_mean((gradients, readings), axes)
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x) if is_array(x) else None, fixed)
        return combine(gradients, zeros), _advance(state, gradients, result.exact, *readings)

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
    """

    steps: jax.Array
    loss: jax.Array
    exact: jax.Array
    controlled: jax.Array
    nonfinite: jax.Array
    heavy_tailed: jax.Array

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!s}" for name, value in self._asdict().items())


def diagnostics(state: optax.OptState) -> Diagnostics:
    """Reads the diagnostics from the state of an optimiser that holds `complex_correction`.

    It computes nothing, and works under jit.

    Examples:
        >>> import optax
        >>> import ccsgd_jax as ccsgd
        >>> opt = optax.chain(ccsgd.complex_correction(0.25), optax.sgd(0.1))
        >>> print(ccsgd.diagnostics(opt.init(1.0)))
        steps=0, loss=0.0, exact=True, controlled=0.0, nonfinite=0, heavy_tailed=0
    """
    part = find_state(
        state,
        CorrectionState,
        "This state holds no complex_correction. Pass the state of a chain that starts with it.",
    )
    return Diagnostics(
        part.count, part.loss, part.exact, part.controlled, part.nonfinite, part.heavy_tailed
    )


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
    state: CorrectionState,
    gradients: chex.ArrayTree,
    exact: bool,
    loss: Any,
    controlled: Any,
    heavy: Any,
) -> CorrectionState:
    loss = lax.stop_gradient(loss).astype(jnp.float32)
    watched = map(_watched, jax.tree.leaves(gradients))
    finite = jnp.isfinite(sum((jnp.sum(part.real, dtype=jnp.float32) for part in watched), loss))
    share = 1 / jnp.clip(state.count - state.nonfinite + 1, 1, _MEMORY).astype(jnp.float32)

    def follow(mean: jax.Array, value: Any) -> jax.Array:
        return jnp.where(finite, mean + share * (value - mean), mean)

    return CorrectionState(
        key=state.key,
        count=state.count + 1,
        loss=follow(state.loss, loss),
        controlled=follow(state.controlled, controlled > 0),
        exact=state.exact & exact,
        nonfinite=state.nonfinite + ~finite,
        heavy_tailed=state.heavy_tailed + (heavy > 0),
    )
