"""A traced function as a flat list of steps, each with a real and a paired implementation."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ccsgd_jax._continuation._dependence import Dependence
from ccsgd_jax._continuation._origin import Origin
from ccsgd_jax._continuation._pairs import Mode, Pair, largest, plain, real

PlainRule = Callable[[Sequence[Any]], list[Any]]
PairRule = Callable[[Mode, Sequence[Any]], list[Any]]


@dataclasses.dataclass(eq=False)
class GraphNode:
    """An array: an input, a constant (with a `value`), or an output of `step`."""

    aval: Any
    dependence: Dependence | None = None
    step: "Step | None" = None
    value: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.aval.shape)


@dataclasses.dataclass(eq=False)
class Step:
    """One operation.

    Attributes:
        name: the primitive or function.
        inputs: its operands.
        plain: evaluates it on real arrays.
        pairs: evaluates it on pairs. Without one, `plain` is applied to the real parts.
        outputs: its results.
        linear: whether it is a plain, real linear map of its noisy operands.
        needs_plain: whether its growth control reads `Pair.plain`.
        is_layer: whether it applies a matrix of weights, which can make up for smaller arguments
            of the nonlinearities before it.
        is_controlled: whether it ends in a nonlinearity that growth control watches.
        is_product: whether it ends in a product of noisy values.
        has_effect: whether it runs even if nothing reads its results.
        work: its rough cost in multiplications, beyond writing its results.
        footprint: how many numbers it holds, beyond its results.
        origin: where it was written.
    """

    name: str
    inputs: list[GraphNode]
    plain: PlainRule
    pairs: PairRule | None = None
    outputs: list[GraphNode] = dataclasses.field(default_factory=list)
    linear: bool = False
    needs_plain: bool = False
    is_layer: bool = False
    is_controlled: bool = False
    is_product: bool = False
    has_effect: bool = False
    work: float = 0
    footprint: int = 0
    origin: Origin | None = None

    def run(self, mode: Mode, operands: Sequence[Any]) -> list[Any]:
        if self.pairs is None or not any(isinstance(operand, Pair) for operand in operands):
            return self.plain([real(operand) for operand in operands])
        results = self.pairs(mode, operands)
        over_cap = largest([x.over_cap for x in operands if isinstance(x, Pair)])
        observed = [None] * len(results)
        if mode.carries_plain and any(isinstance(x, Pair) and x.plain is None for x in results):
            observed = self.plain([plain(operand) for operand in operands])
        return [
            x._replace(
                plain=value if x.plain is None else x.plain,
                over_cap=largest([x.over_cap, over_cap]),
            )
            if isinstance(x, Pair)
            else x
            for x, value in zip(results, observed, strict=True)
        ]


class Program:
    """The steps that compute `outputs` from `inputs`, in order."""

    def __init__(
        self,
        inputs: Sequence[GraphNode],
        outputs: Sequence[GraphNode],
        steps: Iterable[Step],
        *,
        effects: bool = True,
    ) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.read: set[GraphNode] = set(outputs)
        given, kept = set(inputs), []
        for step in reversed(list(steps)):
            wanted = any(node in self.read and node not in given for node in step.outputs)
            if wanted or (effects and step.has_effect):
                kept.append(step)
                self.read.update(step.inputs)
        self.steps = kept[::-1]

    def only(self, outputs: Sequence[GraphNode], *, effects: bool = False) -> "Program":
        """The part of this program that computes `outputs`."""
        return Program(self.inputs, outputs, self.steps, effects=effects)

    @property
    def rounding(self) -> float:
        """The precision of its coarsest floating-point type."""
        dtypes = {node.aval.dtype for node in self.read if node.step}
        floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
        return max((float(jnp.finfo(dtype).eps) for dtype in floats), default=0.0)

    @functools.cached_property
    def needs_plain(self) -> bool:
        return any(step.needs_plain for step in self.steps)

    @functools.cached_property
    def last_steps(self) -> set[Step]:
        """The steps whose results pass through no further layer."""
        hidden: set[GraphNode] = set()
        last = set()
        for step in reversed(self.steps):
            if hidden.isdisjoint(step.outputs):
                last.add(step)
            if step.is_layer or step not in last:
                hidden.update(step.inputs)
        return last

    @functools.cached_property
    def footprint(self) -> int:
        """How many numbers the noisy path holds."""
        inputs = sum(node.size for node in self.inputs if node.dependence and node in self.read)
        noisy = [step for step in self.steps if step.pairs is not None]
        return inputs + sum(step.footprint + sum(x.size for x in step.outputs) for step in noisy)

    @functools.cached_property
    def work(self) -> float:
        """The rough cost of the noisy path, in multiplications."""
        noisy = [step for step in self.steps if step.pairs is not None]
        return sum(step.work + sum(node.size for node in step.outputs) for step in noisy)

    def __call__(self, mode: Mode, values: Sequence[Any]) -> list[Any]:
        """Evaluates the outputs. Real arrays throughout give the function as it was written."""
        known = dict(zip(self.inputs, values, strict=True))

        def read(node: GraphNode) -> Any:
            return known.get(node, node.value)

        pushing = dataclasses.replace(mode, pushes=True)
        for step in self.steps:
            own = mode if mode.pushes or step in self.last_steps else pushing
            results = step.run(own, [read(node) for node in step.inputs])
            for node, result in zip(step.outputs, results, strict=True):
                known.setdefault(node, result)
        return [read(node) for node in self.outputs]


def constant_value(node: GraphNode, steps: Sequence[Step]) -> Any:
    """The value of a node that depends on no input and no tracer; otherwise None."""
    program = Program([], [node], steps, effects=False)
    leaves = [leaf for leaf in program.read if leaf.step is None]
    if any(leaf.value is None or isinstance(leaf.value, jax.core.Tracer) for leaf in leaves):
        return None
    # Marking a constant as varying over devices leaves its value alone, but needs the mesh.
    program.steps = [
        dataclasses.replace(step, plain=list) if step.name == "pvary" else step
        for step in program.steps
    ]
    with jax.ensure_compile_time_eval():
        return program(Mode(), [])[0]
