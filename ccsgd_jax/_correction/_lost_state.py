"""Refuses a loss whose changes to a model's state would be lost."""

from typing import Any

import jax
from jax.extend.core import Literal

from ccsgd_jax._compat import UPDATES_NNX_STATE, all_jaxprs
from ccsgd_jax._continuation import Origin

_REMEDY = (
    "Return the new state, such as nnx.state(model, nnx.Not(nnx.Param)), through "
    "corrected_loss(..., has_aux=True), and store it with nnx.update; complex_correction cannot "
    "carry it. Or pass a key for dropout in args, or call model.eval() to freeze the state."
)


def refuse_changed_arguments(after: list[Any], kept: list[Any], remedy: str = _REMEDY) -> None:
    """`after` has the arguments' leaves after the call; `kept`, those given or returned."""
    known = set(map(id, kept))
    if any(isinstance(leaf, jax.core.Tracer) and id(leaf) not in known for leaf in after):
        raise ValueError(
            "The loss changes its arguments in place, as an nnx module with Dropout or BatchNorm "
            f"does. It is traced on a copy, so the changes would be lost. {remedy}"
        )


def refuse_dropped_updates(jaxpr: Any, remedy: str = _REMEDY) -> None:
    """`nnx.merge` copies its state, so a lost update shows only as a result that nothing reads."""
    for inner in all_jaxprs(jaxpr):
        read = set(_variables([*inner.outvars, *(v for eqn in inner.eqns for v in eqn.invars)]))
        given = set(inner.invars)  # A stream that is made inside the loss has nothing to keep.
        for eqn in inner.eqns:
            if given.isdisjoint(_variables(eqn.invars)):
                continue
            given.update(eqn.outvars)
            if read.isdisjoint(eqn.outvars) and Origin(eqn, None).within(UPDATES_NNX_STATE):
                raise ValueError(
                    "The loss changes an nnx module's BatchNorm statistics or random stream in "
                    f"place, and does not return them, so the changes would be lost. {remedy}"
                )


def _variables(atoms: list[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
