"""A user's loss as a function of flat parameters and a chunk of rows, fit to key JAX's cache."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ccsgd_jax._data import Skeleton, describe
from ccsgd_jax._inference._solver._chunked import Rows, running_on
from ccsgd_jax._inference._solver._layout import Layout, identity_of


@dataclasses.dataclass(frozen=True)
class Objective:
    """The static part of a fit, whose data are (one law or None for each input, inputs, args).

    Two objectives are equal if they trace to the same program. So a lambda in a loop is compiled
    once, and a function is compiled afresh when a global that it reads has changed.
    """

    function: Callable[..., Any] = dataclasses.field(compare=False)
    layout: Layout
    skeleton: Skeleton
    mesh: Mesh | None
    fingerprint: Any = None

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        layout: Layout,
        theta: np.ndarray,
        rows: Rows,
        *known_by: Any,
    ) -> "Objective":
        """`known_by` are the user's functions inside `function`."""
        objective = cls(function, layout, rows.skeleton, rows.mesh)
        traced = jax.make_jaxpr(objective.call)(theta, rows.blank(1).by_row, rows.shared)
        if len(traced.out_avals) != 1:
            raise ValueError("The function must return one array, without auxiliary outputs.")
        digest = hashlib.blake2b()
        describe(traced, digest.update)
        names = tuple(identity_of(part) for part in (function, *known_by))
        return dataclasses.replace(objective, fingerprint=(names, digest.digest()))

    def call(self, theta: jax.Array, by_row: list[Any], shared: list[Any]) -> Any:
        """The function at the measured inputs."""
        laws, inputs, args = self.skeleton.merge(by_row, shared)
        leaves, structure = jax.tree.flatten(inputs)
        seen = [x if law is None else law.observed(x) for law, x in zip(laws, leaves, strict=True)]
        return self.function(
            self.layout.unflatten(theta), jax.tree.unflatten(structure, seen), *args
        )

    def plain(self, theta: jax.Array, by_row: list[Any], shared: list[Any]) -> jax.Array:
        """The uncorrected loss of a batch."""
        return jnp.mean(self.call(theta, by_row, shared))

    def excess(self, theta: jax.Array, by_row: list[Any], shared: list[Any], summed: bool) -> Any:
        """The part of a one-row loss that a longer batch counts once, not once for each row."""
        once = self.plain(theta, [leaf[:1] for leaf in by_row], shared)
        twice = self.plain(theta, [jnp.concatenate([leaf[:1]] * 2) for leaf in by_row], shared)
        return 2 * once - (twice if summed else 2 * twice)


def each_row(function: Callable[..., Any]) -> Callable[..., Any]:
    """Map `function` over the rows of its arguments, which it sees as batches of one."""
    return lambda *data: jax.vmap(function)(*jax.tree.map(lambda leaf: leaf[:, None], data))


def compiled(function: Callable[..., Any], static_argnums: tuple[int, ...]) -> Callable[..., Any]:
    """`jax.jit` for a function of an objective, with the options that suit small programs."""

    @functools.cache
    def jitted() -> Callable[..., Any]:
        return jax.jit(function, static_argnums=static_argnums, compiler_options=_options())

    def run(objective: Objective, *args: Any) -> Any:
        with running_on(objective.mesh):
            return jitted()(objective, *args)

    return run


@functools.cache
def _options() -> dict[str, Any]:
    # On a CPU, XLA's library fusions write out every broadcast before they reduce it, which makes
    # these programs seven times as slow. XLA refuses an option once it has retired it.
    options = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_backend_optimization_level": 1}
    try:
        jax.jit(lambda: (), compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options
