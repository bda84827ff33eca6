"""Reads one batch, and calls a loss on it, with the checks that both need."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from ccsgd_jax._numerics import (
    Labels,
    aligned,
    as_floats,
    axes_of,
    column_names,
    is_array,
    is_float,
    is_list_of_numbers,
    labels_of,
    require_tuple,
)
from ccsgd_jax.noise import Gaussian, Law, as_laws, laws_by_leaf


class Batch(NamedTuple):
    """Arrays in one order, and the law of each leaf of `inputs`, or None if it has no error."""

    laws: list[Law | None]
    inputs: chex.ArrayTree
    args: tuple[Any, ...]

    @property
    def omega(self) -> Any:
        """The laws in the inputs' structure, in a form that turns no whole numbers into floats."""
        leaves, structure = jax.tree.flatten(self.inputs)
        pairs = zip(self.laws, leaves, strict=True)
        laws = [law or (Gaussian(0) if is_float(x) else None) for law, x in pairs]
        return jax.tree.unflatten(structure, laws)

    @property
    def noisy_inputs(self) -> list[jax.Array]:
        """The observed inputs that have an error."""
        pairs = zip(self.laws, jax.tree.leaves(self.inputs), strict=True)
        return [law.observed(x) for law, x in pairs if law]

    def observed(self, shifts: Sequence[jax.Array] = ()) -> Any:
        """The inputs as the loss sees them, with `shifts` added to the noisy ones."""
        (leaves, structure), offsets = jax.tree.flatten(self.inputs), iter(shifts)
        pairs = zip(self.laws, leaves, strict=True)
        seen = [x if law is None else law.observed(x) for law, x in pairs]
        if shifts:
            seen = [x + next(offsets) if law else x for law, x in zip(self.laws, seen, strict=True)]
        return jax.tree.unflatten(structure, seen)


def row_labels(inputs: chex.ArrayTree, args: Any) -> Labels:
    """The labels of the rows, from the inputs or else from the arguments."""
    require_tuple(args)
    return labels_of(*(jax.tree.leaves(tree, is_list_of_numbers) for tree in (inputs, args)))


def read_arrays(inputs: chex.ArrayTree, args: Any) -> tuple[Any, tuple[Any, ...], Labels]:
    """The inputs and arguments as arrays, with all that has labels in the inputs' order."""
    rows, names = row_labels(inputs, args), column_names(inputs).values()
    return aligned(inputs, rows, names, "an input"), aligned(tuple(args), rows, names, "args"), rows


def read_batch(omega: Any, inputs: chex.ArrayTree, args: Any) -> Batch:
    """Also matches `omega` to the inputs, and makes each array that has noise real."""
    given, names = jax.tree.leaves(inputs, is_list_of_numbers), column_names(inputs).values()
    arrays, args, rows = read_arrays(inputs, args)
    leaves, structure = jax.tree.flatten(arrays)
    # A table stays one, so that omega may name its columns.
    tables = [old if axes_of(old) else new for old, new in zip(given, leaves, strict=True)]
    laws = laws_by_leaf(as_laws(omega), jax.tree.unflatten(structure, tables))
    if not any(laws):
        raise ValueError(
            "omega gives no input any noise. Pass a variance or a law; 0 turns the correction off."
        )
    for position, (law, table) in enumerate(zip(laws, tables, strict=True)):
        if law is None:
            continue
        labels, leaf = Labels.of(table, rows), _measurements(leaves[position])
        columns = labels.columns and next(n for n in names if set(n) == set(labels.columns))
        if law.reads_replicates:  # The columns are readings, and the loss sees their mean.
            labels, columns = labels._replace(shape=leaf.shape[:1] + leaf.shape[2:]), None
        laws[position] = law = law.matched(labels._replace(columns=columns))
        is_whole = not is_float(leaf) and (law.reads_replicates or law.components(leaf))
        leaves[position] = leaf.astype(float) if is_whole else leaf
    return Batch(laws, jax.tree.unflatten(structure, leaves), args)


def _measurements(leaf: Any) -> Any:
    if not is_array(leaf):
        leaf = as_floats(leaf, "Each of the inputs")
    if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        raise ValueError(
            "Noisy inputs must be real. Pass the real and imaginary parts as two columns, and "
            "join them with jax.lax.complex inside the loss."
        )
    if not leaf.size:
        raise ValueError(f"The inputs are empty, of shape {leaf.shape}: they have no rows to use.")
    return leaf


def call_loss(
    loss_fn: Callable[..., Any],
    params: optax.Params,
    inputs: chex.ArrayTree,
    args: Any,
    has_aux: bool = False,
) -> tuple[jax.Array, Any]:
    """The loss and its auxiliary output, or an error that says what is wrong with them."""
    try:
        result = loss_fn(params, inputs, *args)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "The model must be written with jax.numpy, so that it can be differentiated and "
            "continued to complex inputs. Replace numpy, math and scipy functions by their "
            "jax.numpy or jax.scipy namesakes (np.exp by jnp.exp), and `if` by jnp.where."
        ) from error
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        if len(jax.tree.leaves(inputs)) < 2 or not re.search(r"integer|\bint\b|bool", str(error)):
            raise
        raise ValueError(
            f"The loss needs whole numbers or a mask ({error}), but every input that omega covers "
            "is corrected as a real number. Give such an input None in omega, as in "
            "omega={'x': 0.25, 'group': None}, or pass it in args."
        ) from error
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise ValueError("With has_aux=True, the loss must return a pair (loss, aux).")
    loss, aux = result if has_aux else (result, None)
    if not (is_array(loss) or isinstance(loss, float)):
        raise ValueError(
            f"The loss must return one array, but returned a {type(loss).__name__}. For a pair "
            "(loss, aux), use corrected_loss(..., has_aux=True)."
        )
    if not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        raise ValueError(f"The loss must be real floating-point, but has type {loss.dtype}.")
    return loss, aux
