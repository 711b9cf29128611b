"""Proposes tiles for the values that are largest at a program's peak, and estimates what each would save."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jdist._fit.judge import Candidate
from jdist._ir.graph import Node, Value
from jdist._rewrite.passes import Passes, Reach
from jdist._rewrite.resize import Cut, Resizer
from jdist._rewrite.steps import Tile
from jdist._rewrite.units import Units
from jdist._rules.rule import PARTIAL

# So many kinds of value are tried, each in all its dims, widely and narrowly.
_KINDS = 4
_SHARES = (0, 1 / 16, 1 / 2)
# A kind with less of the bytes that are over the cap, and of the temporaries, is not worth a loop.
_LEAST = 0.05
# Tiles of one dim whose costs differ by less than this share of the time cost alike.
_ALIKE = 0.002


class Tiling(NamedTuple):
    """A tile with any count. Bytes are of one device at the peak, and seconds are what it adds."""

    step: Tile
    size: int  # Of the dim.
    shrinks: dict[Value, int]  # What is live, and would be cut.
    added: float  # The bytes of running sums and of results that are put together.
    repeated: float  # The seconds of ops that are in several passes.
    each: float  # The seconds of one more tile.
    fewest: int = 2

    @property
    def counts(self) -> list[int]:
        return [n for n in counts_of(self.size // self.step.lanes) if n >= self.fewest]

    def saved(self, count: int) -> float:
        cut = self.counted(count).cut(self.size)
        return sum(self.shrinks.values()) * (1 - cut.step / cut.rows) - self.added

    def counted(self, count: int) -> Tile:
        return Tile(self.step.op, self.step.dim, count, self.step.lanes, self.step.share, self.step.result)


def counts_of(rows: int) -> list[int]:
    """Those that divide each device's rows, and where they lie far apart, those that do not."""
    near = {n for power in range(1, rows.bit_length() + 1) for n in (min(rows, 2**power), 3 * 2**power // 2)}
    whole = [n for low in range(1, math.isqrt(rows) + 1) if rows % low == 0 for n in (low, rows // low) if n > 1]
    return sorted({*whole, *(n for n in near if n <= rows and not any(0.6 * n < m < 1.6 * n for m in whole))})


def tilings(candidate: Candidate, resizer: Callable[[Cut], Resizer]) -> Iterator[Tiling]:
    seen: set[frozenset[tuple[Value, int]]] = set()
    units_of = functools.cache(functools.partial(Units, candidate.source.graph))
    for anchor in _anchors(candidate):
        node, units = anchor.producer, units_of(anchor.scope)
        assert node
        for dim, size in enumerate(anchor.shape):
            lanes = candidate.ways(anchor, dim)
            if size < 2 * lanes and (lanes := math.gcd(size, lanes)) == size:
                continue
            count = next((n for n in (2, 3, 5, 7) if size // lanes % n == 0), 2)
            step = Tile(candidate.source.labels[node], dim, count, lanes, result=node.outs.index(anchor))
            if not (seeds := [seed for seed in step.seeds(candidate.source) if seed[0].scope is anchor.scope]):
                continue
            reach, variants = Reach.of(units, resizer(step.first_cut(size)), seeds), []
            for share in _SHARES:
                if not (passes := Passes(reach, share)).is_worth:
                    continue
                found = _estimate(candidate, dataclasses.replace(step, share=share), size, passes)
                key = frozenset((v, passes.state(v)) for its in passes.loops for v in its.results)
                if key not in seen and anchor in found.shrinks and found.saved(found.counts[-1]) > 0:
                    seen.add(key)
                    variants.append(found)
            for found in _unbeaten(variants, _ALIKE * candidate.seconds):
                yield found
                yield from _past_one_row(candidate, found, anchor)


def _unbeaten(variants: list[Tiling], margin: float) -> Iterator[Tiling]:
    """The one that saves most, and each that saves less but is cheaper by more than `margin` seconds."""
    least = math.inf
    for tiling in sorted(variants, key=lambda its: -its.saved(its.counts[-1])):
        if (seconds := tiling.repeated + tiling.each * min(tiling.counts[-1], 8)) < least - margin:
            least = seconds
            yield tiling


def _past_one_row(candidate: Candidate, tiling: Tiling, anchor: Value) -> Iterator[Tiling]:
    """If a row for each device is too much, those along the nearest axis share one, as under tensor parallelism."""
    step, grid = tiling.step, candidate.machine.grid
    axes, rows = candidate.layout(anchor).dims[step.dim], tiling.size // step.lanes
    if len(axes) > 1 and grid.active[-1] in axes and tiling.saved(rows) < candidate.over:
        lanes = max(1, step.lanes // grid.size(grid.active[-1:]))
        if tiling.size // lanes > rows:
            yield tiling._replace(step=dataclasses.replace(step, lanes=lanes), fewest=rows + 1)


def _anchors(candidate: Candidate) -> list[Value]:
    """The largest of each kind, which is a shape in a scope. Alike layers make many of a kind."""
    kinds: dict[object, list[Value]] = {}
    for value in candidate.live:
        if value not in candidate.weights and value.producer and value.producer.name != "carry":
            kinds.setdefault((value.scope, value.shape), []).append(value)
    sizes = {kind: sum(candidate.live[value] for value in values) for kind, values in kinds.items()}
    least = _LEAST * min(candidate.over, sum(candidate.live.values()))
    found = []
    for kind in sorted((kind for kind in kinds if sizes[kind] > least), key=lambda kind: -sizes[kind]):
        if named := [value for value in kinds[kind] if value.producer in candidate.source.labels]:
            found.append(max(named, key=lambda value: value.nbytes))
    return found[:_KINDS]


def _estimate(candidate: Candidate, step: Tile, size: int, passes: Passes) -> Tiling:
    graph, trips = candidate.source.graph, passes.units.scope.trips
    results = {value for its in passes.loops for value in its.results}
    shrinks = {v: size for v, size in candidate.live.items() if passes.state(v) >= 0 and v not in results}
    sums = [v for v in results if passes.state(v) == PARTIAL]
    held = {v: candidate.least_bytes(v) * max(1, 4 // v.dtype.itemsize if v in sums else 1) for v in results}
    seen: set[Node] = set()
    repeated = 0.0
    for unit in (unit for its in passes.loops for unit in its.units):
        repeated += sum(candidate.op_seconds(n) * n.scope.trips for n in graph.nested(unit)) * (unit in seen)
        seen.add(unit)
    ops = sum(n.scope.trips for unit in seen for n in graph.nested(unit) if any(v in candidate.buffers for v in n.outs))
    each = candidate.storing_seconds(sum(held[v] for v in sums)) * trips + ops * candidate.machine.hardware.launch
    added = sum(max(0, size - candidate.live.get(value, 0)) for value, size in held.items())
    return Tiling(step, size, shrinks, added, repeated, each)
