"""Where a noise law, a continuation and a rule meet. `_estimator` has the formula."""

from ccsgd_jax._correction._batch import Batch, call_loss, read_arrays, read_batch, row_labels
from ccsgd_jax._correction._chunks import rows_at_once
from ccsgd_jax._correction._corrected_loss import (
    Estimate,
    check_options,
    corrected_loss,
    default_rule,
    estimate,
)
from ccsgd_jax._correction._giving_way import History
from ccsgd_jax._correction._lost_state import refuse_changed_arguments, refuse_dropped_updates
from ccsgd_jax._correction._noisy_loss import NoisyLoss
from ccsgd_jax._correction._passed_gradients import (
    SAME_STEP,
    guard_incoming,
    require_first_in_chain,
    require_outside,
)
from ccsgd_jax._correction._runaway import RunawayWarning, headroom, warn_if_pending, warn_once
from ccsgd_jax._correction._tails import HeavyTailWarning, frequency_load
