"""The stochastic spherical-radial rules of Genz and Monahan."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._arguments import require_count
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

    def nodes(self, space: Space, key: jax.Array) -> Nodes:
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
        keys = [jax.random.fold_in(key, number) for number in range(4)]
        radii, weights = _radial(keys[0], (self.repeats, rows), d, self.degree, space.dtype)
        weights /= self.repeats
        centre = 1 - weights.sum((0, 1))
        if d > 1:
            # One uniform rotation makes the rule unbiased. Cheap signs and a reflection of each
            # row's own then let the directions' errors average out over the batch.
            rotations = jax.random.orthogonal(keys[1], d, (self.repeats,), space.dtype)
            signs = jax.random.rademacher(keys[2], (self.repeats, rows, d), space.dtype)
            mirror = jax.random.normal(keys[3], (self.repeats, rows, d), space.dtype)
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


@functools.cache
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


def _radial(
    key: jax.Array, shape: tuple[int, ...], d: int, degree: int, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """Random radii and their weights, along a new first axis. The centre has the rest."""
    if degree == 3:
        square = _chi_square(key, d + 2, shape, dtype)[None]
        return jnp.sqrt(square), d / square
    # The radii's product is half of a χ² with 2d + 4 degrees, and their gap is an independent χ₃.
    twice_product = _chi_square(jax.random.fold_in(key, 2), 2 * d + 4, shape, dtype)
    gap = jnp.sqrt(_chi_square(key, 3, shape, dtype))
    total = jnp.sqrt(2 * twice_product + gap**2)
    inner, outer = twice_product / (total + gap), (total + gap) / 2
    weights = jnp.stack([(outer**2 - d - 2) / inner**2, (d + 2 - inner**2) / outer**2])
    return jnp.stack([inner, outer]), weights * d / (gap * total)


def _chi_square(key: jax.Array, degrees: int, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """χ² draws without a rejection loop: each exponential brings two degrees."""
    pairs, odd = divmod(degrees, 2)
    uniform = jax.random.uniform(key, (pairs + 2 * odd, *shape), dtype)
    exponentials = -2 * jnp.log1p(-uniform[: pairs + odd] * (1 - jnp.finfo(dtype).eps))
    total = exponentials[:pairs].sum(0) + jnp.finfo(dtype).eps
    if odd:  # Box-Muller
        total += exponentials[pairs] * jnp.cos(uniform[-1] * (math.pi / 2)) ** 2
    return total
