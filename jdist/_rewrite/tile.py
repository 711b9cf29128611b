"""Tiling, which is sharding in time: micro-batches, a loss in chunks and blockwise attention are all this rewrite."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jdist._ir import facts
from jdist._ir.graph import Node, Scope, Value
from jdist._ir.inliner import At
from jdist._layout.grid import Shape
from jdist._reshard import blocks
from jdist._rewrite.copier import Copier
from jdist._rewrite.follow import Seed
from jdist._rewrite.passes import Pass, Passes, Reach
from jdist._rewrite.resize import Cut, Resizer, is_positional, settings_of
from jdist._rewrite.units import Units
from jdist._rewrite.writer import Labelled, OpenScan, Writer, traced
from jdist._rules.random import bits_at
from jdist._rules.rule import PARTIAL, PARTIAL_OTHER, REPLICATED

_COMBINE: dict[str, Any] = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "any": lax.bitwise_or,
    "all": lax.bitwise_and,
}


def tiled(source: Labelled, seeds: Sequence[Seed], cut: Cut, share: float) -> Labelled | None:
    """With loops over tiles in each scope that has seeds. None if no seed can be tiled."""
    resizer, plans = Resizer(cut), dict[Scope, Passes]()
    for scope in dict.fromkeys(value.scope for value, _ in seeds):
        if any(outer.encloses(scope) or scope.encloses(outer) for outer in plans):
            continue
        reach = Reach.of(Units(source.graph, scope), resizer, [seed for seed in seeds if seed[0].scope is scope])
        if (plan := Passes(reach, share)).is_worth:
            plans[scope] = plan
    return _Tiler(Writer(source), plans, resizer, seeds[0][0].producer.source).copied() if plans else None  # type: ignore[union-attr]


class _Tiler(Copier):
    def __init__(self, out: Writer, plans: dict[Scope, Passes], resizer: Resizer, source: Any) -> None:
        super().__init__(out)
        self.plans, self.resizer, self.zeros, self._source = plans, resizer, facts.zeros(self.graph), source

    def body(self, old: Scope, new: Scope) -> None:
        for step in self.plans[old].ordered() if old in self.plans else self.graph.body(old):
            if isinstance(step, Pass):
                self._loop(self.plans[old], step, new)
            else:
                self.unit(step, new)

    def _loop(self, plan: Passes, step: Pass, scope: Scope) -> None:
        """The tile that is left over goes first, outside the loop."""
        out, cut = self.out, self.resizer.cut
        # It is in the backward pass only if all of it is.
        at = At(scope, step.units[0].source or self._source)
        trips, left = divmod(cut.rows, cut.step)
        totals = {value: self._start(plan, value, at) for value in step.results}
        if left:
            totals = _Trip(self, plan, at, None, left).run(step, totals)
        if cut.loops:
            loop = OpenScan(out, at, trips)
            carried = {value: loop.carry(total) for value, total in totals.items()}
            trip = _Trip(self, plan, loop.inside, loop.position, cut.step)
            for value, total in trip.run(step, {value: its[0] for value, its in carried.items()}).items():
                loop.next[carried[value][0]] = total
            loop.close()
            totals = {value: its[1] for value, its in carried.items()}
        for index in range(0 if cut.loops else trips):
            totals = _Trip(self, plan, at, out.scalar(index, scope), cut.step).run(step, totals)
        for value, total in totals.items():
            where = At(scope, value.producer.source)  # type: ignore[union-attr]
            self.env[value] = out.apply(_restored, where, total, shape=value.shape, dtype=value.dtype)

    def _start(self, plan: Passes, value: Value, at: At) -> Value:
        state, dtype, fill = plan.state(value), value.dtype, 0
        if state in (PARTIAL, PARTIAL_OTHER):
            op = self.combining(plan, value)
            widens = op in ("sum", "prod") and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
            dtype = jnp.dtype("float32") if widens else dtype
            fill = blocks.identity(op, dtype)
        shape = _in_lanes(value.shape, state, self.resizer.cut.lanes) if state >= 0 else value.shape
        return self.out.apply(_full, at, shape=shape, fill=fill, dtype=dtype)

    def combining(self, plan: Passes, value: Value) -> str:
        return "sum" if plan.state(value) == PARTIAL else self.resizer.rule(value.producer).op  # type: ignore[return-value,union-attr]


class _Trip(Copier):
    """Writes one pass for one tile: that of the loop's `index`, or with None the one that is left over."""

    def __init__(self, tiler: _Tiler, plan: Passes, at: At, index: Value | None, rows: int) -> None:
        super().__init__(tiler.out)
        self.tiler, self.plan, self.at, self.index, self.rows = tiler, plan, at, index, rows
        self.resizer, self.cut = tiler.resizer, tiler.resizer.cut
        self._totals: dict[Value, Value] = {}
        self._in_place: dict[Node, Value] = {}

    def run(self, step: Pass, totals: dict[Value, Value]) -> dict[Value, Value]:
        """`totals` with this tile added."""
        self._totals = dict(totals)
        for value in totals:
            link, read = value.producer, any(self.plan.flows(*use) for use in self.graph.uses(value))
            if link and link.name == "ys" and self.plan.state(value) == PARTIAL and not read:
                self._in_place[link] = value
        for unit in step.units:
            self.unit(unit, self.at.scope)
            for value in self.plan.units.results[unit]:
                if value in totals and value.producer not in self._in_place:
                    self._totals[value] = self._added(value)
        return self._totals

    def _added(self, value: Value) -> Value:
        state, total, part = self.plan.state(value), self._totals[value], self.env[value]
        at = self.at._replace(source=value.producer.source)  # type: ignore[union-attr]
        if state >= 0:
            start = self._first_row(value.shape[state])
            return self.out.apply(_pasted, at, total, part, start, dim=state, lanes=self.cut.lanes)
        if state == REPLICATED:
            return part
        return self.out.apply(_combined, at, total, part, op=self.tiler.combining(self.plan, value))

    def _first_row(self, size: int) -> Value:
        cut = self.cut
        if self.index is None:
            return self.out.scalar(cut.scaled(size, cut.rows - self.rows), self.at.scope)
        return self.out.apply(lax.mul, self.at, self.index, self.out.scalar(cut.scaled(size, cut.step), self.at.scope))

    def _tile_of(self, whole: Value, dim: int, at: At) -> Value:
        size = whole.shape[dim]
        rows = self.cut.scaled(size, self.rows)
        return self.out.apply(_taken, at, whole, self._first_row(size), dim=dim, lanes=self.cut.lanes, rows=rows)

    def operand(self, node: Node, index: int, scope: Scope) -> Value:
        old, need, at = node.ins[index], self.plan.options[node].ins[index], At(scope, node.source)
        if old in self.env and self.plan.state(old) == need and need != PARTIAL_OTHER:
            return self.env[old]
        if old in self.tiler.zeros and need != REPLICATED:
            return self.out.apply(_full, at, shape=self.cut.shape(old, need, self.rows), fill=0, dtype=old.dtype)
        is_own = old in self.env and self.plan.state(old) == REPLICATED
        whole = self.env[old] if is_own else self.tiler.value(old, scope)
        if need >= 0:
            return self._tile_of(whole, need, at)
        if need != PARTIAL or self.index is None:
            return whole
        # A whole value is the term of the first tile.
        first = self.out.scalar(-1 if self.cut.rows % self.cut.step else 0, scope)
        return self.out.apply(_term, at, whole, self.index, first)

    def op(self, node: Node, scope: Scope) -> None:
        option, at = self.plan.options[node], At(scope, node.source)
        ins = [self.operand(node, i, scope) for i in range(len(node.ins))]
        if option.factor is None:
            self.bind(node, ins, scope)
            return
        shapes, params = self.resizer.shapes(node, option, self.rows), self.resizer.params(node, option, self.rows)
        if params is not None:
            self.bind(node, ins, scope, shapes, params)
            return
        first = len(self.out.nodes)
        if is_positional(node):
            outs = self._positional(node, ins, shapes[0], option.outs[0], at)
        else:
            lowered, pairs = (
                self.resizer.lowered(node, option, self.rows),
                zip(node.ins + node.outs, option.ins + option.outs, strict=True),
            )
            assert lowered
            start = self._first_row(next(value.shape[dim] for value, dim in pairs if dim >= 0))
            outs = self.out.inline(lowered.jaxpr, [*ins, start], at)
        for new in self.out.nodes[first:]:
            if new.name == node.name or new is outs[0].producer:
                self.out.stands_for(new, node)
        self.env.update(zip(node.outs, outs, strict=True))

    def _positional(self, node: Node, ins: list[Value], shape: Shape, dim: int, at: At) -> list[Value]:
        size = node.outs[0].shape[dim]
        counted = self.out.apply(_iota, self.at, size=size, dtype=blocks.index_dtype(size))
        positions = self._tile_of(counted, 0, self.at)
        with settings_of(node):
            jaxpr = traced(functools.partial(_from_positions, node, shape, dim), [positions, *ins])
        return self.out.inline(jaxpr, [positions, *ins], at)

    def entered(self, node: Node, opened: Any) -> None:
        """A stack of terms is added to its total slice by slice, so that there is no second stack."""
        for link in self.graph.links(node.control, "ys"):
            if link in self._in_place:
                self.env[link.outs[0]] = opened.carry(self._totals[link.outs[0]])

    def leave(self, link: Node, opened: Any, bodies: Sequence[Scope]) -> None:
        if link not in self._in_place:
            super().leave(link, opened, bodies)
            return
        (value,), term = link.outs, self.operand(link, 0, bodies[0])
        carried: Any = self.env.pop(value)
        inside, self._totals[value] = carried
        at = At(bodies[0], link.ins[0].producer.source if link.ins[0].producer else link.source)
        opened.next[inside] = self.out.apply(_added_at, at, inside, term, opened.position)


def _iota(size: int, dtype: Any) -> Array:
    return lax.iota(dtype, size)


def _from_positions(node: Node, shape: Shape, dim: int, positions: Array, *key: Array) -> list[Array]:
    def along(d: int) -> Array:
        return positions if d == dim else blocks.indices(shape[d], ())

    if key:
        return bits_at(node, key[0], shape, along)
    counted = node.params["dimension"]
    return [lax.broadcast_in_dim(along(counted).astype(node.outs[0].dtype), shape, (counted,))]


def _full(shape: Shape, fill: Any, dtype: Any) -> Array:
    return blocks.full(shape, fill, dtype)


def _in_lanes(shape: Shape, dim: int, lanes: int) -> Shape:
    return shape if lanes == 1 else (*shape[:dim], lanes, shape[dim] // lanes, *shape[dim + 1 :])


def _taken(x: Array, start: Array, dim: int, lanes: int, rows: int) -> Array:
    part = blocks.window_dim(x.reshape(_in_lanes(x.shape, dim, lanes)), dim + (lanes > 1), start, rows)
    return part.reshape(blocks.replaced(x.shape, dim, lanes * rows))


def _pasted(total: Array, part: Array, start: Array, dim: int, lanes: int) -> Array:
    starts = blocks.replaced((0,) * total.ndim, dim + (lanes > 1), start)
    return blocks.paste(total, part.reshape(_in_lanes(part.shape, dim, lanes)), starts)


def _term(x: Array, index: Array, first: Array) -> Array:
    return blocks.select(index == first, x, 0)


def _combined(total: Array, part: Array, op: str) -> Array:
    return _COMBINE[op](total, part.astype(total.dtype))


def _added_at(total: Array, term: Array, index: Array) -> Array:
    summed = blocks.window_dim(total, 0, index, 1) + term.astype(total.dtype)[None]
    return blocks.paste(total, summed, (index, *[0] * term.ndim))


def _restored(total: Array, shape: Shape, dtype: Any) -> Array:
    return (total if total.dtype == dtype else total.astype(dtype)).reshape(shape)
