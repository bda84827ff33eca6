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
    as_arrays,
    as_parameters,
    is_array,
    is_float,
    is_list_of_numbers,
    is_opaque,
)
from ccsgd_jax._numerics._guards import when_positive
from ccsgd_jax._numerics._keys import as_key, from_words
from ccsgd_jax._numerics._plotting import pyplot
from ccsgd_jax._numerics._trees import find_state, links_after
from ccsgd_jax._numerics._trigonometry import sincos, tan_ratio
