"""The error on a row, as variances, shared sources and shapes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from ccsgd_jax._continuation import Mode, hoisted
from ccsgd_jax._deconvolution._shapes import Density, shape_table
from ccsgd_jax.noise import NORMAL, Law, StandardLaw, varies_by_row


class RowErrors(NamedTuple):
    """The covariance diag(variances) + sources @ sourcesᵀ, and the parts that are not Gaussian.

    For a batch, each array has a first axis of the rows, or of length 1 if they share it.
    """

    variances: jax.Array
    sources: jax.Array
    shapes: tuple[Density, ...] = ()

    @property
    def diagonal(self) -> jax.Array:
        return self.variances + jnp.sum(self.sources**2, -1)

    @property
    def is_shared(self) -> bool:
        return len(self.variances) == len(self.sources) == 1

    def times(self, vector: jax.Array) -> jax.Array:
        return self.variances * vector + self.sources @ (vector @ self.sources)

    def map(self, function: Callable[[jax.Array], Any]) -> "RowErrors":
        """Applies `function` to each array that has an entry for each column."""
        shapes = tuple(s._replace(variances=function(s.variances)) for s in self.shapes)
        return RowErrors(function(self.variances), function(self.sources), shapes)

    def over_rows(self, function: Callable[..., Any], *rows: Any, at_once: int = 0) -> Any:
        """Maps `function(error, *row)`. What depends only on a shared error is computed once.

        With `at_once`, so many rows are taken at a time, and the function returns one array.
        """

        def of_rows(index: Any) -> Any:
            error = self.map(lambda x: x[0] if len(x) == 1 else x[index])
            axes = self.map(lambda x: None if len(x) == 1 else 0)
            axes = axes._replace(shapes=tuple(s._replace(table=None) for s in axes.shapes))  # type: ignore[arg-type]
            return jax.vmap(function, (axes, *[0] * len(rows)))(error, *(x[index] for x in rows))

        count = len(rows[0])
        if not 0 < at_once < count:
            return of_rows(slice(None))
        chunks = jnp.arange(-(-count // at_once) * at_once).reshape(-1, at_once) % count
        shared, program = hoisted(jax.make_jaxpr(of_rows)(chunks[0]))
        (found,) = jax.lax.map(lambda chunk: program(Mode(), [*shared, chunk]), chunks)
        return found.reshape(-1, *found.shape[2:])[:count]


def gaussian_draw(key: chex.PRNGKey, variances: jax.Array, factor: jax.Array) -> jax.Array:
    """A draw with the covariance diag(variances) + factor @ factorᵀ."""
    width, rank = factor.shape
    normals = NORMAL.sample(key, (width + rank,), factor.dtype)
    return jnp.sqrt(variances) * normals[:width] + factor @ normals[width:]


def error_on(
    laws: Sequence[Law | None], leaves: Sequence[jax.Array], scale: jax.Array
) -> RowErrors:
    """The error on the leaves' entries and on clean columns after them, in units of `scale`."""
    width, start = len(scale), 0
    variances, sources = jnp.zeros((1, width)), [jnp.zeros((1, width, 0))]
    shapes: dict[StandardLaw, Any] = {}
    for law, leaf in zip(laws, leaves, strict=True):
        size = math.prod(leaf.shape[1:])
        rows = leaf if any(varies_by_row(law, leaf.shape)) else leaf[:1]
        padding = (0, 0), (start, width - start - size)
        for part in law.components(rows) if law else ():
            if part.vanishing:
                continue
            sd, count = math.sqrt(part.standard.moments(2)[2]), math.prod(part.shape[1:])

            def moved(variables: jax.Array, part: Any = part, padding: Any = padding) -> jax.Array:
                spread = part.spread(
                    jnp.broadcast_to(variables.reshape(part.shape[1:]), part.shape)
                )
                return jnp.pad(spread.reshape(len(spread), -1), padding) / scale

            if not part.entrywise:
                sources.append(jax.vmap(moved, out_axes=2)(sd * jnp.eye(count)))
                continue
            own = moved(jnp.full(count, sd)) ** 2
            variances += own
            shapes[part.standard] = shapes.get(part.standard, 0) + own
        start += size
    most = max(map(len, sources))
    joined = jnp.concatenate([jnp.broadcast_to(x, (most, *x.shape[1:])) for x in sources], 2)
    tables = [(shape_table(standard), own) for standard, own in shapes.items()]
    found = tuple(Density(jnp.asarray(table), own) for table, own in tables if table is not None)
    return RowErrors(variances, joined, found).map(lambda x: x.astype(jnp.float32))
