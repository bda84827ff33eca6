"""Where each primitive puts an operand's row axis.

A missing or doubtful case is `RowMixing.SUMMED`, which is true of any linear map.
"""

import math
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from ccsgd_jax._compat import array_type
from ccsgd_jax._continuation._dependence import RowMixing

ELEMENTWISE = frozenset(
    """add add_any sub neg mul div select_n convert_element_type reduce_precision copy copy_p real
    imag conj complex stop_gradient name device_put sharding_constraint reshard layout_constraint
    pvary max""".split()
)
COLLECTIVES = frozenset(
    """psum psum_invariant all_gather all_gather_invariant all_to_all ppermute
    reduce_scatter""".split()
)


def _without(axis: int, removed: Sequence[int]) -> int | None:
    return None if axis in removed else axis - sum(other < axis for other in removed)


def _dot(eqn: JaxprEqn, position: int, axis: int) -> int | None:
    contracted, batch = eqn.params["dimension_numbers"]
    if axis in batch[position]:
        return list(batch[position]).index(axis)
    free = _without(axis, [*contracted[position], *batch[position]])
    before = len(batch[0]) if position == 0 else array_type(eqn.invars[0]).ndim - len(contracted[0])
    return None if free is None else before + free


def _gather(eqn: JaxprEqn, axis: int, rows: int) -> int | None:
    numbers = eqn.params["dimension_numbers"]
    if axis in numbers.operand_batching_dims:
        batch = [d for d in range(array_type(eqn.outvars[0]).ndim) if d not in numbers.offset_dims]
        return batch[numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]]
    kept = _without(axis, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    whole = eqn.params["slice_sizes"][axis] == rows
    return numbers.offset_dims[kept] if kept is not None and whole else None


def _scatter_update(eqn: JaxprEqn, axis: int) -> int | None:
    numbers = eqn.params["dimension_numbers"]
    if axis not in numbers.update_window_dims:
        return None
    absent = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    window = [d for d in range(array_type(eqn.outvars[0]).ndim) if d not in absent]
    return window[numbers.update_window_dims.index(axis)]


def _moved(eqn: JaxprEqn, position: int, axis: int) -> int | None:
    params, name = eqn.params, eqn.primitive.name
    before, after = array_type(eqn.invars[position]).shape, array_type(eqn.outvars[0]).shape
    match name:
        case "broadcast_in_dim":
            return params["broadcast_dimensions"][axis]
        case "transpose":
            return list(params["permutation"]).index(axis)
        case "reshape" if params["dimensions"] is None:
            leading = math.prod(before[:axis])
            fits = (d for d in range(len(after)) if math.prod(after[:d]) == leading)
            return next((d for d in fits if after[d] == before[axis]), None)
        case "squeeze":
            return _without(axis, params["dimensions"])
        case "reduce_sum":
            return _without(axis, params["axes"])
        case "unstack":
            return _without(axis, [params["axis"]])
        case "stack":
            return axis + (params["axis"] <= axis)
        case "dot_general":
            return _dot(eqn, position, axis)
        case "gather":
            return _gather(eqn, axis, before[axis])
        case "scatter" | "scatter-add" | "scatter-sub":
            return axis if position == 0 else _scatter_update(eqn, axis)
        case "conv_general_dilated":
            inputs, _, outputs = params["dimension_numbers"]
            is_batch = position == 0 and axis == inputs[0] and params["batch_group_count"] == 1
            return outputs[0] if is_batch else None
        case "rev":
            untouched = axis not in params["dimensions"]
        case "cumsum" | "split":
            untouched = axis != params["axis"]
        case "pad":
            untouched = not any(params["padding_config"][axis])
        case "fft":
            untouched = axis < len(before) - len(params["fft_lengths"])
        case "reduce_window_sum":
            sizes = ("window_dimensions", "window_strides", "base_dilation")
            untouched = all(params[s][axis] == 1 for s in sizes) and not any(
                params["padding"][axis]
            )
        case "slice" | "dynamic_slice" | "dynamic_update_slice" | "concatenate" | "tile":
            untouched = len(before) == len(after)  # the caller compares the sizes
        case _:
            untouched = name in ELEMENTWISE and len(eqn.outvars) == 1
    return axis if untouched else None


def rows_after(eqn: JaxprEqn, position: int, rows: int) -> int:
    """The `Dependence.rows` of a map that is linear in its operand at `position`."""
    if eqn.primitive.name in COLLECTIVES:
        return RowMixing.ACROSS_DEVICES
    if rows < 0:
        return rows
    axis = _moved(eqn, position, rows)
    if (
        axis is None
        or array_type(eqn.outvars[0]).shape[axis] != array_type(eqn.invars[position]).shape[rows]
    ):
        return RowMixing.SUMMED
    return axis


def contracts_rows(eqn: JaxprEqn, left: int, right: int) -> bool:
    """Whether a product pairs each row of its left operand with the same row of its right."""
    if eqn.primitive.name != "dot_general":
        return False
    return (left, right) in zip(*eqn.params["dimension_numbers"][0], strict=True)
