"""Finds the pads, slices, rolls and windows that move fewer bytes as one op than each alone, and joins them."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdist._ir import facts
from jdist._ir.builder import like, live_nodes
from jdist._ir.graph import DEVICE, Graph, Node, Value, key_of
from jdist._ir.lineage import PLAIN, Lineage, lineage, prefix_trees
from jdist._rules import rule_for
from jdist._rules.dtypes import has_zero
from jdist._rules.rule import Rule
from jdist._rules.stencil import Stencil, Step, stencil_p, step_for
from jdist._rules.stencil.steps import has_step

# A stencil is kept if it moves less than this share of what its ops would.
_GAIN = 0.95
# A convolution with more products than this for each tap and position is not computed twice.
_LIGHT = 16

# The graph of a function of arrays like these.
Tracer = Callable[[Callable[..., Any], Sequence[Value]], Graph]


def with_stencils(graph: Graph, trace: Tracer) -> Graph:
    if not graph.grid.active or not any(has_step(node.name, moving=True) for node in graph.nodes):
        return graph
    finder = _Finder(graph)
    fused: dict[Node, list[Node]] = {}
    moved: set[Value] = set()
    for sinks in finder.groups():
        if node := finder.fused(sinks, trace):
            fused.setdefault(finder.nodes[sinks[0]], []).append(node)
            moved.update(sinks)
    if not fused:
        return graph
    copies = {value: like(value, value.scope) for node in graph.nodes for value in node.outs}

    def copied(node: Node, outs: Iterable[Value]) -> Node:
        return dataclasses.replace(node, ins=tuple(copies.get(value, value) for value in node.ins), outs=tuple(outs))

    nodes = []
    for node in graph.nodes:
        nodes += [copied(new, map(copies.__getitem__, new.params["stencil"].results)) for new in fused.get(node, ())]
        nodes.append(copied(node, (like(v, v.scope) if v in moved else copies[v] for v in node.outs)))
    nodes = live_nodes(nodes)
    made = {value for node in nodes for value in node.outs}
    hints = tuple((copies[value], layout) for value, layout in graph.hints if copies[value] in made)
    return dataclasses.replace(graph, nodes=tuple(nodes), hints=hints)


class _Steps:
    """The step, the node and the rule of each value that could be computed inside a stencil."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.zeros = graph, facts.zeros(graph)
        self.steps: dict[Value, Step] = {}
        self.nodes: dict[Value, Node] = {}
        self.rules: dict[Value, Rule] = {}
        for node in graph.nodes:
            values = node.ins + node.outs
            usual = all(
                v.nbytes and v.memory == DEVICE and isinstance(v.dtype, np.dtype) and has_zero(v.dtype) for v in values
            )
            if not node.primitive or node.control or node.has_effects or not usual or not has_step(node.name):
                continue
            with node.context.manager if node.context else contextlib.nullcontext():
                rule = rule_for(node)
            for value in node.outs if rule else ():
                if step := step_for(node, rule, value):  # type: ignore[arg-type]
                    self.steps[value], self.nodes[value], self.rules[value] = step, node, rule  # type: ignore[assignment]
        for value, step in self.steps.items():
            self.zeros.update([value] * (step.kind == "move" and self.zeros.issuperset(step.ins)))
        self.order = {value: i for i, value in enumerate(self.steps)}

    def cone(self, sinks: Iterable[Value], inlines: Callable[[Value, Value], bool]) -> tuple[list[Value], list[Value]]:
        """The values that are computed on the way to `sinks`, in order; and those that they are computed from."""
        inside, read = dict.fromkeys(sinks), dict[Value, None]()
        pending = list(inside)
        while pending:
            user = pending.pop()
            for value in self.steps[user].ins:
                if value not in inside and value in self.steps and inlines(value, user):
                    inside[value] = None
                    pending.append(value)
        values = sorted(inside, key=self.order.__getitem__)
        for user in values:
            read.update((v, None) for v in self.steps[user].ins if v not in inside and v.literal is None)
        return values, list(read)

    def is_linear(self, values: Sequence[Value], given: Collection[Value]) -> bool:
        """Whether all of `values` that depend on `given` are linear in it."""
        terms = set(given)
        for value in values:
            node, rule, ins = self.nodes[value], self.rules[value], self.steps[value].ins
            if value in terms or terms.isdisjoint(ins):
                continue
            carried = {
                i for i, v in enumerate(node.ins) if v in terms or (v not in ins and v.dtype == value.dtype and v.ndim)
            }
            groups = () if rule.needs_finite else rule.linear
            if not any(carried <= set(g) and all(i in carried or node.ins[i] in self.zeros for i in g) for g in groups):
                return False
            terms.add(value)
        return True

    def key(self, values: Sequence[Value], sources: Sequence[Value], results: Sequence[Value]) -> tuple[Any, ...]:
        numbers = {value: i for i, value in enumerate([*sources, *values])}

        def described(value: Value) -> Any:
            node, step = self.nodes[value], self.steps[value]
            ins = tuple(numbers[v] if v in numbers else key_of(v.literal) for v in step.ins)
            return node.primitive, key_of(dict(node.params)), step.fixed, ins, value.shape, value.dtype

        return (
            tuple((v.shape, v.dtype) for v in sources),
            tuple(map(described, values)),
            tuple(map(numbers.get, results)),
        )


class _Finder(_Steps):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.trees = prefix_trees(self.steps)
        self.lineages: dict[Value, Lineage] = {}
        for value, step in self.steps.items():
            node = self.nodes[value]
            # The gradient of a convolution of a padded image is cut to size at once. Other products are stored.
            if not self._is_heavy(value) or (step.kind == "window" and node.is_backward):
                self.lineages[value] = lineage(step, self.lineages, self._is_heavy(value))
        self._sums: set[Value] = set()
        for value in self.steps:
            self._sums.update([value] * self._accumulates(value))
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.ready = {v: i for i, n in enumerate(graph.nodes) for v in (n.outs if n.is_link else graph.writes(n))}

    def _is_heavy(self, value: Value) -> bool:
        step = self.steps[value]
        if not step.contracts:
            return bool(self.rules[value].flops)
        channels = (n for n, name in zip(step.ins[1].shape, step.dims[1], strict=True) if name not in (None, "group"))
        return math.prod(channels) > _LIGHT or not step.moved <= set(step.dims[-1])

    def _accumulates(self, value: Value) -> bool:
        """Whether it adds up gradients, of which some have moved."""
        moved = (v for v in self.steps[value].ins if v in self.steps and len(self.graph.uses(v)) == 1)
        return self.nodes[value].name == "add_any" and any(
            v in self._sums or self.steps[v].kind == "move" for v in moved
        )

    def _inlines(self, value: Value, user: Value) -> bool:
        node, reader, its = self.nodes[value], self.nodes[user], self.lineages.get(value, PLAIN)
        if node.scope is not reader.scope or node.context != reader.context or value.manual != user.manual:
            return False
        if value in self.trees or its.is_made:
            return True
        step, theirs, is_sum = self.steps[user], self.lineages.get(user, PLAIN), reader.name == "add_any"
        if its.is_heavy and not (step.kind == "move" or is_sum or step.is_view or theirs.is_edge):
            return False
        if is_sum and len(self.graph.uses(value)) == 1 and (its.is_moved or value in self._sums):
            return True
        is_shifted = step.kind != "map" and not (step.contracts and value is step.ins[1])
        return bool(its.sizes) or its.is_edge or (its.is_moved and (is_shifted or step.is_view))

    def groups(self) -> list[list[Value]]:
        """The values that must be stored, in lists of those that read the same arrays and can be made at once."""
        # The link of a carry comes before the body whose result it reads.
        stored = {value for node in self.graph.nodes if node.control for value in node.ins}
        cones: dict[Value, tuple[list[Value], list[Value]]] = {}
        for node in reversed(self.graph.nodes):
            for value in node.outs:
                if value in stored and value in self.steps and (self.steps[value].kind != "map" or value in self._sums):
                    cones[value] = self.cone([value], self._inlines)
                    stored.update(cones[value][1])
                elif value in stored:
                    stored.update(node.ins)
            if node.has_effects or not node.outs:
                stored.update(node.ins)
        groups: list[list[Value]] = []
        reading: dict[Any, list[Value]] = {}
        for sink in sorted(cones, key=self.order.__getitem__):
            (values, sources), node = cones[sink], self.nodes[sink]
            is_far = len(values) == 1 and all(2 * sink.nbytes <= v.nbytes for v in self.steps[sink].ins[:1])
            if is_far or (self.lineages.get(sink, PLAIN).is_edge and len(values) == 1):
                continue
            is_alone = any(self._is_heavy(v) and self.steps[v].contracts for v in values)
            shared = [] if is_alone else [v for v in sources if v.ndim]
            keys = [(v, node.scope, node.context, sink.manual, node.is_backward) for v in shared]
            ready = max((self.ready[v] for v in sources), default=-1)
            found = (reading[key] for key in keys if key in reading)
            group = next((group for group in found if ready < self.position[self.nodes[group[0]]]), None)
            if group is None:
                groups.append(group := [])
            group.append(sink)
            reading.update(dict.fromkeys(keys, group))
        return groups

    def fused(self, sinks: Sequence[Value], trace: Tracer) -> Node | None:
        """The node, still without its results, if it moves less than its ops do."""
        values, sources = self.cone(sinks, self._inlines)
        if sum(bool(self.steps[value].moved) and self.steps[value].kind != "map" for value in values) < 2:
            return None
        stencil = self._stencil(values, sources, sinks)
        alone = self._received_alone(stencil, values)
        if not any(alone.values()):
            return None
        if stencil.is_linear and len(sources) > 1 and not stencil.flops and not stencil.placed:
            stencil = dataclasses.replace(stencil, transposed=_transposed(stencil, trace))
        # What cannot be sharded at all counts as gathered.
        most = sum(v.nbytes for v in (*sources, *values))
        if sum(min(most, stencil.received(*probe)) for probe in alone) >= _GAIN * sum(
            min(most, n) for n in alone.values()
        ):
            return None
        blamed = self.nodes[max([sinks[0], *values], key=lambda value: self.rules[value].flops)]
        return Node(
            "stencil", tuple(sources), (), blamed.scope, blamed.source, stencil_p, {"stencil": stencil}, blamed.context
        )

    def _stencil(self, values: Sequence[Value], sources: Sequence[Value], results: Sequence[Value]) -> Stencil:
        steps = tuple(self.steps[value] for value in values)
        shifted = {value for step in steps if step.moved for value in step.ins}
        placed = {v: self.trees[v] for v in values if v in self.trees and v in shifted and self.steps[v].kind == "map"}
        products, summed = [step for step in steps if step.contracts], []
        if len(products) == len(results) == 1 and self.rules[products[0].out].op == "sum":
            (step,) = products
            if self.is_linear(values, [step.out]):
                summed = [(step.ins[0], d) for d, name in enumerate(step.dims[0]) if name not in (None, *step.dims[-1])]
        key = self.key(values, sources, results), tuple((values.index(v), place) for v, place in placed.items())
        flops = sum(self.rules[value].flops for value in values)
        is_linear = bool(sources) and self.is_linear(values, sources) and self._depend(values, sources, results)
        return Stencil(_Key(key), tuple(sources), steps, tuple(results), placed, summed, is_linear, flops)

    def _depend(self, values: Sequence[Value], sources: Sequence[Value], results: Sequence[Value]) -> bool:
        reached = set(sources)
        for value in values:
            reached.update([value] * (not reached.isdisjoint(self.steps[value].ins)))
        return reached.issuperset(results)

    def _received_alone(self, stencil: Stencil, values: Sequence[Value]) -> dict[tuple[Any, int], float]:
        """For each factor along which something moves, and some counts of blocks: what the ops would receive."""
        factors, sizes = stencil.context.factors, self.graph.grid.sizes
        longest: dict[Any, int] = defaultdict(int)
        for value in stencil.sources + stencil.results:
            for factor, size in zip(factors[value], value.shape, strict=True):
                longest[factor] = max(longest[factor], size * (factor is not None))
        found: dict[tuple[Any, int], float] = defaultdict(float)
        for value in {self.nodes[value]: value for value in values}.values():
            step, cost = self.steps[value], self.rules[value].cost
            if not cost or step.kind == "map":
                continue
            for name, factor in zip(step.dims[0], factors[step.ins[0]], strict=True):
                # More devices than positions would share them with another dim.
                for k in sorted({k if k <= longest[factor] else 8 for k in (*sizes, math.prod(sizes))}):
                    if name in step.moved and 1 < k <= longest[factor]:
                        found[factor, k] += cost(name, k)
        return found


class _Key:
    """A long tuple that is hashed once."""

    def __init__(self, parts: Any) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._parts == other._parts


def _transposed(stencil: Stencil, trace: Tracer) -> Stencil | None:
    if not all(jnp.issubdtype(v.dtype, jnp.inexact) and v.ndim for v in stencil.sources + stencil.results):
        return None
    shapes = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in stencil.sources]

    def transpose(*cotangents: Any) -> Any:
        return jax.linear_transpose(stencil.on_whole_arrays, *shapes)(list(cotangents))

    graph = trace(transpose, stencil.results)
    found, sources = _Steps(graph), [node.outs[0] for node in graph.inputs]
    results = [node.ins[0] for node in graph.outputs]
    values, read = found.cone((v for v in results if v in found.steps), lambda *_: True)
    if len(sources) != len(stencil.results) or not {*read, *results} <= {*sources, *values}:
        return None
    steps = tuple(found.steps[value] for value in values)
    return Stencil(_Key(found.key(values, sources, results)), tuple(sources), steps, tuple(results))
