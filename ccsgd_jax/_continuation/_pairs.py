"""Complex numbers as pairs of real arrays, and the settings of one evaluation."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ccsgd_jax._continuation._growth import GrowthControl


class Pair(NamedTuple):
    """The value re + i im.

    Attributes:
        re: the real part.
        im: the imaginary part.
        plain: the value at the observed inputs, carried only where growth control needs it.
        over_cap: under growth control, the largest share of any earlier nonlinearity's units
            that is over the cap. A nonlinearity that is not pushed back gives instead how many
            times its cap it has reached, if that is more than 1.
        frequency: in a probe, for each entry, a bound on how fast it oscillates as the inputs move
            along their imaginary part. None stands for 0.
    """

    re: jax.Array
    im: jax.Array
    plain: jax.Array | None = None
    over_cap: jax.Array | None = None
    frequency: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mode:
    """The settings of one evaluation.

    Attributes:
        growth: the control at nonlinearities.
        node_size: the RMS of this node's variables, relative to that of a plain draw.
        row_weights: a factor for each row's term, applied where the rows are summed.
        carries_plain: whether pairs carry `plain`.
        probes_frequency: whether pairs carry `frequency`.
        pushes: whether growth control's penalty acts after the last layer too.
    """

    growth: GrowthControl | None = None
    node_size: jax.Array | float = 1.0
    row_weights: jax.Array | None = None
    carries_plain: bool = dataclasses.field(default=False, metadata={"static": True})
    probes_frequency: bool = dataclasses.field(default=False, metadata={"static": True})
    pushes: bool = dataclasses.field(default=True, metadata={"static": True})

    def pair(self, value: Any) -> Pair:
        """`value` with every field that this mode uses, as loops and branches require."""
        if not isinstance(value, Pair):
            value = jnp.asarray(value)
            value = Pair(value, jnp.zeros_like(value), value if self.carries_plain else None)
        if value.over_cap is None and self.growth is not None:
            value = value._replace(over_cap=jnp.zeros_like(value.re, jnp.float32, shape=()))
        if value.frequency is None and self.probes_frequency:
            value = value._replace(frequency=jnp.zeros_like(value.re, jnp.float32))
        return value

    def weigh(self, value: Pair, axis: int) -> Pair:
        """`value` times the row weights, which run along `axis`."""
        if self.row_weights is None:
            return value
        shape = [-1 if index == axis else 1 for index in range(value.re.ndim)]
        weights = self.row_weights.reshape(shape).astype(value.re.dtype)
        return value._replace(re=value.re * weights, im=value.im * weights)


def real(value: Any) -> Any:
    return value.re if isinstance(value, Pair) else value


def plain(value: Any) -> Any:
    return value.plain if isinstance(value, Pair) else value


def largest(readings: Sequence[jax.Array | None]) -> jax.Array | None:
    distinct = {id(reading): reading for reading in readings if reading is not None}
    return functools.reduce(jnp.maximum, distinct.values()) if distinct else None
