"""Refuses a loss that pairs every row with every other by accident, as (n, 1) − (n,) does."""

from typing import Any

from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from ccsgd_jax._compat import all_jaxprs, array_type, written_together
from ccsgd_jax._continuation import Origin

# A loss is traced on so many rows that no other axis is likely to be as long.
ODD_ROWS = 1013


def refuse_rows_by_rows(traced: Any) -> None:
    """A pairing is meant if both new axes are written out, or if both sides are one array."""
    for jaxpr in all_jaxprs(traced):
        made_by = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        for eqn in jaxpr.eqns:
            sides = [var for var in eqn.invars if _row_axes(var) and not isinstance(var, Literal)]
            is_outer = max(map(_row_axes, eqn.outvars), default=0) > 1
            if not is_outer or len(sides) < 2 or max(map(_row_axes, sides)) > 1:
                continue
            written = [_as_written(var, eqn, made_by) for var in sides]
            shapes = [array_type(var).shape for var in written]
            # Calls are judged by their bodies, but jnp.where broadcasts each operand separately.
            is_call = any(True for _ in jaxprs_in_params(eqn.params))
            broadcasts = eqn.params.get("name") == "_where" or not (
                is_call or "precision" in eqn.params
            )
            sources = {_source(var, made_by) for var in written}
            if broadcasts and len(set(map(len, shapes))) > 1 and len(sources) > 1:
                found = " and ".join(str(shape).replace(str(ODD_ROWS), "rows") for shape in shapes)
                raise ValueError(
                    f"The loss broadcasts the shapes {found} to rows × rows, which pairs each row "
                    f"with every other, at {Origin(eqn, None).user_line}\nGive both one shape, as "
                    "with y.ravel() or predictions.squeeze(-1). If all pairs are meant, write both "
                    "axes out: a[:, None] - b[None, :]."
                )


def _row_axes(var: Any) -> int:
    return getattr(var.aval, "shape", ()).count(ODD_ROWS)


def _as_written(var: Any, eqn: JaxprEqn, made_by: dict[Any, JaxprEqn]) -> Any:
    """An operand before jax.numpy gave it more axes."""
    while var in made_by and _reshapes(made_by[var]) and written_together(made_by[var], eqn):
        var = made_by[var].invars[0]
    return var


def _source(var: Any, made_by: dict[Any, JaxprEqn]) -> Any:
    while var in made_by and _reshapes(made_by[var]):
        var = made_by[var].invars[0]
    return var


def _reshapes(eqn: JaxprEqn) -> bool:
    names = ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type")
    return eqn.primitive.name in names and not isinstance(eqn.invars[0], Literal)
