"""Solves estimating equations, from the naive fit to the corrected root and its sandwich."""

from ccsgd_jax._inference._solver._additivity import Reduction, find_reduction
from ccsgd_jax._inference._solver._chunked import Chunk, Rows, chunk_size
from ccsgd_jax._inference._solver._equations import Equations, Evaluation, FitError, NoMinimum, Path
from ccsgd_jax._inference._solver._layout import Layout, as_floats, flatten, in_float64
from ccsgd_jax._inference._solver._loss_equations import LossEquations
from ccsgd_jax._inference._solver._naive import Minimum, minimise
from ccsgd_jax._inference._solver._newton import Box
from ccsgd_jax._inference._solver._nuisance import Pooled, nuisance
from ccsgd_jax._inference._solver._objective import Objective, compiled
from ccsgd_jax._inference._solver._replicates import lone_readings
from ccsgd_jax._inference._solver._root import Root, follow
from ccsgd_jax._inference._solver._rule_search import candidate_rules, estimator_name, solve_checked
from ccsgd_jax._inference._solver._sandwich import Uncertainty, cluster_codes, sandwich
from ccsgd_jax._inference._solver._setup import MOST_PARAMETERS, check_size, gather_rows, trace
