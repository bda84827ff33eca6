"""`train`: its arguments, their checks and its result."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import chex
import jax
import numpy as np
import optax
from jax.sharding import Mesh
from tqdm.auto import tqdm

from ccsgd_jax._correction import check_options, refuse_dropped_updates
from ccsgd_jax._data import (
    BoundLoss,
    Carried,
    Compiled,
    Constants,
    Dataset,
    arranged,
    bind_loss,
    in_precision,
    mesh_of_rows,
    on_host,
    on_mesh,
    place,
)
from ccsgd_jax._numerics import (
    as_parameters,
    column_names,
    generator,
    in_columns,
    is_float,
    partition,
    require_count,
    require_probability,
)
from ccsgd_jax._train._feeds import Feed, Finite, Stream
from ccsgd_jax._train._judge import Judge
from ccsgd_jax._train._report import Reporter
from ccsgd_jax._train._result import Check, TrainResult
from ccsgd_jax._train._runs import Trainer
from ccsgd_jax._train._search import search
from ccsgd_jax._train._selection import ENOUGH_ROWS
from ccsgd_jax._train._steps import Iterate, Stepper
from ccsgd_jax._train._store import Store
from ccsgd_jax._train._user_loss import NNX_REMEDY, UserLoss
from ccsgd_jax.rules import Rule

_BATCH_SIZE, _HELD_OUT_SHARE = 64, 0.1
_HASHED_AT_ONCE = 2**22


def train(
    loss_fn: Callable[..., Any],
    params: optax.Params,
    inputs: chex.ArrayTree,
    args: tuple[Any, ...] = (),
    *,
    omega: Any,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None = None,
    key: int | chex.PRNGKey = 0,
    validation: Any = None,
    replace: bool = False,
    rule: Rule | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
    state: chex.ArrayTree = None,
    has_aux: bool = False,
    callback: Callable[[Check], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> TrainResult:
    """Trains on noisy inputs, and returns the model with the least risk on clean ones.

    It first trains without correction. From there it tries the complex correction, if the loss is
    smooth, and training on draws of the true inputs from `deconvolve`, which suits any loss. Each
    run averages its iterates, and is scored a dozen times on held-out rows. With `omega=0` only the
    first run is made: ordinary training, with early stopping.

    Args:
        loss_fn: `loss_fn(params, inputs, *args)`, in ordinary real JAX. It returns a scalar for
            the batch, or one value for each row. If it has a further argument named `key`, that is
            a new JAX key at each step; one named `training` is false when a model is scored.
        params: any pytree, such as Flax variables or an Equinox module. Its floating-point arrays
            are trained.
        inputs: the noisy inputs, with rows on the first axis of each array. For data larger than
            memory: a loader of batches `(inputs, *args)`, a function that returns one, or an
            iterator, whose single pass trains the candidates side by side.
        args: further arguments. Arrays with one entry for each row are batched with the rows.
        omega: the error on `inputs`, in any form that `corrected_loss` takes. Scales that differ
            by row are batched with their rows.
        optimizer: a plain Optax optimiser, such as `optax.adam(3e-3)`. Each run starts it anew.
            It is given each batch's loss as `value`.
        epochs: the most passes over the data in each run.
        batch_size: the rows in one step. By default 64, or the size of an iterator's first batch.
        key: a seed or a JAX key, for the held-out rows, the batches and V.
        validation: the share of rows to hold out (at most 10,000 rows), or noisy held-out rows of
            your own, as `(inputs, *args)`. By default a tenth is held out, or nothing if that is
            under 30 rows and the model has at most one parameter for every two rows.
        replace: whether batches are drawn uniformly with replacement, instead of by shuffling.
        rule: how the mean over V is taken in training. By default an unbiased rule is chosen.
        mesh: a `jax.sharding.Mesh`, over whose devices each batch is split. Every process makes
            the same call, with the same data or with global arrays.
        progress: whether to show progress bars, and print what was chosen.
        state: the model's other arrays, such as BatchNorm's statistics. The loss then takes an
            argument `state`, and returns `(loss, new state)`.
        has_aux: whether the loss returns `(loss, metrics)`, or with a state,
            `(loss, (new state, metrics))`.
        callback: called at each check with its `candidate`, `step`, `risk`, `standard_error`,
            `params`, `state` and `metrics`.
        checkpoint: a file that is written at each check. If it exists, training resumes from it.

    Examples:
        >>> import numpy as np, optax
        >>> import ccsgd_jax as ccsgd
        >>> z, u = np.random.default_rng(0).normal(size=(2, 20_000))
        >>> result = ccsgd.train(
        ...     lambda slope, x, y: (slope * x - y) ** 2, 0.0, z + u / 2, (2 * z,),
        ...     omega=0.25, optimizer=optax.sgd(0.01), epochs=3, progress=False,
        ... )
        >>> print(f"{result.chosen}: {result.params:.1f}, naive: {result.naive_params:.1f}")
        exact: 2.0, naive: 1.6
    """
    check_options(rule, None)
    require_count(epochs=epochs, batch_size=1 if batch_size is None else batch_size)
    epochs, batch_size = int(epochs), batch_size and int(batch_size)
    if isinstance(validation, numbers.Real):
        require_probability(validation=float(validation))
    elif not isinstance(validation, tuple | list | None):
        raise TypeError("validation must be a share of the rows, or a tuple (inputs, *args).")
    rows_mesh = mesh_of_rows(mesh)

    def prepare(inputs: Any) -> tuple[Judge, Stepper]:
        feed = _feed(
            inputs, args, omega, params, validation, epochs, batch_size, replace, key, rows_mesh
        )
        model = UserLoss.of(loss_fn, params, state, has_aux, len(feed.sample.whole.args))
        with in_precision(feed.held_out.float64), on_mesh(rows_mesh):
            loss, scoring, start, constants = _bind(model, params, state, feed, rows_mesh)
            stepper = Stepper.of(loss, optimizer, rule, start.weights)
            _check_missing(loss, start.weights, constants, feed)
            return Judge(scoring, start, constants, feed, key), stepper

    try:
        judge, stepper = prepare(inputs)
    except (TypeError, ValueError):
        # A list of batches is also a valid pytree of inputs, so it shows only by failing.
        first = inputs[0] if isinstance(inputs, list) and inputs else None
        if not (isinstance(first, tuple | list) and any(map(np.ndim, jax.tree.leaves(first)))):
            raise
        judge, stepper = prepare(lambda: inputs)
    progress = progress and jax.process_index() == 0
    with in_precision(judge.feed.held_out.float64):
        with on_mesh(rows_mesh):
            store = Store(checkpoint, _job(judge, stepper, epochs, replace))
            reporter = Reporter(judge, store.history, mesh, has_aux, callback)
            outcome = search(Trainer(stepper, judge, store, reporter.check, epochs, progress))
        result = reporter.result(outcome)
    if progress:
        tqdm.write(str(result))
    return result


def _feed(
    inputs: Any,
    args: tuple[Any, ...],
    omega: Any,
    params: optax.Params,
    validation: Any,
    epochs: int,
    batch_size: int | None,
    replace: bool,
    key: Any,
    mesh: Mesh | None,
) -> Feed:
    devices, random = mesh.size if mesh else 1, generator(key)
    is_loader = _is_loader(inputs)
    feed: Feed
    if is_loader or callable(inputs):
        if replace:
            raise ValueError("Sampling with replacement needs whole arrays, not an iterator.")
        source = (lambda: inputs) if is_loader and not isinstance(inputs, Iterator) else inputs
        feed = Stream(
            source, args, omega, validation or _HELD_OUT_SHARE, epochs, batch_size, random
        )
    else:
        data = Dataset.read(inputs, args, omega)
        if isinstance(validation, tuple | list):
            validation = in_columns(tuple(validation), column_names((inputs, *args)), "validation")
        elif validation is None:
            size = optax.tree.size(partition(as_parameters(arranged(params, data)), is_float)[0])
            few = _HELD_OUT_SHARE * data.size < ENOUGH_ROWS and 2 * size <= data.size > 2
            validation = None if few else _HELD_OUT_SHARE
        size = batch_size or -(-_BATCH_SIZE // devices) * devices
        feed = Finite(data, validation, epochs, size, replace, random, devices)
    if feed.batch_size % devices:
        raise ValueError(
            f"Batches of {feed.batch_size} rows cannot be split over {devices} devices. Make "
            "batch_size a multiple of the mesh's size."
        )
    return feed


def _is_loader(inputs: Any) -> bool:
    """Whether the inputs can be iterated over, but are no array and no container of arrays."""
    is_data = hasattr(inputs, "__array__") or isinstance(inputs, str | range)
    return isinstance(inputs, Iterable) and not is_data and jax.tree_util.all_leaves([inputs])


def _bind(
    model: UserLoss, params: optax.Params, state: Any, feed: Feed, mesh: Mesh | None
) -> tuple[BoundLoss, BoundLoss, Iterate, Constants]:
    """The loss for steps and the loss for checks, the first model, and the constants."""
    carried = Carried(
        jax.tree.map(lambda x: on_host(x) if isinstance(x, jax.Array) else np.array(x), state),
        np.zeros(2, np.uint32),
    )

    def bound(model: UserLoss) -> Any:
        return bind_loss(model, params, feed.sample, feed.batch_size, mesh, model.loss_fn, carried)

    loss, *arrays = bound(model)
    weights, constants = place(arrays, mesh)
    blank = feed.sample.blank(feed.batch_size)
    refuse_dropped_updates(jax.make_jaxpr(loss.outputs)(weights, blank, constants), NNX_REMEDY)
    scoring = (
        bound(dataclasses.replace(model, training=False))[0] if "training" in model.wanted else loss
    )
    return loss, scoring, Iterate(weights, constants.carried.state), constants


def _job(judge: Judge, stepper: Stepper, epochs: int, replace: bool) -> Iterator[Any]:
    """What a checkpoint must share with the call that resumes from it."""
    feed, shapes = judge.feed, jax.eval_shape(stepper.start, judge.start)
    yield epochs, int(replace), feed.batch_size, [x.size for x in jax.tree.leaves(shapes)]
    yield judge.scorer.key, judge.start, judge.constants.of_data
    for data in (feed.sample, feed.held_out):
        parts = math.ceil(data.size * data.width / _HASHED_AT_ONCE)
        yield from map(data.take, np.array_split(np.arange(data.size), parts))


def _check_missing(loss: BoundLoss, start: optax.Params, constants: Constants, feed: Feed) -> None:
    """NaN may mark a missing replicate or a masked label, so the loss is asked about it."""
    if len(rows := feed.sample.incomplete_rows()):
        # Half of the batch is other rows, since a mean over masked rows alone is undefined.
        others = np.delete(np.arange(feed.sample.size), rows)
        mixed = np.concatenate([rows[: (feed.batch_size + 1) // 2], others])
        batch = feed.sample.take(np.resize(mixed, feed.batch_size))
        if not np.isfinite(
            Compiled(BoundLoss.plain, loss)(start, place(batch, loss.mesh), constants)
        ):
            raise ValueError(
                f"{len(rows)} rows hold NaN or infinity, the first being row {rows[0]}, and the "
                "loss is not finite there. Leave those rows out."
            )
