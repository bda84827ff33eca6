"""`train`: its arguments, their checks and its result."""

import contextlib
import numbers
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm.auto import tqdm

from ccsgd_jax._correction import check_options
from ccsgd_jax._data import BoundLoss, Constants, make_task, mesh_of_rows, read_table
from ccsgd_jax._numerics import as_key, require_count, require_probability
from ccsgd_jax._train._columns import columns_of, in_columns
from ccsgd_jax._train._feeds import Feed, Finite, Stream
from ccsgd_jax._train._result import TrainResult
from ccsgd_jax._train._runs import Trainer
from ccsgd_jax._train._search import Search
from ccsgd_jax._train._selection import ENOUGH_TERMS
from ccsgd_jax._train._steps import Stepper
from ccsgd_jax._transform import CorrectionState
from ccsgd_jax.rules import Rule

_BATCH_SIZE = 64


def train(
    loss_fn: Callable[..., Any],
    params: Any,
    inputs: Any,
    args: tuple[Any, ...] = (),
    *,
    omega: Any,
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None = None,
    key: Any = 0,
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
    devices = mesh.size if mesh else 1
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
            table = read_table(inputs, args, omega)
        if isinstance(validation, tuple | list):
            validation = in_columns(tuple(validation), columns_of((inputs, *args)), "validation")
        feed = Finite(table, omega, validation, epochs, size, replace, random, devices)
    if feed.batch_size % devices:
        raise ValueError(
            f"Batches of {feed.batch_size} rows cannot be split over {devices} devices. Make "
            "batch_size a multiple of the mesh's size."
        )
    progress, rows_mesh = progress and jax.process_index() == 0, mesh_of_rows(mesh)
    with jax.set_mesh(rows_mesh) if mesh else contextlib.nullcontext():
        with _explaining_batches(inputs):
            task, start, constants = make_task(loss_fn, params, feed.sample, feed.batch, rows_mesh)
        _check_optimizer(optimizer, start)
        _check_missing(task, start, constants, feed)
        trainer = Trainer(Stepper(task, optimizer, rule), start, constants, feed, random, progress)
        search = Search(trainer, start, epochs)
    result = _report(search, trainer, mesh)
    if progress:
        tqdm.write(str(result))
    return result


@contextlib.contextmanager
def _explaining_batches(inputs: Any) -> Iterator[None]:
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

    def as_params(weights: Any) -> Any:
        whole = mesh and NamedSharding(mesh, PartitionSpec())
        return trainer.task.params(*jax.device_put((weights, trainer.constants), whole))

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


def _check_optimizer(optimizer: Any, start: Any) -> None:
    if not jax.tree.leaves(start):
        raise ValueError("params holds no floating-point array. Write 0.0 for 0, and so on.")
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be one such as optax.adam(3e-3); got {optimizer!r}.")

    def corrects(node: Any) -> bool:
        return isinstance(node, CorrectionState)

    if any(map(corrects, jax.tree.leaves(jax.eval_shape(optimizer.init, start), corrects))):
        raise ValueError(
            "train applies the correction itself. Leave complex_correction out of the optimizer."
        )


def _check_missing(task: BoundLoss, start: Any, constants: Constants, feed: Feed) -> None:
    """NaN may mark a missing replicate or a masked label, so the loss is asked about it."""
    missing = np.zeros(feed.sample.size, bool)
    for leaf in feed.sample.by_row:
        in_memory = isinstance(leaf, np.ndarray) and not isinstance(leaf.base, np.memmap)
        if in_memory and leaf.dtype.kind == "f" and not np.isfinite(leaf.sum()):
            missing |= ~np.isfinite(leaf.reshape(len(leaf), -1)).all(axis=1)
    if len(rows := np.flatnonzero(missing)):
        # Half of the batch is other rows, since a mean over masked rows alone is undefined.
        mixed = np.concatenate([rows[: (feed.batch_size + 1) // 2], np.flatnonzero(~missing)])
        batch = feed.sample.take(np.resize(mixed, feed.batch_size))
        if not np.isfinite(jax.jit(task.plain_loss)(start, task.place(batch), constants)):
            raise ValueError(
                f"{len(rows)} rows hold NaN or infinity, the first being row {rows[0]}, and the "
                "loss is not finite there. Leave those rows out."
            )
