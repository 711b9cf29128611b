"""Splits the part of a scope that is to be tiled into passes: loops over the tiles, each of which needs none after it.

    count = keep.sum(); grad = f(x, count)      # Two passes, since each tile of the second needs the whole count.

A large value that a later pass needs is computed again there. A small one is put together, and sliced anew.
"""

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jdist._ir.graph import DEVICE, Node, Value
from jdist._rewrite.follow import Seed, follow, linear_option, within
from jdist._rewrite.residuals import from_inputs
from jdist._rewrite.resize import Resizer
from jdist._rewrite.units import Units
from jdist._rules.rule import PARTIAL, REPLICATED, Option

# Values of at least this share of the largest seed are never put together only to be sliced again.
_LARGE = 1 / 16
# All passes together may run the tiled ops so many times. A statistic in each layer would take a pass for each.
_MOST_REPEATS = 4


class Pass(NamedTuple):
    units: list[Node]
    results: list[Value]  # What it puts together.


class Reach(NamedTuple):
    """The units that can run on tiles of some seeds' factor, with an option for each of their nodes."""

    units: Units
    resizer: Resizer
    largest_seed: int
    able: dict[Node, dict[Node, Option]]

    @classmethod
    def of(cls, units: Units, resizer: Resizer, seeds: Sequence[Seed]) -> "Reach":
        followed, able = follow(units, resizer, seeds), {}
        for unit in units.order:
            if unit.control and (found := within(unit, units, followed, resizer)):
                able[unit] = found
            elif not unit.control and unit in followed:
                able[unit] = {unit: followed[unit]}
        return cls(units, resizer, max(value.nbytes for value, _ in seeds), able)


class Passes:
    """Values of at least `share` of the seeds' bytes are tiled, and all that lies between them."""

    def __init__(self, reach: Reach, share: float) -> None:
        units, self._resizer, most, able = reach
        self.units, self._large = units, most * max(share, _LARGE)
        self.options = {node: option for options in able.values() for node, option in options.items()}
        core = [unit for unit in able if self._touches(unit, most * share)]
        region = able.keys() & self._closure(core, self._before) & self._closure(core, self._after)
        # A constant, such as a mask or the cotangent of a mean, is cheaper to make for each tile than to keep.
        self._data = from_inputs(units.graph)
        constants = {u for u in able if not u.control and self._data.isdisjoint(units.results[u])}
        region = self._closure(list(region), lambda unit: constants.intersection(self._before(unit)))
        while True:
            self._enclose(region, able)
            self._passes = self._split()
            idle = [h for h, its in self._passes.items() if not any(self._touches(u, self._large) for u in its.units)]
            if not (dropped := {unit for unit in region if self._height[unit] in idle}):
                break
            region -= dropped
        repeats = sum(len(its.units) for its in self._passes.values())
        self.is_worth = 0 < repeats <= _MOST_REPEATS * len(self._tiled) and not self._cuts_on_host()

    def _cuts_on_host(self) -> bool:
        """Only a device can slice an array, or put one together."""
        cut = [value for its in self._passes.values() for value in its.results]
        for node, option in self.options.items():
            cut += [v for v, need in zip(node.ins, option.ins, strict=True) if need not in (REPLICATED, self.state(v))]
        return any(value.memory != DEVICE for value in cut)

    @property
    def loops(self) -> list[Pass]:
        return [its for its in reversed(self._passes.values()) if its.units]

    def state(self, value: Value) -> int:
        """As a pass makes it."""
        maker = value.producer
        return self.options[maker].outs[maker.outs.index(value)] if maker in self.options else REPLICATED

    def _touches(self, unit: Node, least: float) -> bool:
        read = (n.ins[i] for n, i in self.units.reads[unit] if self.options[n].ins[i] >= 0)
        made = (value for value in self.units.results[unit] if self.state(value) >= 0)
        return any(value.nbytes >= least for value in (*read, *made))

    def _before(self, unit: Node) -> Iterable[Node | None]:
        return map(self.units.maker, self.units.operands[unit])

    def _after(self, unit: Node) -> Iterable[Node | None]:
        return (reader for value in self.units.results[unit] for reader in self.units.readers(value))

    @staticmethod
    def _closure(start: Sequence[Node], neighbours: object) -> set[Node]:
        found, pending = set(start), list(start)
        while pending:
            new = set(neighbours(pending.pop())) - found - {None}  # type: ignore[operator]
            found |= new
            pending += new
        return found

    def _enclose(self, region: set[Node], able: dict[Node, dict[Node, Option]]) -> None:
        """The tiled units: `region`, what only adds up its terms, and what works on whole values that it makes."""
        units, self.options, self._tiled = self.units, {}, set[Node]()
        for unit in units.order:
            inside = [value for value in units.operands[unit] if units.maker(value) in self._tiled]
            states = {self.state(value) for value in inside}
            if unit in region:
                self.options |= able[unit]
            elif states == {REPLICATED} and units.is_pure(unit) and not any(v.manual for v in units.results[unit]):
                self.options |= {n: Option.replicated(len(n.ins), len(n.outs)) for n in units.graph.nested(unit)}
            elif states == {PARTIAL} and (option := self._adding(unit, inside)):
                self.options[unit] = option
            else:
                continue
            self._tiled.add(unit)

    def _adding(self, unit: Node, terms: list[Value]) -> Option | None:
        """Terms that are added in the loop share one running sum, as those of a tied weight do."""
        if unit.control or set(unit.ins) != set(terms) or any(len(self.units.readers(v)) > 1 for v in terms):
            return None
        if not unit.outs or unit.outs[0].nbytes < terms[0].nbytes:
            return None
        is_cheap = unit.name in ("add", "add_any") or (unit.traits.view and unit.name != "broadcast_in_dim")
        return linear_option(unit, set(range(len(unit.ins))), self._resizer) if is_cheap else None

    def flows(self, node: Node, index: int) -> bool:
        """Whether a tile of this operand is enough for `node`, as a pass makes it."""
        value = node.ins[index]
        if node not in self.options or self.units.maker(value) not in self._tiled:
            return False
        return self.state(value) in (REPLICATED, self.options[node].ins[index]) and self.state(value) >= PARTIAL

    def _edges(self) -> dict[Node, list[tuple[Node, Value | None, bool]]]:
        """For each unit: the makers of what it reads, that value, and whether a loop must end in between."""
        units, edges, effect = self.units, dict[Node, list[tuple[Node, Value | None, bool]]](), None
        for unit in units.order:
            reads = ((units.maker(n.ins[i]), n.ins[i], self.flows(n, i)) for n, i in units.reads[unit])
            edges[unit] = [(maker, v, maker in self._tiled and not flows) for maker, v, flows in reads if maker]
            if units.has_effects(unit):
                edges[unit] += [(effect, None, False)] if effect else []
                effect = unit
        return edges

    def _split(self) -> dict[int, Pass]:
        """By height, which is how many passes must follow. Each unit runs as late as it can."""
        units, tiled, edges = self.units, self._tiled, self._edges()
        self._needs = edges
        self._height = height = {unit: int(unit in tiled) for unit in units.order}
        for unit in reversed(units.order):
            for maker, _, ends in edges[unit]:
                height[maker] = max(height[maker], height[unit] + ends)
        # What reads a large value joins the pass that makes it, if it can, so that the value is made just once.
        for unit in (unit for unit in units.order if unit in tiled):
            earliest = min((height[maker] - ends for maker, _, ends in edges[unit]), default=0)
            if any(
                v and not ends and self._is_large(v) and height[maker] == earliest for maker, v, ends in edges[unit]
            ):
                height[unit] = earliest
        passes = {}
        wanted = {v: None for u in units.order if u in tiled for v in units.results[u] if None in units.readers(v)}
        wanted |= {v: None for u in units.order if u not in tiled for _, v, ends in edges[u] if v and ends}
        # The last pass first, since it says what the earlier ones must keep.
        for level in sorted({height[unit] for unit in tiled}):
            results = [v for v in wanted if (made := units.maker(v)) and height[made] == level]
            members = self._closure([units.maker(v) for v in results], lambda u: self._feeding(u, level))  # type: ignore[misc]  # noqa: B023
            ordered = sorted(members, key=units.position.__getitem__)
            for maker, value, ends in (edge for unit in ordered for edge in edges[unit]):
                if value and maker in tiled and (ends or maker not in members):
                    wanted[value] = None
            passes[level] = Pass(ordered, results)
        return passes

    def _is_large(self, value: Value) -> bool:
        return (value.nbytes >= self._large and self.state(value) >= 0) or value.memory != DEVICE

    def _feeding(self, unit: Node, level: int) -> Iterable[Node]:
        for maker, value, ends in self._needs[unit]:
            is_made_here = self._height[maker] == level or (
                value and (self._is_large(value) or value not in self._data)
            )
            if value and maker in self._tiled and not ends and is_made_here:
                yield maker

    def ordered(self) -> list[Node | Pass]:
        """The passes and the other units, as near to the order of the program as the passes allow."""
        units, tiled = self.units, self._tiled
        steps: dict[Node | int, Node | Pass] = {unit: unit for unit in units.order if unit not in tiled}
        steps |= {level: its for level, its in self._passes.items() if its.units}
        waits: dict[Node | int, set[Node | int]] = {}
        followers: dict[Node | int, list[Node | int]] = {key: [] for key in steps}
        rank: dict[Node | int, tuple[int, int]] = {}
        for key, step in steps.items():
            members = step.units if isinstance(step, Pass) else [step]
            inside, rank[key] = set(members), (units.position[members[-1]], len(rank))
            makers = (m for u in members for m, _, ends in self._needs[u] if ends or m not in inside)
            waits[key] = {self._height[maker] if maker in tiled else maker for maker in makers}
            for other in waits[key]:
                followers[other].append(key)
        ready, found = [(rank[key], key) for key in steps if not waits[key]], []
        heapq.heapify(ready)
        while ready:
            found.append(steps[key := heapq.heappop(ready)[1]])
            for follower in followers[key]:
                waits[follower].remove(key)
                if not waits[follower]:
                    heapq.heappush(ready, (rank[follower], follower))
        assert len(found) == len(steps)
        return found
