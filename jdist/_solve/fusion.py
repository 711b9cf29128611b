"""The memory traffic of each op, once the compiler has fused it with its neighbours."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from jdist._ir import facts
from jdist._ir.graph import Graph, Node, Scope, Value


class Traffic(NamedTuple):
    """Of one op. An op that writes no buffer is a part of another, and is not launched."""

    per_element: tuple[float, ...]  # The bytes that it moves for each element of its operands, and of its results.
    launches: bool


class Fusion:
    """`facts.buffers` says what takes room. Fewer bytes than that are moved, in four ways.

    - Elementwise ops that need not wait for one another are one loop, which reads each buffer once.
    - A product widens and scales a narrow operand as it reads it, and applies what follows it elementwise.
    - A slice of a stack is read in place, as is a reshaped buffer, and a loop writes its slice in place.
    - A collective or a host copy is priced as such, with its traffic.
    """

    def __init__(self, graph: Graph, rules: facts.Rules) -> None:
        self._graph, self._rules, self.buffers = graph, rules, facts.buffers(graph, rules)
        self._narrow: dict[Value, Value] = {}  # For an operand of a product, what it is widened from.
        self._held = self.buffers | {node.outs[0] for node in graph.inputs}
        self._stored = set(self._held)
        self._wave: dict[Node, tuple[Scope, int]] = {}
        self._find_waves()
        for node in graph.nodes:
            if self._is_heavy(node) and node.traits.form == "product":
                self._fuse_around(node)
        self._read: dict[tuple[Value, Any], float] = defaultdict(float)  # The share of a buffer that a loop has read.
        self._loops = self._find_loops()
        self.traffic = {node: self._traffic(node) for node in graph.nodes}

    def dtype_read(self, operand: Value) -> Any:
        return self._narrow.get(operand, operand).dtype

    def _is_heavy(self, node: Node) -> bool:
        return bool((rule := self._rules[node]) and rule.flops)

    def _is_elementwise(self, node: Node) -> bool:
        rule, traits = self._rules[node], node.traits
        return bool(node.primitive and rule and not (rule.flops or rule.reduced or node.control) and traits.fuses)

    def _find_waves(self) -> None:
        """An op's wave counts the products, reductions, links and shifts of buffers on the longest path to it."""
        ready: dict[Value, int] = {}
        for node in self._graph.nodes:
            waits = filter(self._is_made_by_loop, node.ins) if node.traits.shifts else ()
            wave = max((*(ready.get(v, 0) for v in node.ins), *(ready[v] + 1 for v in waits)), default=0)
            self._wave[node] = node.scope, wave
            ready |= dict.fromkeys(node.outs, wave + (not (node.traits.identity or self._is_elementwise(node))))

    def _is_made_by_loop(self, value: Value) -> bool:
        source = self._source(value)
        return bool(source in self._stored and source.producer and self._is_elementwise(source.producer))

    def _only_user(self, value: Value) -> Node | None:
        users = {user for user, _ in self._graph.uses(value)}
        return users.pop() if len(users) == 1 else None

    def _source(self, value: Value) -> Value:
        """The buffer that `value` is a view of, or else the first value that is no view."""
        while (node := value.producer) and node.traits.view and (node.traits.identity or value not in self._stored):
            value = node.ins[0]
        return value

    def _main_operand(self, node: Node) -> Value | None:
        """That of an elementwise op whose other operands are small, as scales and biases are."""
        size = node.outs[0].nbytes / node.outs[0].dtype.itemsize
        large = {v for v in node.ins if 8 * self._source(v).nbytes > size * self._source(v).dtype.itemsize}
        return large.pop() if len(large) == 1 else None

    def _fuse_around(self, product: Node) -> None:
        for operand in product.ins:
            source: Any = operand
            while source is operand or source not in self._held or source.producer.traits.identity:
                node = source.producer
                if not (node and self._is_elementwise(node) and (source := self._main_operand(node))):
                    break
                if source.dtype.itemsize < operand.dtype.itemsize and source in self._held:
                    self._narrow[operand] = source
                    if all(self._is_heavy(user) for user, _ in self._graph.uses(operand)):
                        self._stored.discard(operand)
                    break
        (result,) = product.outs
        user = self._only_user(result)
        if user and self._is_elementwise(user) and not user.traits.view and self._main_operand(user) is result:
            self._stored.discard(result)

    def _find_loops(self) -> dict[Node, frozenset[Any]]:
        """For each op, the loops that compute it. A value with no buffer is computed again in each that needs it."""
        loops: dict[Node, frozenset[Any]] = {}
        for node in reversed(self._graph.nodes):
            is_fused = node.traits.identity or (self._is_elementwise(node) and self._stored.isdisjoint(node.outs))
            users = [user for v in node.outs for user, _ in self._graph.uses(v) if user in loops] if is_fused else []
            # A product counts what it reads itself.
            found = [loops[user] for user in users if not self._is_heavy(user)]
            own = self._wave[node] if node.traits.fuses else node
            loops[node] = frozenset().union(*found) if users else frozenset([own])
        return loops

    def _traffic(self, node: Node) -> Traffic:
        values, traits = node.ins + node.outs, node.traits
        if node.name == "ys" and not self._is_made_for(node):
            return Traffic((node.ins[0].dtype.itemsize * (1 + self._is_copied(node)), 0), False)
        if not node.primitive or node.control or traits.identity or traits.collective or node.name == "to_memory":
            return Traffic((0,) * len(values), False)
        if self._is_in_place_view(node):
            return Traffic((0,) * len(values), False)
        if self._is_heavy(node):
            reads = [self._bytes_read_by_product(v) for v in node.ins]
            return Traffic((*reads, *(v.dtype.itemsize * (v in self._stored) for v in node.outs)), True)
        moved = [v.dtype.itemsize * self._new_reads(v, node) for v in node.ins]
        moved += [v.dtype.itemsize * (v in self._stored) for v in node.outs]
        if (rule := self._rules[node]) and rule.spills:
            moved[-1] += 2 * rule.spills / math.prod(values[-1].shape)
        if traits.in_place:
            moved[0], moved[-1] = 0, moved[-1] * node.ins[traits.in_place].nbytes / max(values[0].nbytes, 1)
        launches = not self._stored.isdisjoint(node.outs) and not self._follows_product(node)
        return Traffic(tuple(moved), launches)

    def _is_in_place_view(self, node: Node) -> bool:
        """Whether its result, though counted as a buffer, is only its operand's bytes, or those at one index."""
        if not (node.traits.reshapes or (node.traits.selects and node.traits.fuses)):
            return False
        whole, part = node.ins[0], node.outs[0]
        if not self._stored.issuperset((whole, part)):
            return False
        is_result = any(not user.outs for user, _ in self._graph.uses(part))
        if node.traits.reshapes:
            # A result needs a buffer of its own, which it can take over from an op, but not from an argument.
            return not is_result or bool(whole.producer and whole.producer.primitive)
        is_indexed = all(n in (1, m) for n, m in zip(part.shape, whole.shape, strict=True))
        return is_indexed and part.shape[-1:] == whole.shape[-1:] and not is_result

    def _bytes_read_by_product(self, operand: Value) -> int:
        return self._narrow[operand].dtype.itemsize if operand in self._narrow else self._source(operand).dtype.itemsize

    def _follows_product(self, node: Node) -> bool:
        return any(v not in self._stored and v.producer and self._is_heavy(v.producer) for v in node.ins)

    def _new_reads(self, value: Value, node: Node) -> float:
        """The share of `value` that each loop which computes `node` does not hold already, over all those loops."""
        if value not in self._stored:
            return 0
        is_part = node.traits.selects and value is node.ins[0]
        share = min(1, node.outs[0].nbytes / max(value.nbytes, 1)) if is_part else 1
        while (maker := value.producer) and maker.traits.identity:
            value = maker.ins[0]
        made_in = self._loops[maker] if maker and self._is_elementwise(maker) and not maker.traits.in_place else ()
        new = {loop: min(share, 1 - self._read[value, loop]) for loop in self._loops[node] if loop not in made_in}
        for loop, its in new.items():
            self._read[value, loop] += its
        return math.fsum(new.values())

    def _is_made_for(self, link: Node) -> bool:
        """Whether the slice is computed straight into its stack."""
        return self._only_user(link.ins[0]) is link and not self._is_copied(link)

    def _is_copied(self, link: Node) -> bool:
        """Whether the slice lies in another buffer, as a carry does, or a cache that was updated in place."""
        maker = self._source(link.ins[0]).producer
        return bool(maker and (not maker.primitive or maker.traits.in_place or self._is_in_place_view(maker)))
