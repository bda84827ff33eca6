"""Small tools that know nothing of noise or losses: arrays, labels, keys, sines and guards."""

from ccsgd_jax._numerics._arguments import (
    require,
    require_count,
    require_non_negative,
    require_positive,
    require_probability,
    require_tuple,
)
from ccsgd_jax._numerics._arrays import (
    as_array,
    as_floats,
    as_parameters,
    in_float64,
    is_array,
    is_float,
    is_key,
    is_list_of_numbers,
    is_opaque,
)
from ccsgd_jax._numerics._guards import can_call_host, guard
from ccsgd_jax._numerics._keys import as_key, from_words, generator
from ccsgd_jax._numerics._labels import (
    Axes,
    Labels,
    aligned,
    axes_of,
    column_names,
    column_order,
    in_columns,
    labels_of,
)
from ccsgd_jax._numerics._plotting import pyplot
from ccsgd_jax._numerics._trees import combine, find_state, is_none, links_after, partition
from ccsgd_jax._numerics._trigonometry import sincos, tan_ratio
