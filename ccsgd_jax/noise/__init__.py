"""Laws of measurement error, and the partners that cancel them."""

from ccsgd_jax.noise._admissibility import Verdict, admissibility
from ccsgd_jax.noise._bounded import (
    Arcsine,
    Binomial,
    DiscreteUniform,
    Epanechnikov,
    Semicircle,
    SymmetricBeta,
    ThreePoint,
    Triangular,
    TwoPoint,
    Uniform,
)
from ccsgd_jax.noise._by_row import (
    is_gaussian,
    row_covariances,
    select_rows,
    sources,
    varies_by_row,
)
from ccsgd_jax.noise._columns import Columns, LinearMap
from ccsgd_jax.noise._estimates import (
    Pooled,
    estimate_from_replicates,
    estimate_from_validation,
    from_reliability,
)
from ccsgd_jax.noise._from_mgf import FromMGF
from ccsgd_jax.noise._gaussian import NORMAL, Gaussian
from ccsgd_jax.noise._law import Law
from ccsgd_jax.noise._omega import as_laws, laws_by_leaf
from ccsgd_jax.noise._partnerless import Gamma, Laplace, Moments, StudentT
from ccsgd_jax.noise._replicates import Replicates, reading_error
from ccsgd_jax.noise._standard import Component, StandardLaw
from ccsgd_jax.noise._table import Table

__all__ = [
    "Arcsine",
    "Binomial",
    "Columns",
    "DiscreteUniform",
    "Epanechnikov",
    "FromMGF",
    "Gamma",
    "Gaussian",
    "Laplace",
    "Law",
    "LinearMap",
    "Moments",
    "Replicates",
    "Semicircle",
    "StudentT",
    "SymmetricBeta",
    "Table",
    "ThreePoint",
    "Triangular",
    "TwoPoint",
    "Uniform",
    "Verdict",
    "admissibility",
    "estimate_from_replicates",
    "estimate_from_validation",
    "from_reliability",
]
