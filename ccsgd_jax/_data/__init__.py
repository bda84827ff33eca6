"""The one way in for a user's data: a data set, and a loss bound to it."""

from ccsgd_jax._data._bound_loss import Arrays, BoundLoss, Constants, Dataset, make_task, read_table
from ccsgd_jax._data._dataset import Skeleton, count_rows, mark_rows, mesh_of_rows, replicate
from ccsgd_jax._data._programs import describe
