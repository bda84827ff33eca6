"""A compiled training loop that checks the correction against held-out rows."""

from ccsgd_jax._train._api import train
from ccsgd_jax._train._result import TrainResult
