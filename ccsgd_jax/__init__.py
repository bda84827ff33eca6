"""Train on noisy inputs and get the model that clean inputs would have given."""

from ccsgd_jax import losses, schedules
from ccsgd_jax._averaging import averaged_params, polyak_average, step_weighted_average

__all__ = [
    "averaged_params",
    "losses",
    "polyak_average",
    "schedules",
    "step_weighted_average",
]
