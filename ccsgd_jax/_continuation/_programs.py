"""Builds the program of a jaxpr, with every rule that the package has."""

from collections.abc import Sequence
from typing import Any

import jax

from ccsgd_jax._compat import open_jaxpr
from ccsgd_jax._continuation._builder import Builder, Handler
from ccsgd_jax._continuation._dependence import Dependence
from ccsgd_jax._continuation._graph import Program, constant_value
from ccsgd_jax._continuation._pairs import Mode

from . import _control_flow, _custom_derivatives, _idioms, _rewrites

_HANDLERS: dict[str, list[Handler]] = {}
for _module in (_idioms, _rewrites, _control_flow, _custom_derivatives):
    for _name, _handlers in _module.HANDLERS.items():
        _HANDLERS.setdefault(_name, []).extend(_handlers)


def continuation(jaxpr: Any, dependences: Sequence[Dependence | None]) -> Program:
    """The program of a jaxpr, given None for each clean input. It classifies as it goes."""
    return Builder(_HANDLERS, None).program(jaxpr, dependences)


def as_written(jaxpr: Any) -> Program:
    """The program of a jaxpr's own equations."""
    return continuation(jaxpr, [None] * len(open_jaxpr(jaxpr)[0].invars))


def constant_output(jaxpr: Any) -> Any:
    """The value of a jaxpr's first output if it depends on no input and no tracer; else None."""
    program = as_written(jaxpr)
    return constant_value(program.outputs[0], program.steps)


def hoisted(jaxpr: Any) -> tuple[list[Any], Program]:
    """Evaluates all of a jaxpr that its inputs do not affect.

    Returns those values, and the program of the rest, which takes them before the jaxpr's inputs.
    """
    program = as_written(jaxpr)
    varying, fixed = set(program.inputs), {}
    for step in program.steps:
        if varying.intersection(step.inputs):
            fixed.update(dict.fromkeys(node for node in step.inputs if node not in varying))
            varying.update(step.outputs)
    fixed.update(dict.fromkeys(node for node in program.outputs if node not in varying))
    shared = [node for node in fixed if node.step or isinstance(node.value, jax.Array)]
    values = Program([], shared, program.steps, effects=False)(Mode(), [])
    return values, Program([*shared, *program.inputs], program.outputs, program.steps)
