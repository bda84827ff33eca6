"""`train`: its arguments, their checks and its result."""

import contextlib
import numbers
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import chex
import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm.auto import tqdm

from ccsgd_jax._correction import check_options
from ccsgd_jax._data import (
    BoundLoss,
    Compiled,
    Constants,
    Dataset,
    bind_loss,
    in_precision,
    mesh_of_rows,
    on_host,
    on_mesh,
    place,
)
from ccsgd_jax._numerics import as_key, column_names, in_columns, require_count, require_probability
from ccsgd_jax._train._feeds import Feed, Finite, Stream
from ccsgd_jax._train._result import TrainResult
from ccsgd_jax._train._runs import Trainer
from ccsgd_jax._train._search import Search
from ccsgd_jax._train._selection import ENOUGH_TERMS
from ccsgd_jax._train._steps import Stepper
from ccsgd_jax.rules import Rule

_BATCH_SIZE = 64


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
    validation: Any = 0.1,
    replace: bool = False,
    rule: Rule | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> TrainResult:
    """Trains on noisy inputs, and returns the model with the least risk on clean ones.

    It first trains without correction. From that fit it trains with the exact correction if the
    loss has one, and with `GrowthControl` at up to three caps if it has none or runs away. Each
    run averages its iterates, and is scored a dozen times by its estimated clean risk on held-out
    rows. Comparisons are paired and count the standard error. With `omega=0` only the first run
    is made: ordinary training of any loss, with early stopping.

    Args:
        loss_fn: `loss_fn(params, inputs, *args)`, in ordinary real JAX. It returns a scalar for
            the batch, or one value for each row.
        params: any pytree, such as Flax variables or an Equinox module. Its floating-point arrays
            are trained.
        inputs: the noisy inputs, with rows on the first axis of each array. For data larger than
            memory: a function that returns an iterator of batches `(inputs, *args)`, or one such
            iterator, whose single pass trains the candidates side by side.
        args: further arguments. Arrays with one entry for each row are batched with the rows.
        omega: the error on `inputs`, in any form that `corrected_loss` takes. Scales that differ
            by row are batched with their rows.
        optimizer: a plain Optax optimiser, such as `optax.adam(3e-3)`. Each run starts it anew.
        epochs: the most passes over the data in each run.
        batch_size: the rows in one step. By default 64, or the size of an iterator's first batch.
        key: a seed or a JAX key, for the held-out rows, the batches and V.
        validation: the share of rows to hold out (at most 10,000 rows), or noisy held-out rows of
            your own, as `(inputs, *args)`.
        replace: whether batches are drawn uniformly with replacement, instead of by shuffling.
        rule: how the mean over V is taken in training. By default an unbiased rule is chosen.
        mesh: a `jax.sharding.Mesh`, over whose devices each batch is split. Every process makes
            the same call, with the same data or with global arrays.
        progress: whether to show progress bars, and print what was chosen.

    Raises:
        NotAnalyticError: if the loss has a kink, such as ReLU, on the noisy path.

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
    random = np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))
    rows_mesh = mesh_of_rows(mesh)
    devices = rows_mesh.size if rows_mesh else 1
    if isinstance(validation, numbers.Real):
        require_probability(validation=float(validation))
    elif not isinstance(validation, tuple | list):
        raise TypeError("validation must be a share of the rows, or a tuple (inputs, *args).")
    feed: Feed
    if callable(inputs) or isinstance(inputs, Iterator):
        if replace:
            raise ValueError("Sampling with replacement needs whole arrays, not an iterator.")
        feed = Stream(inputs, args, omega, validation, epochs, batch_size, random)
    else:
        size = batch_size or -(-_BATCH_SIZE // devices) * devices
        with _explaining_batches(inputs):
            data = Dataset.read(inputs, args, omega)
        if isinstance(validation, tuple | list):
            validation = in_columns(tuple(validation), column_names((inputs, *args)), "validation")
        feed = Finite(data, validation, epochs, size, replace, random, devices)
    if feed.batch_size % devices:
        raise ValueError(
            f"Batches of {feed.batch_size} rows cannot be split over {devices} devices. Make "
            "batch_size a multiple of the mesh's size."
        )
    progress = progress and jax.process_index() == 0
    with in_precision(feed.held_out.float64):
        with on_mesh(rows_mesh):
            with _explaining_batches(inputs):
                loss, *arrays = bind_loss(loss_fn, params, feed.sample, feed.batch_size, rows_mesh)
            start, constants = place(arrays, rows_mesh)
            stepper = Stepper.of(loss, optimizer, rule, start)
            _check_missing(loss, start, constants, feed)
            trainer = Trainer(stepper, start, constants, feed, random, progress)
            search = Search(trainer, start, epochs)
        result = _report(search, trainer, mesh)
    if progress:
        tqdm.write(str(result))
    return result


@contextlib.contextmanager
def _explaining_batches(inputs: chex.ArrayTree) -> Iterator[None]:
    """A list of batches is also a valid pytree of inputs, so it shows only by failing."""
    try:
        yield
    except (TypeError, ValueError) as error:
        first = inputs[0] if isinstance(inputs, list) and inputs else None
        if not (isinstance(first, tuple | list) and any(map(np.ndim, jax.tree.leaves(first)))):
            raise
        raise TypeError(
            "inputs looks like a list of batches. Pass `lambda: iter(batches)`, or whole arrays "
            "as inputs and args."
        ) from error


def _report(search: Search, trainer: Trainer, mesh: Mesh | None) -> TrainResult:
    chosen, naive, exact = search.chosen, search.naive, trainer.estimator.exact
    if np.isnan(chosen.risk.value):
        raise ValueError(
            "The loss is not finite on the held-out rows, before or after training. Check the "
            "data and the initial parameters, and that the loss is defined at noisy inputs."
        )
    if chosen.step == 0:
        warnings.warn(
            "No run improved on the initial parameters, so they are returned. The learning rate "
            "may be too high.",
            RuntimeWarning,
            stacklevel=3,
        )
    elif trainer.skipped:
        warnings.warn(
            f"{trainer.skipped} steps of the naive fit were skipped, because their gradients were "
            "not finite. Check the data for NaN, or lower the learning rate.",
            RuntimeWarning,
            stacklevel=3,
        )
    negative = chosen.impossible and chosen.risk.value < -4 * chosen.risk.standard_error
    if exact and negative and len(chosen.terms) >= ENOUGH_TERMS:
        warnings.warn(
            f"The loss is never negative, but its clean risk is estimated at {chosen.risk}. omega "
            "is probably larger than the true error, and the correction then overshoots.",
            RuntimeWarning,
            stacklevel=3,
        )

    wide = trainer.feed.held_out.float64

    def as_params(weights: optax.Params) -> Any:
        whole = mesh and NamedSharding(mesh, PartitionSpec())
        arrays = jax.device_put((weights, trainer.constants._replace(of_data=[])), whole)
        # Outside this call JAX would round its own float64 arrays.
        return trainer.loss.params(*jax.tree.map(on_host, arrays) if wide else arrays)

    growth, share = chosen.candidate
    return TrainResult(
        params=as_params(chosen.weights),
        chosen=chosen.candidate.name if chosen.step else "initial",
        growth=None if growth is None or growth.is_open else growth,
        share=0.0 if growth is None else share,
        step=chosen.step,
        risk=chosen.risk._replace(exact=exact),
        naive_params=as_params(naive.weights),
        naive_risk=naive.risk._replace(exact=exact),
        history=trainer.history,
    )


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
