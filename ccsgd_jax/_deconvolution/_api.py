"""`deconvolve`, and the model that it returns."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ccsgd_jax._correction import Batch, read_arrays, read_batch
from ccsgd_jax._data import Dataset, by_shapes, count_rows, in_precision
from ccsgd_jax._deconvolution._sample import NotDeconvolvable
from ccsgd_jax._deconvolution._true_inputs import TrueInputs
from ccsgd_jax._numerics import (
    as_key,
    column_names,
    generator,
    guard,
    in_columns,
    in_float64,
    is_array,
)


class _Form(NamedTuple):
    """What later batches must look like.

    Attributes:
        inputs: the structure of the inputs, and the shape of a row of each as the loss sees it.
        args: how many leaves the further arguments have.
        columns: the names of each table's columns, by its path.
        float64: whether 32 bits would spoil the data.
    """

    inputs: tuple[Any, ...]
    args: int
    columns: tuple[tuple[Any, tuple[Any, ...]], ...]
    float64: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Deconvolution:
    """A fitted law of the true inputs Z, as `deconvolve` returns it. It is a pytree.

    Both methods take a batch of noisy inputs W in the form that the law was fitted to, and return
    arrays in that form; replicates lose their axis of readings. With `args`, they also use each
    row's responses. Without, they use W alone, as a prediction must. `omega` is the batch's error
    if that is not the fitted rows'; errors that differ by row need it for any other rows.

    Examples:
        >>> import jax, numpy as np
        >>> import ccsgd_jax as ccsgd
        >>> z, u = np.random.default_rng(0).normal(size=(2, 5000))
        >>> model = ccsgd.deconvolve(z + u, omega=1.0)
        >>> draws = jax.jit(model.sample)(jax.random.key(0), z + u)
        >>> print(f"{draws.var():.1f}")
        1.0
    """

    _law: TrueInputs
    _omega: Any
    # If the error differs by row, a hash of each row that it belongs to; otherwise None.
    _marks: Any
    _form: _Form = dataclasses.field(metadata={"static": True})

    @property
    def components(self) -> int:
        """How many Gaussians the mixture has, over all classes."""
        return self._law.mixture.log_weights.size

    def mean(self, inputs: chex.ArrayTree, *args: Any, omega: Any = None) -> Any:
        """The mean of Z given each row: the denoised inputs."""
        return self._denoised(None, inputs, args, omega)

    def sample(self, key: Any, inputs: chex.ArrayTree, *args: Any, omega: Any = None) -> Any:
        """One independent draw of Z given each row. `key` is a seed or a JAX key."""
        return self._denoised(as_key(key), inputs, args, omega)

    def __repr__(self) -> str:
        classes, components, width, rank = self._law.mixture.normals.loadings.shape
        kind = "full covariance" if rank >= width else f"rank {rank}"
        each = f" for each of {classes} classes" * (classes > 1)
        return f"Deconvolution({components} Gaussian{'s' * (components > 1)} of {kind}{each})"

    def _denoised(self, key: Any, inputs: chex.ArrayTree, args: tuple[Any, ...], omega: Any) -> Any:
        form = self._form
        inputs, *rest = in_columns(
            (inputs, *args), {path: list(names) for path, names in form.columns}, "The batch"
        )
        with in_precision(form.float64):
            marked = self._marks is not None and omega is None
            if marked and len(jax.tree.leaves(read_arrays(inputs, ())[0])[0]) != len(self._marks):
                _refuse_other_rows(1)
            batch = read_batch(self._omega if omega is None else omega, inputs, rest)
            if (found := _shapes(batch)) != form.inputs:
                raise ValueError(
                    f"The model was fitted to inputs with the structure and row shapes "
                    f"{form.inputs}, but these have {found}. The first axis counts the rows."
                )
            if args and len(jax.tree.leaves(batch.args)) != form.args:
                raise ValueError(
                    f"The model was fitted with {form.args} arrays in args. Pass the same ones for "
                    "this batch, or none to denoise from the inputs alone."
                )
            leaves, rows = jax.tree.leaves(batch.args), count_rows(batch.inputs)
            if args and any(np.shape(leaves[at])[:1] != (rows,) for at in self._law.encoding.used):
                raise ValueError(
                    f"The responses must have an entry for each row, of which there are {rows}."
                )
            given = [leaves[at] for at in self._law.encoding.responses if args]
            width = sum(math.prod(shape) for shape in found[1:]) + sum(x[0].size for x in given)
            if args and width != len(self._law.encoding.centre):
                raise ValueError("The responses must have as many columns as the fitted ones had.")
            # Only numbers matter, and only they can enter a compiled program.
            batch = batch._replace(args=jax.tree.map(lambda x: x if is_array(x) else 0, batch.args))
            batch = jax.tree.map(in_float64, batch) if form.float64 else batch
            denoised = _denoise(self._law, key, batch, self._marks if marked else None)
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(denoised))
        # Outside this call JAX would round its own float64 arrays.
        return jax.tree.map(np.asarray, denoised) if form.float64 and not traced else denoised


@by_shapes
def _denoise(law: TrueInputs, key: Any, batch: Batch, marks: Any) -> Any:
    shifts = law.mean_shifts(batch) if key is None else law.draw_shifts(key, batch)
    if marks is not None:
        factor = guard((_row_hashes(batch) != marks).any(), _refuse_other_rows)
        shifts = [shift * factor.astype(shift.dtype) for shift in shifts]
    return batch.observed(shifts)


def _refuse_other_rows(_: float) -> None:
    raise ValueError(
        "The fitted errors differ by row, and these are other rows, or in another order. Pass "
        "their own errors, as in model.mean(w, omega=noise.Gaussian(std=sd))."
    )


def _row_hashes(batch: Batch) -> jax.Array:
    leaves = [jnp.asarray(x, float).reshape(len(x), -1) for x in jax.tree.leaves(batch.inputs)]
    words = lax.bitcast_convert_type(jnp.hstack(leaves), jnp.uint32).reshape(len(leaves[0]), -1)
    odd = np.random.default_rng(0).integers(2**32, size=(1, words.shape[1]), dtype=np.uint32) | 1
    return jnp.sum(words * odd, 1, dtype=jnp.uint32)


def _is_text(arg: Any, rows: int) -> bool:
    if not isinstance(arg, Collection) or isinstance(arg, str | Mapping) or is_array(arg):
        return False
    return len(arg) == rows and isinstance(next(iter(arg)), str)


def _shapes(batch: Batch) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(batch.inputs)
    pairs = zip(batch.laws, leaves, strict=True)
    seen = [
        jax.eval_shape(law.observed, x) if law and law.reads_replicates else x for law, x in pairs
    ]
    return structure, *(np.shape(x)[1:] for x in seen)


def deconvolve(
    inputs: chex.ArrayTree, args: Sequence[Any] = (), *, omega: Any, key: int | chex.PRNGKey = 0
) -> Deconvolution:
    """Fits the law of the true inputs Z to noisy ones, W = Z + U.

    The law is a mixture of Gaussians, whose size is chosen on held-out rows (extreme deconvolution;
    Bovy, Hogg and Roweis, 2011). With responses it is their joint law: one mixture for each class
    of a label, and further columns for numeric responses.

    Args:
        inputs: the noisy inputs, with rows on the first axis of each array.
        args: the responses. The first one that holds a few whole numbers, or one-hot rows, is the
            class label. Constants beside them are ignored.
        omega: the error on `inputs`, in any form that `train` takes.
        key: a seed or a JAX key, for the held-out rows and the starting values.

    Examples:
        >>> import numpy as np
        >>> import ccsgd_jax as ccsgd
        >>> generator = np.random.default_rng(0)
        >>> z = generator.choice([-2.0, 2.0], 5000)
        >>> w = z + generator.normal(0, 0.5, 5000)
        >>> print(ccsgd.deconvolve(w, omega=0.25).mean([-1.4, 2.7]).round())
        [-2.  2.]
    """
    data = Dataset.read(inputs, args, omega)
    batch = data.whole
    if not any(law and law.reads_replicates for law in batch.laws):
        for row in data.incomplete_rows()[:1]:
            raise NotDeconvolvable(f"Row {row} holds NaN or infinity. Leave such rows out.")
    if any(_is_text(arg, data.size) for arg in batch.args):
        raise NotDeconvolvable(
            "A response holds text. Number its classes, as pandas.factorize does."
        )
    sizes = [len(x) for x in jax.tree.leaves(batch.args) if is_array(x) and x.ndim]
    if sizes and data.size not in sizes:
        raise ValueError(f"The inputs have {data.size} rows, but the responses have {sizes}.")
    names = column_names((inputs, *args)).items()
    with in_precision(data.float64):
        law = TrueInputs.fit(data, np.arange(data.size), generator(key))
        count, columns = len(jax.tree.leaves(batch.args)), tuple((p, tuple(c)) for p, c in names)
        form = _Form(_shapes(batch), count, columns, data.float64)
        marks = np.asarray(_row_hashes(batch)) if data.noise_by_row else None
    return Deconvolution(law, batch.omega, marks, form)
