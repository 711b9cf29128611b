"""A stencil for one count of blocks: what each device computes and fetches, found from the results backwards."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jdist._layout.grid import Grid, ceil_div
from jdist._reshard import blocks
from jdist._rules.rule import Factor
from jdist._rules.stencil.halos import Halo, halo
from jdist._rules.stencil.spans import Box, Sharded, Span, masked, merged, reboxed, reframed
from jdist._rules.stencil.steps import Context, Step, Work

Ticket = tuple[Any, int]  # A value, and the number of a request for a box of it.


class Place(NamedTuple):
    """Position j of `dim` belongs with position `offset + j * scale` of an evenly sharded dim of `size`."""

    dim: int
    offset: int
    scale: int
    size: int


class _Fetch(NamedTuple):
    """From a device's own block to a box. `boxes` has the box before each halo, and after the last."""

    halos: list[Halo]
    boxes: list[Box]


class Passage:
    def __init__(
        self,
        sources: Sequence[Any],
        steps: Sequence[Step],
        results: Sequence[Any],
        placed: Mapping[Any, Place],
        context: Context,
        ways: Mapping[Factor, int],
    ) -> None:
        self._sources, self._context, self._placed = sources, context, placed
        self._all = Box((), {factor: np.ones(k, bool) for factor, k in ways.items()}, context.sizes)
        self._requests: dict[Any, list[Box]] = defaultdict(list)
        self._hulls: dict[Any, tuple[list[Box], list[tuple[int, Box]]]] = {}
        self._fetches: dict[Any, list[_Fetch]] = {}
        self._works: list[tuple[Any, list[tuple[Box, Work, list[Ticket | None]]]]] = []
        self._results = [self._request(value, self._even(value)) for value in results]
        for step in reversed(steps):
            boxes = self._merged(step.out)
            if step.out in placed and boxes:
                self._fetches[step.out] = [_fetch(self._own(step.out), box) for box in boxes]
                boxes = [self._own(step.out)]
            works = [(box, step.work(box, context)) for box in boxes]
            self._works.append((step.out, [(b, w, [self._request(*read) for read in w.reads]) for b, w in works]))
        for value in sources:
            self._fetches[value] = [_fetch(self._even(value), box) for box in self._merged(value)]
        self.received = sum(
            its.received * math.prod(blocks.replaced(box.shape, its.dim, 1)) * value.dtype.itemsize
            for value, fetches in self._fetches.items()
            for fetch in fetches
            for its, box in zip(fetch.halos, fetch.boxes, strict=False)
        )
        # A block is copied to be joined with its halo. Placed values are computed once, and so are stored.
        self.held = sum(
            blocks.nbytes(fetches[0].boxes[-1].shape, value.dtype)
            for value, fetches in self._fetches.items()
            if fetches and (value in placed or any(its.received for its in fetches[0].halos))
        )

    def _even(self, value: Any) -> Box:
        spans = map(self._all.even, self._context.factors[value], value.shape)
        return self._all._replace(spans=tuple(spans))

    def _own(self, value: Any) -> Box:
        box, (dim, offset, scale, size) = self._even(value), self._placed[value]
        ways = len(box.spans[dim].low)
        starts, last = np.arange(ways + 1) * ceil_div(size, ways), value.shape[dim]
        first = min(offset, offset + (last - 1) * scale)
        edges = np.clip(-((first - starts) // abs(scale)), 0, last)
        edges[0], edges[-1] = 0, last
        span = Span.between(box.spans[dim].factor, edges[:-1], edges[1:])
        return box.along(dim, span if scale > 0 else span.mirrored(last))

    def _request(self, value: Any, box: Box) -> Ticket | None:
        if box.is_empty:
            return None
        self._requests[value].append(box)
        return value, len(self._requests[value]) - 1

    def _merged(self, value: Any) -> list[Box]:
        dims = enumerate(zip(self._context.factors[value], value.shape, strict=True))
        periods = [n if f in self._all.users and d in self._context.periodic[value] else None for d, (f, n) in dims]
        self._hulls[value] = merged(self._requests[value], periods)
        return self._hulls[value][0]

    def pull(self, operands: Sequence[Array], sharded: Sharded, grid: Grid) -> list[Array]:
        """The blocks of the results."""
        fetched = [self._fetched(value, x, sharded, grid) for value, x in zip(self._sources, operands, strict=True)]
        return self._computed(fetched, sharded, grid)

    def push(self, operands: Sequence[Array], sharded: Sharded, grid: Grid) -> list[Array]:
        """The transpose of `pull`."""
        fetches = [self._fetches[value] for value in self._sources]
        shapes = [
            [jax.ShapeDtypeStruct(fetch.boxes[-1].shape, value.dtype) for fetch in its]
            for value, its in zip(self._sources, fetches, strict=True)
        ]
        terms = [jnp.asarray(x) for x in operands]
        for i, (value, _) in enumerate(self._results):  # type: ignore[misc]
            for dim, span in enumerate(self._even(value).spans):
                terms[i] = masked(terms[i], dim, span, sharded)
        (spans,) = jax.linear_transpose(lambda fetched: self._computed(fetched, sharded, grid), shapes)(terms)
        results = []
        for value, its, xs in zip(self._sources, fetches, spans, strict=True):
            first, *rest = (
                _spilled(x, fetch, self._even(value), sharded, grid) for x, fetch in zip(xs, its, strict=True)
            )
            results.append(sum(rest, first))
        return results

    def _fetched(self, value: Any, x: Array, sharded: Sharded, grid: Grid) -> list[Array]:
        own, found = self._own(value) if value in self._placed else self._even(value), []
        for halos, boxes in self._fetches[value]:
            block = reboxed(jnp.asarray(x), own, boxes[0], sharded)
            for its, box in zip(halos, boxes[1:], strict=True):
                block = its.fetch(block, box, sharded, grid)
            found.append(block)
        return found

    def _computed(self, fetched: Sequence[list[Array]], sharded: Sharded, grid: Grid) -> list[Array]:
        made = dict(zip(self._sources, fetched, strict=True))

        def served(ticket: Ticket | None) -> Any:
            if ticket is None:
                return None
            value, number = ticket
            if value.literal is not None:
                return reboxed(value.literal, self._even(value), self._requests[value][number], sharded)
            hulls, places = self._hulls[value]
            hull, box = places[number]
            return reboxed(made[value][hull], hulls[hull], box, sharded)

        for value, works in reversed(self._works):
            made[value] = [
                reboxed(work.emit(list(map(served, tickets)), sharded, grid), work.made, box, sharded)
                for box, work, tickets in works
            ]
            if value in self._fetches:
                made[value] = self._fetched(value, made[value][0], sharded, grid)
        return list(map(served, self._results))


def _fetch(own: Box, box: Box) -> _Fetch:
    """Dims that are not sharded are cut first, and then those that shrink most, so that less is sent."""
    dims = [d for d, span in enumerate(own.spans) if span.factor is not None]
    dims.sort(key=lambda d: box.spans[d].length / own.spans[d].length)
    boxes = [box.of([own.spans[d] if d in dims else span for d, span in enumerate(box.spans)])]
    for d in dims:
        boxes.append(boxes[-1].along(d, box.spans[d]))
    return _Fetch([halo(d, own.spans[d], box.spans[d]) for d in dims], boxes)


def _spilled(x: Array, fetch: _Fetch, own: Box, sharded: Sharded, grid: Grid) -> Array:
    for its, box in reversed(list(zip(fetch.halos, fetch.boxes, strict=False))):
        x = its.spill(x, box, sharded, grid)
    for dim, (have, want) in enumerate(zip(fetch.boxes[0].spans, own.spans, strict=True)):
        x = reframed(x, dim, have, want, sharded) if want.factor is None else x
    return x
