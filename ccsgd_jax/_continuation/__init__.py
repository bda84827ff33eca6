"""From a real function to its complex continuation: trace real, evaluate in pairs."""

from ccsgd_jax._continuation._bottleneck import Bottleneck, narrowest
from ccsgd_jax._continuation._dependence import Dependence, Kind, RowMixing
from ccsgd_jax._continuation._floor import apparent_floor, proven_floor
from ccsgd_jax._continuation._graph import Program
from ccsgd_jax._continuation._growth import GrowthControl
from ccsgd_jax._continuation._idioms import alters_gradient, is_batch_statistic
from ccsgd_jax._continuation._origin import Origin
from ccsgd_jax._continuation._pairs import Mode, Pair
from ccsgd_jax._continuation._programs import as_written, constant_output, continuation, hoisted
from ccsgd_jax._continuation._refusals import (
    BY_DECONVOLUTION,
    NotAnalyticError,
    locate,
    needs_growth_control,
    not_analytic,
)
from ccsgd_jax._continuation._slope_bounds import treats_rows_alike, with_slope_bounds
