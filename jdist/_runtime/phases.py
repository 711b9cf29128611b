"""A function and its gradient, planned as one program and run as two. So `jax.grad` outside moves no more."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jdist._ir.graph import Node, Value
from jdist._runtime.launch import all_devices
from jdist._runtime.program import Program
from jdist._solve.assignment import Copy


class Phases:
    """`program` gives `count` results and then gradients. The inputs at `cotangents` come only with the second phase.

    The blocks that the second phase needs from the first, gathered weights too, are handed over as they are.
    """

    def __init__(self, program: Program, count: int, cotangents: range) -> None:
        self.program, graph = program, program.graph
        self.first_inputs = [node for i, node in enumerate(graph.inputs) if i not in cotangents]
        self.late_inputs = [graph.inputs[i] for i in cotangents]
        self.outputs = graph.outputs[:count], graph.outputs[count:]
        self.first = self._first_phase(graph.body(graph.root))
        early = set(self.first)
        self.second = [node for node in graph.body(graph.root) if node not in early]
        self._saved: list[Copy] = []

    def _first_phase(self, nodes: list[Node]) -> list[Node]:
        graph, reads = self.program.graph, self.program.assignment.reads
        late = {node.outs[0] for node in self.late_inputs}
        needed: set[Node] = set(self.outputs[0])
        for node in nodes:
            if any(copy.value in late for copy in reads(node)):
                late.update(graph.writes(node))
            elif any(inner.has_effects for inner in graph.nested(node)):
                needed.add(node)
        wanted: set[Value] = set()
        for node in reversed(nodes):
            if node in needed or not wanted.isdisjoint(graph.writes(node)):
                needed.add(node)
                wanted.update(copy.value for copy in reads(node))
        return [node for node in nodes if node in needed]

    def _forward(self, arrays: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        emitter = self.program.started(self.first_inputs, arrays)
        given = set(emitter.env)
        emitter.run(self.first)
        saved: dict[Copy, Any] = {}
        for copy in (copy for node in self.second for copy in self.program.assignment.reads(node)):
            while copy not in emitter.env and copy in emitter.schedule.reshards:
                copy = emitter.schedule.reshards[copy].parent
            if copy in emitter.env and copy not in given:
                saved[copy] = jnp.asarray(emitter.env[copy])[None]
        self._saved = list(saved)
        return self.program.results(emitter, self.outputs[0]), list(saved.values())

    def _backward(self, arrays: Sequence[Array], saved: Sequence[Array]) -> list[Array]:
        emitter = self.program.started(self.program.graph.inputs, arrays)
        emitter.env.update((copy, block[0]) for copy, block in zip(self._saved, saved, strict=True))
        emitter.run(self.second)
        return self.program.results(emitter, self.outputs[1])

    def _specs(self, nodes: Sequence[Node]) -> list[Any]:
        program, graph = self.program, self.program.graph
        specs = dict(zip(graph.inputs + graph.outputs, program.inputs + program.outputs, strict=True))
        return [specs[node].partition for node in nodes]

    @functools.cached_property
    def forward(self) -> Callable[..., tuple[list[Array], list[Array]]]:
        out = self._specs(self.outputs[0]), all_devices(self.program.mesh)
        return self.program.launcher(self._forward, (self._specs(self.first_inputs),), out)

    @functools.cached_property
    def backward(self) -> Callable[..., list[Array]]:
        specs = self._specs(self.program.graph.inputs), all_devices(self.program.mesh)
        return self.program.launcher(self._backward, specs, self._specs(self.outputs[1]))
