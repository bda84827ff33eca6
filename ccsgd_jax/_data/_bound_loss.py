"""A loss bound to the layout of its parameters and data, as a static argument of programs."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from ccsgd_jax._compat import all_jaxprs
from ccsgd_jax._continuation import alters_gradient
from ccsgd_jax._correction import NoisyLoss, call_loss
from ccsgd_jax._data._broadcasts import ODD_ROWS, refuse_rows_by_rows
from ccsgd_jax._data._compiled import Compiled, fingerprint
from ccsgd_jax._data._dataset import Arrays, Dataset, Layout
from ccsgd_jax._data._devices import on_host
from ccsgd_jax._numerics import (
    Labels,
    aligned,
    as_parameters,
    axes_of,
    combine,
    in_float64,
    is_array,
    is_float,
    partition,
)


class Carried(NamedTuple):
    """What a loss is given beside its parameters. The key is raw data, which any mesh can hold."""

    state: chex.ArrayTree
    key: chex.Array


class Constants(NamedTuple):
    """The arrays that are neither trained nor split into batches.

    With something `carried`, the loss's first argument is `(params, carried)`.
    """

    of_params: chex.ArrayTree
    of_data: Arrays
    carried: Carried | None = None

    def carrying(self, **parts: Any) -> "Constants":
        """The same, with another `state` or `key` if any are carried."""
        return self._replace(carried=self.carried and self.carried._replace(**parts))


@dataclasses.dataclass(frozen=True)
class BoundLoss:
    """`loss_fn` as a function of the trainable arrays, a batch and the constants.

    Two are equal if they have one layout and trace to one program, derivative rules and closed-over
    values included. So a lambda in a loop is compiled once, and again when a global has changed.

    Attributes:
        settings: the leaves of the parameters that are not arrays.
        identity: the code of the user's functions, and the fingerprints of their traces.
        has_aux: whether `loss_fn` returns a pair, of which the loss is the first.
        convolves: whether the loss holds a convolution.
        true_gradient: whether it is free of `stop_gradient` and of the user's derivative rules.
    """

    loss_fn: Callable[..., Any] = dataclasses.field(compare=False)
    settings: Any = dataclasses.field(compare=False)
    layout: Layout
    mesh: Mesh | None
    has_aux: bool = False
    identity: tuple[Any, ...] = ()
    convolves: bool = False
    true_gradient: bool = True

    def params(self, weights: optax.Params, constants: Constants) -> Any:
        return combine(weights, constants.of_params, self.settings)

    def first_argument(self, weights: optax.Params, constants: Constants) -> Any:
        params = self.params(weights, constants)
        return params if constants.carried is None else (params, constants.carried)

    def outputs(
        self, weights: optax.Params, batch: Arrays, constants: Constants, shifts: Sequence[Any] = ()
    ) -> tuple[jax.Array, Any]:
        """The loss and its aux at the observed inputs, with `shifts` added to the noisy ones."""
        data, first = (
            self.layout.merge(batch, constants.of_data),
            self.first_argument(weights, constants),
        )
        return call_loss(self.loss_fn, first, data.observed(shifts), data.args, self.has_aux)

    def values(self, *arguments: Any) -> jax.Array:
        """The loss of `outputs`, as `loss_fn` returns it."""
        return self.outputs(*arguments)[0]

    def plain(self, *arguments: Any) -> jax.Array:
        """The mean of `values`."""
        values = self.values(*arguments)
        return jnp.mean(values, dtype=jnp.result_type(values, jnp.float32))

    def noisy(self, weights: optax.Params, batch: Arrays, constants: Constants) -> NoisyLoss:
        data = self.layout.merge(batch, constants.of_data)
        return NoisyLoss(self.loss_fn, self.first_argument(weights, constants), data, self.has_aux)

    def partners(self, batch: Arrays, constants: Constants, key: chex.PRNGKey) -> Arrays:
        """A draw of V for each noisy input."""
        laws, inputs, _ = self.layout.merge(batch, constants.of_data)
        return [
            law.sample_partner(jax.random.fold_in(key, position), x, x.dtype)
            for position, (law, x) in enumerate(zip(laws, jax.tree.leaves(inputs), strict=True))
            if law is not None
        ]


def bind_loss(
    loss_fn: Callable[..., Any],
    params: optax.Params,
    data: Dataset,
    rows: int,
    mesh: Mesh | None = None,
    inner: Any = None,
    carried: Carried | None = None,
) -> tuple[BoundLoss, optax.Params, Constants]:
    """The loss on batches of `rows` rows, the trainable part of `params`, and the constants.

    `inner` is the user's function, where `loss_fn` wraps one. With something `carried`, `loss_fn`
    returns a pair.
    """
    params = as_parameters(arranged(params, data))
    # A copy, since a result may hold the parameters as they were given.
    params = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else on_host(x), params)
    weights, rest = partition(params, is_float)
    weights = jax.tree.map(in_float64, weights) if data.float64 else weights
    whole_numbers, settings = partition(rest, is_array)
    loss, constants = (
        BoundLoss(loss_fn, settings, data.layout, mesh, has_aux=carried is not None),
        Constants(whole_numbers, data.shared, carried),
    )
    arguments = weights, data.blank(rows), constants
    if any(data.fragile):
        loss = _in_mixed_precision_if_needed(loss, arguments, data.fragile)
    try:
        traces = [jax.make_jaxpr(loss.outputs)(*arguments)]
    except (TypeError, ValueError) as error:
        whole = jax.tree.leaves(data.layout.shared.unflatten(data.shared).args)
        if shapes := [x.shape for x in whole if x.ndim]:
            error.add_note(
                f"The inputs have {data.size} rows. Arrays with another first axis go whole to "
                f"every batch; here those have the shapes {shapes}."
            )
        raise
    if altered := alters_gradient(traces[0]):
        with contextlib.suppress(ValueError):  # Without a gradient, no rule for one matters.
            traces.append(jax.make_jaxpr(jax.grad(loss.plain))(*arguments))
    names = {eqn.primitive.name for jaxpr in all_jaxprs(traces[0]) for eqn in jaxpr.eqns}
    code = [getattr(f, "__code__", type(f)) for f in (loss_fn, inner)]
    loss = dataclasses.replace(
        loss,
        identity=(*code, *map(fingerprint, traces)),
        convolves="conv_general_dilated" in names,
        true_gradient=not altered,
    )
    # The loss may be written for one size of batch.
    with contextlib.suppress(TypeError, ValueError, IndexError, AssertionError):
        odd = Compiled(BoundLoss.values, loss).trace(weights, data.blank(ODD_ROWS), constants)
        traces = [odd.jaxpr]
    refuse_rows_by_rows(traces[0])
    return loss, weights, constants


def _in_mixed_precision_if_needed(
    loss: BoundLoss, arguments: tuple[Any, ...], fragile: list[bool]
) -> BoundLoss:
    """A model with float32 parts, such as a recurrent cell's state, gets float32 where it can."""

    def narrowed(x: Any) -> Any:
        return x.astype(jnp.float32) if is_array(x) and x.dtype == jnp.float64 else x

    def mixed(params: optax.Params, inputs: chex.ArrayTree, *args: Any) -> Any:
        kept, rest = partition((inputs, args), fragile)
        inputs, args = combine(kept, jax.tree.map(narrowed, rest))
        return loss.loss_fn(jax.tree.map(narrowed, params), inputs, *args)

    for option in (loss, dataclasses.replace(loss, loss_fn=mixed)):
        try:
            jax.eval_shape(option.values, *arguments)
        except TypeError as error:
            if "float64" not in (cause := str(error)):
                raise
        else:
            return option
    raise ValueError(
        "Rounding to float32 would spoil some of the data, but the loss does not take float64. "
        f"Subtract their offset or rescale them, and pass them as float32. JAX said: {cause}"
    )


def arranged(params: optax.Params, data: Dataset) -> Any:
    """`params`, with any that are labelled by a table's columns in the order of those columns."""
    names = data.columns.values()
    return jax.tree.map(
        lambda x: aligned(x, Labels(()), names, "params") if axes_of(x) else x, params
    )
