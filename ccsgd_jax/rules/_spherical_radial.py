"""The stochastic spherical-radial rules of Genz and Monahan."""

import dataclasses
import functools
import itertools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._numerics import require_count
from ccsgd_jax.noise import NORMAL
from ccsgd_jax.rules._base import Node, Nodes, Rule, Space
from ccsgd_jax.rules._monte_carlo import MonteCarlo

# The rotation costs dimension³, and degree 5 has dimension² nodes.
_LARGEST_DIMENSION = {3: 2048, 5: 64}
# Above this size a batch whose rows interact is not treated as one observation.
_LARGEST_JOINT_DIMENSION = 16


@dataclasses.dataclass(frozen=True)
class SphericalRadial(Rule):
    """Randomly rotated directions at random radii, weighted to be exact up to `degree`.

    It is unbiased for every exact loss under Gaussian noise, and its variance comes only from
    terms above `degree`. With d variables in a row, degree 3 evaluates the loss d + 1 times, and
    degree 5 about d² + 3d + 3 times. Where its weights would be wrong (rows that interact,
    replicates), it makes equally many independent draws instead.

    Args:
        degree: 3 or 5.
        repeats: how many independent copies of the rule are averaged.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> correction = ccsgd.complex_correction(0.25, rule=ccsgd.rules.SphericalRadial())
    """

    degree: int = 3
    repeats: int = 1

    def __post_init__(self) -> None:
        require_count(repeats=self.repeats)
        if self.degree not in _LARGEST_DIMENSION:
            raise ValueError(f"SphericalRadial has degree 3 or 5; got {self.degree!r}.")

    def evaluations(self, dimension: int) -> int:
        """How many times the loss is evaluated."""
        radii = self.degree // 2
        return 1 + self.repeats * radii * len(_sphere(dimension, self.degree)[1])

    def nodes(self, space: Space, key: chex.PRNGKey) -> Nodes:
        d, rows = space.dimension, space.rows
        if not space.is_gaussian:
            raise ValueError(
                "SphericalRadial needs Gaussian noise. Use rules.MonteCarlo(m), rules.Gauss(nodes) "
                "or rule=None."
            )
        if space.why_only_draws or (space.interacting and d > _LARGEST_JOINT_DIMENSION):
            per_row = min(space.row_width, _LARGEST_DIMENSION[self.degree])
            return MonteCarlo(self.evaluations(per_row)).nodes(space, key)
        if d > _LARGEST_DIMENSION[self.degree]:
            raise ValueError(
                f"SphericalRadial of degree {self.degree} takes at most "
                f"{_LARGEST_DIMENSION[self.degree]} noise variables in a row; this loss has {d}. "
                "Use rules.MonteCarlo(m)."
            )
        points, shares = (jnp.asarray(x, space.dtype) for x in _sphere(d, self.degree))
        # One draw serves everything, since each generator costs compile time.
        per_row = d + 2 if self.degree == 3 else 2 * d + 7
        count = rows * per_row + (d * d if d > 1 else 0)
        draws = NORMAL.sample_partner(key, (self.repeats, count), space.dtype)
        normal = draws[:, : rows * per_row].reshape(self.repeats, rows, per_row)
        radii, weights = _radial(normal, d, self.degree)
        weights /= self.repeats
        centre = 1 - weights.sum((0, 1))
        if d > 1:
            # One uniform rotation makes the rule unbiased. Cheap signs and a reflection of each
            # row's own, independent of its radii, let the directions' errors average out.
            q, r = jnp.linalg.qr(draws[:, -d * d :].reshape(self.repeats, d, d))
            rotations = q * _signs(jnp.diagonal(r, axis1=1, axis2=2))[:, None]
            mirror = normal[..., :d]
            signs = _signs(normal[..., 1 : d + 1])
            mirror *= jax.lax.rsqrt(jnp.sum(mirror**2, -1, keepdims=True) / 2)
        grid = (len(radii), self.repeats, len(points))

        def at(index: jax.Array) -> Node:
            shell, repeat, point = jnp.unravel_index(jnp.maximum(index - 1, 0), grid)
            direction = points[point]
            if d > 1:
                direction = signs[repeat] * jnp.sum(rotations[repeat] * direction, -1)
                direction -= mirror[repeat] * jnp.sum(mirror[repeat] * direction, -1, keepdims=True)
            radius = radii[shell, repeat]
            weight = jnp.where(index == 0, centre, weights[shell, repeat] * shares[point])
            variables = jnp.where(index == 0, 0, radius[:, None] * direction)
            return Node(space.split(variables), weight, size=jnp.sqrt(jnp.mean(radius**2) / d))

        return Nodes(1 + math.prod(grid), at)


@functools.lru_cache
def _sphere(d: int, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """A rule on the unit sphere, with one point of each opposite pair."""
    if degree == 3 or d == 1:
        return np.eye(d), np.full(d, 1 / d)
    if d == 2:
        angles = np.arange(3) * np.pi / 3
        return np.stack([np.cos(angles), np.sin(angles)], 1), np.full(3, 1 / 3)
    if d == 3:  # the icosahedron
        golden = (1 + math.sqrt(5)) / 2
        corners = [np.roll([0, side, golden], turn) for side in (1, -1) for turn in range(3)]
        return np.array(corners) / math.hypot(1, golden), np.full(6, 1 / 6)
    # A simplex's vertices and the midpoints of its edges.
    vertices = np.linalg.svd(np.eye(d + 1) - 1 / (d + 1))[0][:, :d]
    points = np.array([*vertices, *(a + b for a, b in itertools.combinations(vertices, 2))])
    weights = np.full(len(points), 4 * (d - 1) ** 2 / d)
    weights[: d + 1] = d * (7 - d)
    return points / np.linalg.norm(points, axis=1, keepdims=True), weights / (d + 1) ** 2 / (d + 2)


def _signs(x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, -1, 1).astype(x.dtype)


def _radial(normal: jax.Array, d: int, degree: int) -> tuple[jax.Array, jax.Array]:
    """Random radii and their weights, along a new first axis. The centre has the rest."""
    if degree == 3:
        square = jnp.sum(normal**2, -1)[None]
        return jnp.sqrt(square), d / square
    # The radii's product is half of a χ² with 2d + 4 degrees, and their gap is an independent χ₃.
    twice_product = jnp.sum(normal[..., :-3] ** 2, -1)
    gap = jnp.sqrt(jnp.sum(normal[..., -3:] ** 2, -1))
    total = jnp.sqrt(2 * twice_product + gap**2)
    inner, outer = twice_product / (total + gap), (total + gap) / 2
    weights = jnp.stack([(outer**2 - d - 2) / inner**2, (d + 2 - inner**2) / outer**2])
    return jnp.stack([inner, outer]), weights * d / (gap * total)
