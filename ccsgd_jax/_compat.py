"""Every use of a JAX internal whose form differs between supported versions."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn


def open_jaxpr(jaxpr: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants. JAX 0.10 has open and closed jaxprs; 0.12 has one type."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(constants)), len(list(carry))


def array_type(var: Any) -> jax.core.ShapedArray:
    """The shape and dtype of a jaxpr's variable."""
    return var.aval


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changed: Any) -> list[Any]:
    """Applies an equation's primitive to new operands."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changed})
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def is_named_axis(effect: Any) -> bool:
    """Whether an effect only records the use of a collective's axis, `effect.name`."""
    return "NamedAxis" in type(effect).__name__
