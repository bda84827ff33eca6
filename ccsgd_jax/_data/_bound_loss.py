"""A loss with the layout of its parameters and data, as a static argument of compiled functions."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ccsgd_jax._correction import NoisyLoss, checked_loss
from ccsgd_jax._data._dataset import Skeleton, count_rows, mark_rows
from ccsgd_jax._data._programs import describe
from ccsgd_jax._numerics import as_arrays, as_parameters, is_float, require_tuple
from ccsgd_jax.noise import Law, as_laws, laws_by_leaf, matched

Arrays = list[Any]


class Dataset(NamedTuple):
    """The data (a law or None for each array of inputs, inputs, args), split by role."""

    skeleton: Skeleton
    by_row: Arrays
    shared: Arrays

    @property
    def size(self) -> int:
        return len(self.by_row[0])

    def take(self, rows: np.ndarray) -> Arrays:
        return [x[rows] if isinstance(x, np.ndarray) else _gather(x, rows) for x in self.by_row]


def _gather(leaf: jax.Array, rows: np.ndarray) -> Any:
    """Rows of an array of keys, or of one that spans several processes."""
    if not isinstance(leaf.sharding, NamedSharding):
        return leaf[rows]
    whole = NamedSharding(leaf.sharding.mesh, PartitionSpec())
    with jax.set_mesh(whole.mesh):  # type: ignore[arg-type]
        taken = leaf.at[rows].get(out_sharding=whole if whole.mesh.explicit_axes else None)
        return _on_host(jax.device_put(taken, whole))


def _on_host(leaf: Any) -> Any:
    readable = isinstance(leaf, jax.Array) and (
        leaf.is_fully_addressable or leaf.is_fully_replicated
    )
    return np.asarray(leaf) if readable and not _is_key(leaf) else leaf


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def read_table(inputs: Any, args: Any, omega: Any) -> Dataset:
    require_tuple(args)
    omega = matched(omega, inputs)
    inputs, args = jax.tree.map(_on_host, as_arrays((inputs, tuple(args))))
    if count_rows(inputs) == 0:
        raise ValueError("The inputs have no rows.")
    given = laws_by_leaf(as_laws(omega), inputs)
    if not any(given):
        raise ValueError("omega gives no input any noise. Pass a variance or a law, or 0 for none.")
    leaves, structure = jax.tree.flatten(inputs)
    laws: list[Law | None] = [None] * len(leaves)
    for position, (law, leaf) in enumerate(zip(given, leaves, strict=True)):
        if law is not None and (law.reads_replicates or law.components(leaf)):
            leaves[position] = leaf if is_float(leaf) else leaf.astype(float)
            laws[position] = law.for_data(leaves[position])
    data = (laws, jax.tree.unflatten(structure, leaves), args)
    return Dataset(*Skeleton.split(data, mark_rows(*data)))


class Constants(NamedTuple):
    """The arrays that are neither trained nor split into batches."""

    of_params: Arrays
    of_data: Arrays


@dataclasses.dataclass(frozen=True)
class BoundLoss:
    """`loss_fn` as a function of the trainable arrays, a batch and the constants.

    Attributes:
        identity: what tasks are compared by. It includes the traced loss and the values that it
            closes over, so a compiled program is reused only while it is right.
        convolves: whether the loss holds a convolution.
    """

    loss_fn: Callable[..., Any] = dataclasses.field(compare=False)
    model: Skeleton = dataclasses.field(compare=False)
    data: Skeleton = dataclasses.field(compare=False)
    mesh: Mesh | None
    identity: Any = None
    convolves: bool = False

    @property
    def is_noisy(self) -> bool:
        return any(self.data.merge(self.data.slots, self.data.slots)[0])

    def params(self, weights: Any, constants: Constants) -> Any:
        return self.model.merge(jax.tree.leaves(weights), constants.of_params)

    def problem(
        self, weights: Any, batch: Arrays, constants: Constants, share: Any = None
    ) -> NoisyLoss:
        """The traced loss, with all of the error's variance or a `share` of it."""
        laws, inputs, args = self.data.merge(batch, constants.of_data)
        if share is not None:
            laws = [law and law * jnp.sqrt(share) for law in laws]
        by_leaf = jax.tree.unflatten(jax.tree.structure(inputs), laws)
        return NoisyLoss(self.loss_fn, by_leaf, self.params(weights, constants), inputs, args)

    def plain_loss(
        self, weights: Any, batch: Arrays, constants: Constants, shifts: Sequence[Any] = ()
    ) -> jax.Array:
        """The mean loss at the observed inputs, with `shifts` added to the noisy ones."""
        laws, inputs, args = self.data.merge(batch, constants.of_data)
        (leaves, structure), offsets = jax.tree.flatten(inputs), iter(shifts)
        seen = [
            x if law is None else law.observed(x) + next(offsets, 0)
            for law, x in zip(laws, leaves, strict=True)
        ]
        inputs = jax.tree.unflatten(structure, seen)
        result = self.loss_fn(self.params(weights, constants), inputs, *args)
        loss = checked_loss(result, has_aux=False)[0]
        return jnp.mean(loss, dtype=jnp.result_type(loss, jnp.float32))

    def partners(self, batch: Arrays, constants: Constants, key: jax.Array) -> Arrays:
        """A draw of V for each noisy input."""
        laws, inputs, _ = self.data.merge(batch, constants.of_data)
        return [
            law.sample_partner(jax.random.fold_in(key, position), x, x.dtype)
            for position, (law, x) in enumerate(zip(laws, jax.tree.leaves(inputs), strict=True))
            if law is not None
        ]

    def place(self, tree: Any, axis: int | None = None) -> Any:
        """Puts arrays on the devices: whole on each, or split along `axis`."""
        if self.mesh is None:
            return jax.device_put(tree)
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "rows")
        sharding = NamedSharding(self.mesh, spec)

        def put(x: Any) -> jax.Array:
            if isinstance(x, jax.Array):
                return jax.device_put(x, sharding)
            # device_put would compare the whole array between processes.
            return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

        return jax.tree.map(put, tree)


def make_task(
    loss_fn: Callable[..., Any], params: Any, table: Dataset, batch: Arrays, mesh: Mesh | None
) -> tuple[BoundLoss, Any, Constants]:
    """The task, the trainable part of `params` (None elsewhere), and the constants."""
    params = jax.tree.map(_on_host, as_parameters(params))
    model, _, fixed = Skeleton.split(params, [is_float(x) for x in jax.tree.leaves(params)])
    task = BoundLoss(loss_fn, model, table.skeleton, mesh)
    weights = task.place(jax.tree.map(lambda x: x if is_float(x) else None, params))
    constants = task.place(Constants(fixed, table.shared))
    try:
        traced = jax.make_jaxpr(task.plain_loss)(weights, batch, constants)
    except (TypeError, ValueError) as error:
        if shapes := [x.shape for x in table.shared if x.ndim]:
            error.add_note(
                f"The inputs have {table.size} rows. Arrays with another first axis go whole to "
                f"every batch; here those have the shapes {shapes}."
            )
        raise
    text, digest = str(traced), hashlib.sha256()
    describe(traced, digest.update)
    identity = id(loss_fn), table.skeleton.structure, digest.digest()
    task = dataclasses.replace(task, identity=identity, convolves="conv_general_dilated" in text)
    return task, weights, constants
