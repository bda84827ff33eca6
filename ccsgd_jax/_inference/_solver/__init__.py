"""Solves estimating equations, from the naive fit to the corrected root and its sandwich."""

from ccsgd_jax._inference._solver._equations import Equations, Evaluation, FitError, NoMinimum, Path
from ccsgd_jax._inference._solver._loss_equations import LossEquations, bind_flat
from ccsgd_jax._inference._solver._naive import Minimum, descend, minimise
from ccsgd_jax._inference._solver._newton import Box
from ccsgd_jax._inference._solver._nuisance import nudges, nuisance
from ccsgd_jax._inference._solver._parameters import FlatParams, check_size
from ccsgd_jax._inference._solver._replicates import lone_readings
from ccsgd_jax._inference._solver._root import Root, follow
from ccsgd_jax._inference._solver._rule_search import candidate_rules, estimator_name, solve_checked
from ccsgd_jax._inference._solver._sandwich import Uncertainty, sandwich
