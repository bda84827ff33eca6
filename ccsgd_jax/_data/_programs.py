"""Tells whether two traced functions are the same program, so that a compiled one can be reused."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core


def describe(traced: core.ClosedJaxpr, write: Callable[[bytes], None]) -> None:
    """The program's text, and the constants that the text leaves out."""
    write(str(traced).encode())
    pending: list[Any] = [traced]
    while pending:
        program = pending.pop()
        jaxpr = getattr(program, "jaxpr", program)
        constants = list(getattr(program, "consts", ()))
        for equation in jaxpr.eqns:
            constants += [v.val for v in equation.invars if isinstance(v, core.Literal)]
            parts = jax.tree.leaves(list(equation.params.values()))
            pending += [part for part in parts if isinstance(part, core.ClosedJaxpr | core.Jaxpr)]
        for constant in constants:
            if jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key):
                constant = jax.random.key_data(constant)
            write(np.asarray(constant).tobytes())
