"""Turns nodes into instructions, in the graph's order, with each reshard just before its first reader."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jdist._ir.graph import DEVICE, Node, Scope
from jdist._ir.ops import named_axes
from jdist._layout.grid import Axes
from jdist._layout.subaxes import split_axes
from jdist._lower.copies import Copies
from jdist._lower.instructions import (
    FROM_HOST,
    TO_HOST,
    Barrier,
    Block,
    BlockBody,
    BlockOp,
    HostCopy,
    Instruction,
    JointSum,
    Loop,
    OnSubmesh,
    Region,
    Reshard,
    Transfer,
    transfer_of,
)
from jdist._reshard.collective import Collective, received, sent
from jdist._reshard.target import Target
from jdist._solve.assignment import Assignment
from jdist._solve.model import is_host_copy
from jdist._solve.op_prices import OpPrices
from jdist._solve.own_ops import moved_along

# All-reduces of blocks up to this many bytes are bound by latency, and are sent together.
_SMALL = 1 << 14
# On CPU, threefry is a loop that no user fuses with. It holds six to nine words for each element, by JAX's version.
_THREEFRY_BYTES = 32


class Sequencer:
    """It puts each reshard into the first body that needs it."""

    def __init__(self, assignment: Assignment, prices: OpPrices, reduce_dtype: Any = None) -> None:
        self._assignment, self._prices, self._machine = assignment, prices, assignment.machine
        self._program, self._graph = assignment.program, assignment.program.graph
        self._copies = Copies(assignment, prices.buffers, reduce_dtype)
        self._unplaced = dict(self._copies.reshards)
        self._small_sums = {block for block, reshard in self._unplaced.items() if self._is_small_sum(reshard)}

    def made(self, nodes: Sequence[Node], index: int = 0) -> tuple[Block, ...]:
        return tuple(self._copies.made[node.outs[index]] for node in nodes)

    def read(self, nodes: Sequence[Node], index: int = 0) -> tuple[Block, ...]:
        return tuple(self._copies.read[node, index] for node in nodes)

    def body(self, scope: Scope, params: Sequence[Block], nodes: Sequence[Node], results: Sequence[Block]) -> BlockBody:
        instructions = self._sums_last([self._instruction(node, scope) for node in nodes])
        placed = [i for i in self._with_reshards(scope, instructions, results) if i.name != "output"]
        return BlockBody(
            tuple(params), tuple(self._guarded(placed) if self._program.submeshes else placed), tuple(results)
        )

    def _instruction(self, node: Node, scope: Scope) -> Instruction:
        if node.control and not node.is_link:
            return self._control(node)
        ins = tuple(self._copies.read[node, i] for i in range(len(node.ins)))
        outs = tuple(self._copies.made[value] for value in node.outs)
        if is_host_copy(node):
            link = FROM_HOST if node.outs[0].memory == DEVICE else TO_HOST
            copy = Transfer(link, self._machine.host_seconds(ins[0].nbytes), True)
            return HostCopy(node=node, scope=scope, ins=ins, outs=outs, transfer=copy)
        seconds, flops = self._prices.cost(node, self._assignment.strategies[node])
        once = self._runs_once(node)
        own_axes = self._own_axes(node, once)
        transfer = self._own_transfer(node, own_axes, outs) if own_axes else self._written_transfer(node, ins)
        fields: dict[str, Any] = {"seconds": seconds, "flops": flops, "transfer": transfer}
        fields |= {"own_axes": own_axes, "once": once}
        rule, lowered = self._program.constraints[node].rule, self._assignment.strategies[node].lowered
        ways = {factor: self._machine.grid.size(axes) for factor, axes in lowered}
        if rule and rule.overlapped:
            fields["overlapped"] = max(itertools.starmap(rule.overlapped, ways.items()), default=0)
        if rule and rule.scratch:
            fields["scratch"] = rule.scratch([block.shape for block in ins + outs], ways)
        if node.traits.draws and Target(self._machine, "").chip == "cpu":
            fields["scratch"] = _THREEFRY_BYTES * math.prod(outs[0].shape)
        return BlockOp(node=node, scope=scope, ins=ins, outs=outs, **fields)

    def _control(self, node: Node) -> Instruction:
        assert node.control
        graph, scopes, strategies = self._graph, node.control.bodies, self._assignment.strategies
        links = graph.links(node.control)
        seconds = sum(self._prices.cost(link, strategies[link]).seconds * link.scope.counted for link in links)
        common: dict[str, Any] = {"node": node, "scope": node.scope, "seconds": seconds / node.scope.counted}
        carries, xs, ys, tests, entries, exits = (
            graph.links(node.control, name) for name in ("carry", "xs", "ys", "predicate", "enter", "exit")
        )
        if node.name == "barrier":
            return Barrier(ins=self.read(links), outs=self.made(links), is_remat=node.params["remat"], **common)
        if not scopes[0].is_loop:
            bodies = [
                self.body(s, (), [*(e for e in entries if e.scope is s), *graph.body(s)], self.read(exits, i))
                for i, s in enumerate(scopes)
            ]
            return Region(ins=(), outs=self.made(exits), bodies=(), **common).with_bodies(bodies, self.read(tests))
        results = self.read(carries, 1) + self.read(ys)
        bodies = [self.body(scopes[0], self.made(carries + xs), graph.body(scopes[0]), results)]
        if tests:
            bodies.append(self.body(scopes[1], self.made(carries, 1), graph.body(scopes[1]), self.read(tests)))
        loop = Loop(ins=(), outs=self.made(carries + ys, -1), bodies=(), carries=len(carries), **common)
        return loop.with_bodies(bodies, self.read(carries + xs))

    def _runs_once(self, node: Node) -> bool:
        """A callback with effects on global arrays is made on one device, as it would be without a mesh."""
        varying = self._program.varying
        return node.traits.callback and not varying.diverges(node.scope) and not any(map(varying.local, node.ins))

    def _own_axes(self, node: Node, once: bool) -> Axes:
        """Those along which the op's own lowering communicates."""
        if node.name == "to_submesh":
            return moved_along(node, self._program.submeshes, self._graph.grid)
        if node.has_effects:
            return self._graph.grid.active * once * bool(node.outs)
        rule, grid = self._program.constraints[node].rule, self._machine.grid
        if not (rule and rule.cost and node.outs):
            return ()
        sharded = self._assignment.strategies[node].lowered
        return tuple(a for factor, axes in sharded if rule.cost(factor, grid.size(axes)) for a in axes)

    def _own_transfer(self, node: Node, axes: Axes, outs: Sequence[Block]) -> Transfer | None:
        """An estimate, since only emitting the op shows its collectives."""
        rule, strategy, grid = (
            self._program.constraints[node].rule,
            self._assignment.strategies[node],
            self._machine.grid,
        )
        size = float(sum(block.nbytes for block in outs))
        if rule and rule.cost and strategy.lowered:
            devices = grid.size(itertools.chain(*dict(strategy.shardings).values()))
            costs = (rule.cost(factor, grid.size(its)) * grid.size(its) / devices for factor, its in strategy.lowered)
            size = sum(cost for cost in costs if cost < math.inf)
        return self._transfer("permute", split_axes(axes, grid), round(size), can_overlap=False)

    def _written_transfer(self, node: Node, ins: Sequence[Block]) -> Transfer | None:
        """Of a `lax` collective. A sum that stays Partial sends nothing here."""
        if not (kind := node.traits.collective) or any(b.partial for b in self._program.constraints[node].base):
            return None
        grid, groups = self._machine.grid, node.params.get("axis_index_groups")
        axes = tuple(a for a in split_axes(named_axes(node.name, node.params), grid) if a in grid.active)
        devices = len(groups[0]) if groups else grid.size(axes)
        size = received(kind, sent(node.name, [block.nbytes for block in ins]), devices)
        return self._transfer(kind, axes, size) if axes else None

    def _transfer(self, kind: str, axes: Axes, size: int, can_overlap: bool = True) -> Transfer | None:
        collective = Collective(kind, axes, size, seconds=self._machine.collective_seconds(kind, axes, size))
        return transfer_of([collective], self._machine, can_overlap)

    def _is_small_sum(self, reshard: Reshard) -> bool:
        plan = reshard.plan
        is_lone = len(plan.steps) == 1 and plan.steps[0][0].name == "all_reduce" and plan.steps[0][1] == plan.dtype
        return is_lone and plan.src.op == "sum" and not reshard.settled and plan.block_bytes <= _SMALL

    def _sums_last(self, instructions: list[Instruction]) -> list[Instruction]:
        """What waits for a small sum goes as late as it can, so that many such sums are sent at once."""
        if not self._small_sums:
            return instructions
        levels: dict[Any, int] = {}
        placed, effects = [], 0
        for instruction in instructions:
            level = max((levels.get(b.value, 0) + (b in self._small_sums) for b in instruction.ins), default=0)
            if any(inner.has_effects for inner in self._graph.nested(instruction.node)):
                level = effects = max(level, effects)
            levels.update((block.value, level) for block in instruction.outs)
            placed.append((level, instruction))
        # A light op that frees nothing stays with its readers. Otherwise all state would come from the host at once.
        needed: dict[Any, int] = {}
        for at, (level, instruction) in reversed(list(enumerate(placed))):
            if _can_wait(instruction) and (readers := [needed[b.value] for b in instruction.outs if b.value in needed]):
                placed[at] = (level := max(level, min(readers))), instruction
            for block in instruction.ins:
                needed[block.value] = min(needed.get(block.value, level), level - (block in self._small_sums))
        return [instruction for _, instruction in sorted(placed, key=lambda pair: pair[0])]

    def _with_reshards(self, scope: Scope, instructions: list[Instruction], last: Sequence[Block]) -> list[Instruction]:
        unplaced, placed = self._unplaced, list[Instruction]()
        to_come = {block for instruction in instructions for block in instruction.outs}
        needed = (*(block for instruction in instructions for block in instruction.ins), *last)
        sums = {b: unplaced[b] for b in needed if b in self._small_sums and b in unplaced and self._can_join(b, scope)}

        def place(block: Block) -> None:
            if (reshard := unplaced.get(block)) is None or reshard.scope is not scope:
                return
            place(reshard.ins[0])
            parts = [reshard]
            if block in sums:
                ready = (r for r in sums.values() if r.ins[0] not in to_come and r.ins[0] not in unplaced)
                parts = [r for r in ready if _kind_of_sum(r) == _kind_of_sum(reshard)] or parts
            for part in parts:
                del unplaced[part.outs[0]]
                sums.pop(part.outs[0], None)
            placed.append(self._joined(parts, reshard) if len(parts) > 1 else reshard)

        for instruction in instructions:
            for block in instruction.ins:
                place(block)
            placed.append(instruction)
            to_come.difference_update(instruction.outs)
        for block in last:
            place(block)
        return placed

    def _can_join(self, block: Block, scope: Scope) -> bool:
        value = block.value
        return self._unplaced[block].scope is scope and value not in self._program.submeshes and value.memory == DEVICE

    def _joined(self, parts: list[Reshard], first: Reshard) -> JointSum:
        return JointSum(
            node=first.node,
            scope=first.scope,
            ins=tuple(part.ins[0] for part in parts),
            outs=tuple(part.outs[0] for part in parts),
            seconds=max(part.seconds for part in parts),
            transfer=self._transfer("all_reduce", _kind_of_sum(first)[1], sum(part.plan.bytes for part in parts)),
            parts=tuple(parts),
        )

    def _submesh_of(self, instruction: Instruction) -> Any:
        """The sub-mesh that alone runs it. All devices must take part in a permute, so it has none."""
        node, submeshes, reshards = instruction.node, self._program.submeshes, self._copies.reshards
        if not isinstance(instruction, BlockOp) or node not in submeshes or node.is_link or node.name == "release":
            return ()
        plans = [reshards[block].plan for block in instruction.ins if block.value in submeshes and block in reshards]
        permutes = "permute" in (*(c.kind for plan in plans for c in plan.collectives), node.traits.collective)
        return () if permutes or instruction.own_axes or not (node.outs or node.has_effects) else submeshes[node]

    def _guarded(self, instructions: list[Instruction]) -> Iterator[Instruction]:
        """Ops that follow one another on a sub-mesh share a guard, with the reshards of what they make."""
        steps: list[list[Instruction]] = [[]]
        for instruction in instructions:
            steps[-1].append(instruction)
            if not isinstance(instruction, Reshard | JointSum):
                steps.append([])
        for submesh, group in itertools.groupby(filter(None, steps), lambda step: self._submesh_of(step[-1])):
            run = list(itertools.chain(*group))
            if not submesh:
                yield from run
                continue
            nodes = {i.node for i in run if isinstance(i, BlockOp)}
            inside = [i for i in run if isinstance(i, BlockOp) or i.ins[0].value.producer in nodes]
            yield from (i for i in run if not (isinstance(i, BlockOp) or i.ins[0].value.producer in nodes))
            made = (block for i in inside for block in i.outs)
            outs = tuple(b for b in made if any(user not in nodes for user, _ in self._graph.uses(b.value)))
            guard = OnSubmesh(node=inside[0].node, scope=run[-1].scope, ins=(), outs=outs, bodies=(), submesh=submesh)
            yield guard.with_bodies([BlockBody((), tuple(inside), outs)])


def _can_wait(instruction: Instruction) -> bool:
    if not isinstance(instruction, BlockOp) or instruction.flops or instruction.node.has_effects:
        return False
    sizes = [max((block.nbytes for block in blocks), default=0) for blocks in (instruction.ins, instruction.outs)]
    return sizes[0] <= sizes[1] and sum(bool(block.shape) for block in instruction.ins) <= 1


def _kind_of_sum(reshard: Reshard) -> tuple[Any, Axes]:
    return reshard.plan.dtype, reshard.plan.steps[0][0].axes
