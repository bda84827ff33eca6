"""Finds the fewest linear forms through which a program sees its noisy inputs."""

from collections import Counter
from typing import NamedTuple

from ccsgd_jax._continuation._graph import Program


class Bottleneck(NamedTuple):
    """A program as `tail(inputs + head(inputs))`, where `head` is affine in the noisy inputs."""

    head: Program
    tail: Program

    @property
    def size(self) -> int:
        return sum(node.size for node in self.head.outputs)


def narrowest(program: Program, by_row: bool) -> Bottleneck:
    """Cuts the program where the fewest affine values are alive; at worst, at its inputs."""
    readers = Counter(node for step in program.steps for node in step.inputs)
    readers.update(program.outputs)
    alive = {node: None for node in program.inputs if node.dependence and readers[node]}
    best, size = list(alive), sum(node.size for node in alive)
    smallest = size
    for step in program.steps:
        noisy = [node for node in step.inputs if node.dependence]
        follows = step.linear and all(node in alive for node in noisy)
        if not follows or (
            by_row and any(x.dependence and x.dependence.rows < 0 for x in step.outputs)
        ):
            continue
        for node in noisy:
            readers[node] -= 1
            if not readers[node]:
                del alive[node]
                size -= node.size
        for node in step.outputs:
            if readers[node]:
                alive[node] = None
                size += node.size
        # The latest such cut is in the units that the nonlinearities see.
        if size <= smallest:
            best, smallest = list(alive), size
    head = program.only(best)
    return Bottleneck(head, Program([*program.inputs, *best], program.outputs, program.steps))
