"""Independent draws."""

import dataclasses
import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ccsgd_jax._numerics import require_count
from ccsgd_jax.noise import StandardLaw
from ccsgd_jax.rules._base import Node, Nodes, Rule, Space


@dataclasses.dataclass(frozen=True)
class MonteCarlo(Rule):
    """The mean over `m` independent draws of V for each observation.

    It is unbiased for every law and every exact loss, whether or not rows interact. The
    simulation variance falls as 1/m.

    Examples:
        >>> import ccsgd_jax as ccsgd
        >>> correction = ccsgd.complex_correction(0.25, rule=ccsgd.rules.MonteCarlo(4))
    """

    m: int = 1

    def __post_init__(self) -> None:
        require_count(m=self.m)

    def nodes(self, space: Space, key: chex.PRNGKey) -> Nodes:
        def at(index: jax.Array) -> Node:
            real: list[jax.Array | None] = []
            imaginary = []
            for block, (standard, width) in enumerate(space.blocks):
                number, shape = index * len(space.blocks) + block, (space.rows, width)
                alone = self.m == len(space.blocks) == 1
                own = key if alone else jax.random.fold_in(key, number)
                if standard.why_no_partner is None:
                    real.append(None)
                    # Drawn flat, since a short last axis keeps XLA from vectorising.
                    draws = standard.sample_partner(own, (math.prod(shape),), space.dtype)
                    imaginary.append(draws.reshape(shape))
                else:
                    x, y = _formal_draw(standard, int(space.degree), own, shape, space.dtype)
                    real.append(x)
                    imaginary.append(y)
            return Node(imaginary, 1 / self.m, real)

        return Nodes(self.m, at)


@functools.lru_cache
def _roots_of_unity(standard: StandardLaw, degree: int) -> list[np.ndarray]:
    """Tables whose independent uniform picks sum to an X with E (U + X)^k = 0 up to `degree`.

    c times a random n-th root of unity has no moments below the n-th, which is c^n. So each table
    mends one moment and leaves the lower ones alone.
    """
    target, orders = standard.inverse_moments(degree), np.arange(degree + 1)
    factorials = np.array([math.factorial(n) for n in orders], float)
    moments, tables = (orders == 0).astype(float), []
    for n in range(2, degree + 1):
        gap = target[n] - moments[n]
        if abs(gap) > 1e-12 * abs(target[2]) ** (n / 2):
            tables.append(complex(gap) ** (1 / n) * np.exp(2j * np.pi * np.arange(n) / n))
            own = np.where(orders % n == 0, gap ** (orders // n), 0)
            moments = np.convolve(moments / factorials, own / factorials)[: degree + 1] * factorials
    return tables


def _formal_draw(
    standard: StandardLaw, degree: int, key: chex.PRNGKey, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    real = imaginary = jnp.zeros(shape, dtype)
    for number, table in enumerate(_roots_of_unity(standard, degree)):
        picks = jax.random.randint(jax.random.fold_in(key, number), shape, 0, len(table))
        real += jnp.asarray(table.real, dtype)[picks]
        imaginary += jnp.asarray(table.imag, dtype)[picks]
    return real, imaginary
