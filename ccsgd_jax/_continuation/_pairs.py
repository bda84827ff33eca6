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
        gauge: a scalar reading that travels with the value; see `Mode`.
    """

    re: jax.Array
    im: jax.Array
    plain: jax.Array | None = None
    gauge: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mode:
    """The settings of one evaluation.

    Attributes:
        growth: the control at nonlinearities. The gauge is then the largest share of a
            nonlinearity's units that is over the cap.
        node_size: the RMS of this node's variables, relative to that of a plain draw.
        row_weights: a factor for each row's term, applied where the rows are summed.
        carries_plain: whether pairs carry `plain`.
        probes_frequency: whether the gauge is instead a bound on the rate of exponential
            growth along the imaginary inputs.
    """

    growth: GrowthControl | None = None
    node_size: jax.Array | float = 1.0
    row_weights: jax.Array | None = None
    carries_plain: bool = dataclasses.field(default=False, metadata={"static": True})
    probes_frequency: bool = dataclasses.field(default=False, metadata={"static": True})

    def pair(self, value: Any) -> Pair:
        """`value` with every field that this mode uses, as loops and branches require."""
        if not isinstance(value, Pair):
            value = jnp.asarray(value)
            value = Pair(value, jnp.zeros_like(value), value if self.carries_plain else None)
        if value.gauge is None and (self.growth is not None or self.probes_frequency):
            value = value._replace(gauge=jnp.zeros_like(value.re, jnp.float32, shape=()))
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


def largest(gauges: Sequence[jax.Array | None]) -> jax.Array | None:
    distinct = {id(gauge): gauge for gauge in gauges if gauge is not None}
    return functools.reduce(jnp.maximum, distinct.values()) if distinct else None
