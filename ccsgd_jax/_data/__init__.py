"""The one way in for a user's data: a data set, and a loss bound to it."""

from ccsgd_jax._data._additivity import (
    Additivity,
    agree,
    each_row,
    find_additivity,
    grows_with_copies,
    on_copies,
    penalty,
)
from ccsgd_jax._data._bound_loss import BoundLoss, Carried, Constants, arranged, bind_loss
from ccsgd_jax._data._chunked import chunk_size, chunks, real_rows
from ccsgd_jax._data._clusters import cluster_codes, cluster_labels
from ccsgd_jax._data._compiled import Compiled, by_shapes, fingerprint
from ccsgd_jax._data._dataset import Arrays, Dataset, count_rows, in_precision
from ccsgd_jax._data._devices import mesh_of_rows, on_host, on_mesh, place, replicate
from ccsgd_jax._data._row_losses import row_losses
from ccsgd_jax._data._squared_error import Response
