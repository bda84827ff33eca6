"""Turns a jaxpr into a `Program`, choosing a rule for each equation on the noisy path."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from ccsgd_jax._compat import NORMALISED, VARIANCE, bind, is_named_axis, open_jaxpr
from ccsgd_jax._continuation._dependence import Culprit, Dependence, Kind, is_paired, join
from ccsgd_jax._continuation._graph import GraphNode, Program, Step, constant_value
from ccsgd_jax._continuation._linear import PRODUCTS, linear_operands, linear_step, product_step
from ccsgd_jax._continuation._nonlinear import function_step
from ccsgd_jax._continuation._origin import Origin
from ccsgd_jax._continuation._refusals import not_analytic

# A handler returns an equation's results, or None to leave it to the next one.
Handler = Callable[["Builder", JaxprEqn, list[GraphNode]], list[GraphNode] | None]


class Builder:
    """Collects the steps of one program. `origin` is that of the equation in hand."""

    origin: Origin

    def __init__(self, handlers: Mapping[str, Sequence[Handler]], outer: Origin | None) -> None:
        self.handlers, self.outer = handlers, outer
        self.steps: list[Step] = []
        self._shared: dict[Hashable, list[GraphNode]] = {}

    def program(self, jaxpr: Any, dependences: Sequence[Dependence | None]) -> Program:
        variables = open_jaxpr(jaxpr)[0].invars
        inputs = [
            GraphNode(var.aval, dependence)
            for var, dependence in zip(variables, dependences, strict=True)
        ]
        return Program(inputs, self._walk(jaxpr, inputs, self.outer), self.steps)

    def subprogram(
        self, jaxpr: Any, dependences: Sequence[Dependence | None], **overrides: Sequence[Handler]
    ) -> Program:
        """A separate program for a body of the equation in hand."""
        return Builder({**self.handlers, **overrides}, self.origin).program(jaxpr, dependences)

    def inline(self, jaxpr: Any, inputs: Sequence[GraphNode]) -> list[GraphNode]:
        """Adds a body of the equation in hand to this program."""
        origin = self.origin
        outputs = self._walk(jaxpr, inputs, origin)
        self.origin = origin
        return outputs

    def trace(self, function: Callable[..., Any], *inputs: GraphNode) -> GraphNode:
        """Adds a real JAX function of one result to this program."""
        jaxpr = jax.make_jaxpr(function)(*(node.aval for node in inputs))
        return self.inline(jaxpr, inputs)[0]

    def function(self, name: str, x: GraphNode, *, controlled: bool = True) -> GraphNode:
        """Adds an elementary function of a paired, real-typed node."""
        step, dependence = function_step(name, x, self.origin, controlled)
        return self.add(step, [x.aval], [dependence])[0]

    def constant(self, node: GraphNode) -> Any:
        """The node's value if it is known now; otherwise None."""
        return None if node.dependence else constant_value(node, self.steps)

    def add(
        self, step: Step, avals: Sequence[Any], dependences: Sequence[Dependence | None]
    ) -> list[GraphNode]:
        step.outputs = [
            GraphNode(aval, dependence, step)
            for aval, dependence in zip(avals, dependences, strict=True)
        ]
        step.origin = self.origin
        self.steps.append(step)
        return step.outputs

    def add_equation(
        self, eqn: JaxprEqn, step: Step, dependence: Dependence | None
    ) -> list[GraphNode]:
        return self.add(step, [var.aval for var in eqn.outvars], [dependence] * len(eqn.outvars))

    def on_real_parts(
        self, eqn: JaxprEqn, inputs: list[GraphNode], dependence: Dependence | None
    ) -> list[GraphNode]:
        """Adds an equation as it stands."""
        step = Step(eqn.primitive.name, inputs, lambda operands: bind(eqn, operands))
        step.has_effect = not all(map(is_named_axis, eqn.effects))
        return self.add_equation(eqn, step, dependence)

    def refuse(
        self, eqn: JaxprEqn, inputs: list[GraphNode], name: str | None = None
    ) -> list[GraphNode]:
        """Marks an equation's results, so that a loss which depends on them is refused."""
        culprit = Culprit(name or eqn.primitive.name, self.origin)
        dependence = join([node.dependence for node in inputs if node.dependence])
        dependence = dependence.at_least(Kind.NOT_ANALYTIC, culprit)
        outputs = self.on_real_parts(eqn, inputs, dependence)
        if self.steps[-1].has_effect and not eqn.primitive.name.startswith("debug_"):
            # What is written to mutable state can come back by a path that no dependence follows.
            raise not_analytic(dependence)
        return outputs

    def _walk(
        self, closed: Any, inputs: Sequence[GraphNode], parent: Origin | None
    ) -> list[GraphNode]:
        jaxpr, constants = open_jaxpr(closed)
        nodes = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, constants, strict=True):
            nodes[var] = GraphNode(var.aval, value=value)

        def read(var: Any) -> GraphNode:
            return GraphNode(var.aval, value=var.val) if isinstance(var, Literal) else nodes[var]

        for eqn in jaxpr.eqns:
            self.origin = Origin(eqn, parent)
            results = self._equation(eqn, [read(var) for var in eqn.invars])
            nodes.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _once(
        self, eqn: JaxprEqn, inputs: list[GraphNode], add: Callable[[], list[GraphNode]]
    ) -> list[GraphNode]:
        """Shares repeated equations, so that a linear form written twice counts as one."""
        if eqn.effects or eqn.primitive.multiple_results:
            return add()
        literals = [
            np.asarray(var.val).tobytes() if isinstance(var, Literal) else None
            for var in eqn.invars
        ]
        operands = [
            (literal, node.aval) if literal else node
            for literal, node in zip(literals, inputs, strict=True)
        ]
        key = (eqn.primitive, eqn.outvars[0].aval, *eqn.params.items(), *operands)
        if key not in self._shared:
            self._shared[key] = add()
        return self._shared[key]

    def _equation(self, eqn: JaxprEqn, inputs: list[GraphNode]) -> list[GraphNode]:
        noisy = [index for index, node in enumerate(inputs) if node.dependence]
        if not noisy:
            return self._once(eqn, inputs, lambda: self.on_real_parts(eqn, inputs, None))
        for handler in self.handlers.get(eqn.primitive.name, ()):
            if (results := handler(self, eqn, inputs)) is not None:
                return results
        if all(is_paired(inputs[index].dependence) for index in noisy):
            if (linear := linear_operands(eqn, noisy)) is not None:
                step = linear_step(eqn, inputs, linear)
                # A normalisation's learned scale makes up for smaller values, as a matrix does.
                is_scale = eqn.primitive.name == "mul" and self.origin.within(VARIANCE | NORMALISED)
                step[0].is_layer |= is_scale
                return self._once(eqn, inputs, lambda: self.add_equation(eqn, *step))
            if eqn.primitive.name in PRODUCTS:
                return self.add_equation(eqn, *product_step(eqn, inputs))
        return self.refuse(eqn, inputs)
