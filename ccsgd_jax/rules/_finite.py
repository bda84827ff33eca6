"""Deterministic rules: Gauss products, and finite signed rules for polynomials."""

import collections
import dataclasses
import functools
import itertools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._numerics import require_count
from ccsgd_jax.noise import StandardLaw
from ccsgd_jax.rules._base import LARGEST_DEGREE, Node, Nodes, Rule, Space

LARGEST_RULE = 100_000


def _refuse_if_large(name: str, count: float, space: Space) -> None:
    if space.why_only_draws:
        raise ValueError(
            f"{name} does not apply, because {space.why_only_draws}. Use rules.MonteCarlo(m)."
        )
    if count > LARGEST_RULE:
        scope = "the batch, whose rows interact," if space.interacting else "a row"
        raise ValueError(
            f"{name} would need more than {LARGEST_RULE:,} nodes, since {scope} has "
            f"{space.dimension} noise variables. Use rules.SphericalRadial() or "
            "rules.MonteCarlo(m), which are unbiased in any dimension."
        )


def _relative_size(variables: jax.Array, space: Space) -> jax.Array:
    variance = sum(standard.moments(2)[2] * width for standard, width in space.blocks)
    return jnp.sqrt(jnp.sum(variables**2) / float(variance))


@dataclasses.dataclass(frozen=True, init=False)
class Gauss(Rule):
    """The product of Gauss rules for V, with `nodes` points for each noise variable.

    It has no simulation variance, and is exact for polynomials of degree below 2 × `nodes`. For
    other losses it has a bias, which falls quickly as `nodes` grows. With d variables in a row it
    evaluates the loss about `nodes`ᵈ / 2 times; more than 100,000 is refused.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> correction = ccsgd.complex_correction(0.25, rule=ccsgd.rules.Gauss(5))
    """

    points: int

    def __init__(self, nodes: int) -> None:
        require_count(nodes=nodes)
        object.__setattr__(self, "points", int(nodes))

    def __repr__(self) -> str:
        return f"Gauss({self.points})"

    def nodes(self, space: Space, key: chex.PRNGKey) -> Nodes:
        if space.why_no_partner:
            raise ValueError(
                f"Gauss rules need a partner law, but {space.why_no_partner}. Use rules.Exact()."
            )
        d = space.dimension
        total = (self.points ** min(d, 64) + 1) // 2
        _refuse_if_large(repr(self), total, space)
        rules = [standard.partner_rule(self.points) for standard, _ in space.blocks]
        table = np.repeat(np.array(rules), [width for _, width in space.blocks], axis=0)
        strides = self.points ** np.arange(d)

        def at(index: jax.Array) -> Node:
            digits = index // jnp.asarray(strides, jnp.int32) % self.points
            variables, weights = jnp.asarray(table, space.dtype)[jnp.arange(d), :, digits].T
            # The second half of the grid mirrors the first, and has the same real parts.
            copies = jnp.where(2 * index + 1 == self.points**d, 1, 2)
            size = _relative_size(variables, space)
            return Node(space.split(variables), copies * weights.prod(), size=size)

        return Nodes(total, at, unbiased=space.degree < 2 * self.points, random=False)


@dataclasses.dataclass(frozen=True)
class Exact(Rule):
    """A finite signed rule that is exact for a polynomial loss, from the noise's moments alone.

    The law needs no partner, so it may be Laplace or skewed. Up to degree 3 the rule has one node
    for each noise variable in a row (three if the law is skewed), in any dimension. Degree p up to
    16 takes of the order of d^⌊p/2⌋ nodes; more than 100,000 is refused.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> correction = ccsgd.complex_correction(0.25, rule=ccsgd.rules.Exact())
    """

    @staticmethod
    def evaluations(space: Space) -> float:
        """A bound on how many times the loss is evaluated; infinite if there is no rule."""
        if space.degree > LARGEST_DEGREE:
            return math.inf
        d, degree = space.dimension, int(space.degree)
        lines = [_line(standard, degree, d)[0] for standard, _ in space.blocks]
        points, halved = max(map(len, lines)), not any(line.real.any() for line in lines)
        off_centre = sum(math.comb(d, s) * points**s for s in range(1, degree // 2 + 1))
        return 1 + off_centre // (2 if halved else 1)

    def nodes(self, space: Space, key: chex.PRNGKey) -> Nodes:
        if space.degree > LARGEST_DEGREE:
            raise ValueError(
                f"rules.Exact() needs a polynomial loss of degree at most {LARGEST_DEGREE} in the "
                "inputs. Use rule=None."
            )
        _refuse_if_large("rules.Exact()", self.evaluations(space) if space.degree > 3 else 0, space)
        axes, values, weights = _sparse_grid(space.blocks, int(space.degree))

        def scatter(part: np.ndarray, index: jax.Array) -> jax.Array:
            zeros = jnp.zeros(space.dimension, space.dtype)
            return zeros.at[jnp.asarray(axes)[index]].add(jnp.asarray(part, space.dtype)[index])

        def at(index: jax.Array) -> Node:
            real = space.split(scatter(values.real, index)) if values.real.any() else None
            weight = jnp.asarray(weights, space.dtype)[index]
            return Node(space.split(scatter(values.imag, index)), weight, real)

        return Nodes(len(weights), at, random=False)


@functools.lru_cache
def _line(standard: StandardLaw, degree: int, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """The non-zero complex nodes and the weights of a rule with one variable's inverse moments."""
    if degree > 3 and standard.why_no_partner is None:
        nodes, weights = standard.partner_rule(degree // 2 + 1)
        off_centre = np.abs(nodes) > 1e-9 * nodes[-1]
        return 1j * nodes[off_centre], weights[off_centre]
    degree = max(degree, 2)
    moments = standard.inverse_moments(degree)
    sd, powers = math.sqrt(-moments[2]), np.arange(1, degree + 1)
    standard = moments[1:] / sd**powers
    # Far nodes keep the weights of many variables from summing to a large negative centre.
    step = math.sqrt(dimension) if degree <= 3 else 1.25
    nodes = step * ((powers + 1) // 2) * (-1.0) ** powers
    if not np.any(np.abs(standard[::2]) > 1e-12):
        even = 2 * (degree // 2)
        nodes, powers, standard = 1j * nodes[:even], powers[:even], standard[:even]
    return sd * nodes + 0j, np.linalg.solve(nodes ** powers[:, None], standard).real


@functools.lru_cache(maxsize=32)
def _sparse_grid(
    blocks: tuple[tuple[StandardLaw, int], ...], degree: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each node's non-zero coordinates, their values, and its weight.

    With D_i one variable's rule minus evaluation at 0, the full product is the sum over sets S of
    the product of D_i over S. Each D_i lowers the degree by two, so sets above degree/2 vanish.
    """
    dimension, order = sum(width for _, width in blocks), max(degree // 2, 1)
    differences = []
    for standard, width in blocks:
        nodes, weights = _line(standard, degree, dimension)
        differences += [[*zip(nodes, weights, strict=True), (0, -weights.sum())]] * width
    grid: dict[tuple, float] = collections.defaultdict(float)
    for size in range(min(order, dimension) + 1):
        for axes in itertools.combinations(range(dimension), size):
            for picks in itertools.product(*(differences[axis] for axis in axes)):
                node = [(axis, x) for axis, (x, _) in zip(axes, picks, strict=True) if x]
                # A node and its conjugate give the same real part.
                if next((x.imag for _, x in node if x.imag), 0) < 0:
                    node = [(axis, x.conjugate()) for axis, x in node]
                rounded = tuple((axis, complex(f"{x:.14e}")) for axis, x in node)
                grid[rounded] += math.prod(weight for _, weight in picks)
    kept = {node: weight for node, weight in grid.items() if node or abs(weight) > 1e-11}
    table = np.array([[*node, *[(0, 0)] * (order - len(node))] for node in kept], complex)
    return table[..., 0].real.astype(np.int32), table[..., 1], np.array(list(kept.values()))
