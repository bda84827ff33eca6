"""Refuses a loss that pairs every row with every other by accident, as (n, 1) − (n,) does."""

from typing import Any

from jax.extend.core import Literal

from ccsgd_jax._compat import all_jaxprs, promotes_rank
from ccsgd_jax._continuation import Origin

# A loss is traced on so many rows that no other axis is likely to be as long.
ODD_ROWS = 1013
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type")


def refuse_rows_by_rows(traced: Any) -> None:
    """A pairing is meant if both new axes are written out, or if both sides are one array."""
    for jaxpr in all_jaxprs(traced):
        # For each array that was reshaped, what it was; and the shape of those that JAX reshaped.
        sources: dict[Any, Any] = {}
        written: dict[Any, tuple[int, ...]] = {}
        for eqn, following in zip(jaxpr.eqns, [*jaxpr.eqns[1:], None], strict=False):
            sides = [var for var in eqn.invars if not isinstance(var, Literal) and _row_axes(var)]
            most = max(map(_row_axes, eqn.outvars), default=0)
            if len(sides) == 1 and most == 1:
                (side,), result = sides, eqn.outvars[0]
                if eqn.primitive.name in _RESHAPES:
                    sources[result] = sources.get(side, side)
                if promotes_rank(eqn, following):
                    written[result] = _shape(side)
                elif side in written and _shape(side) == _shape(result):
                    written[result] = written[side]
            elif most > 1 and max(map(_row_axes, sides), default=0) == 1:
                shapes = [written.get(var, _shape(var)) for var in sides]
                implicit = written.keys() & sides or eqn.params.get("name") == "_where"
                distinct = len({sources.get(var, var) for var in sides}) > 1
                if implicit and distinct and len(set(map(len, shapes))) > 1:
                    found = " and ".join(map(str, shapes)).replace(str(ODD_ROWS), "rows")
                    raise ValueError(
                        f"The loss broadcasts the shapes {found} to rows × rows, which pairs each "
                        f"row with every other, at {Origin(eqn, None).user_line}\nGive both one "
                        "shape, as with y.ravel() or predictions.squeeze(-1). If all pairs are "
                        "meant, write both axes out: a[:, None] - b[None, :]."
                    )


def _shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _row_axes(var: Any) -> int:
    return _shape(var).count(ODD_ROWS)
