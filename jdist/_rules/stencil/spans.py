"""The part of an array that each device works on, and local moves of a block from one such part to another."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdist._layout.grid import Axes, Shape, ceil_div
from jdist._reshard import blocks
from jdist._rules.rule import Factor

Sharded = Mapping[Factor, Axes]


@dataclass(frozen=True, eq=False)
class Span:
    """Along one dim, device i has `length` positions from `origin[i]` on. Only `low[i]:high[i]` of them matter.

    There is a device for each block of `factor`, or just one if that is None. The others hold arbitrary numbers.
    """

    factor: Factor | None
    origin: np.ndarray
    length: int
    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def even(factor: Factor | None, size: int, ways: int) -> "Span":
        """The blocks of a sharded dim."""
        origin = np.arange(ways) * (length := ceil_div(size, ways))
        return Span(factor, origin, length, np.minimum(origin, size), np.minimum(origin + length, size))

    @staticmethod
    def between(factor: Factor | None, low: np.ndarray, high: np.ndarray) -> "Span":
        return Span(factor, low, max(1, int((high - low).max())), low, high)

    @property
    def active(self) -> np.ndarray:
        return self.low < self.high

    def shifted(self, by: Any) -> "Span":
        return Span(self.factor, self.origin + by, self.length, self.low + by, self.high + by)

    def strided(self, stride: int, extent: int = 1) -> "Span":
        """What these results read, if result j reads `extent` positions from `j * stride` on."""
        high = np.where(self.active, (self.high - 1) * stride + extent, self.low * stride)
        return Span(self.factor, self.origin * stride, (self.length - 1) * stride + extent, self.low * stride, high)

    def thinned(self, stride: int, extent: int = 1) -> "Span":
        """The results that read any of these positions, in the sense of `strided`."""
        origin, low = (-((extent - 1 - x) // stride) for x in (self.origin, self.low))
        length = max(1, int(((self.origin + self.length - 1) // stride - origin).max()) + 1)
        return Span(self.factor, origin, length, low, np.where(self.active, (self.high - 1) // stride + 1, low))

    def mirrored(self, size: int) -> "Span":
        return Span(self.factor, size - self.origin - self.length, self.length, size - self.high, size - self.low)

    def within(self, start: int, stop: int) -> "Span":
        """The part from `start` to `stop`. Blocks stay at one distance from the old ones, unless that wastes half."""
        low, high = np.clip(self.low, start, stop), np.clip(self.high, start, stop)
        if not (active := low < high).any():
            return replace(self, low=low, high=low)
        front, back = int((low - self.origin)[active].min()), int((high - self.origin)[active].max())
        if 2 * (high - low).max() <= back - front:
            return Span.between(self.factor, low, high)
        return Span(self.factor, self.origin + front, back - front, low, high)

    def covers(self, other: "Span") -> bool:
        return bool(((self.low <= other.low) & (other.high <= self.high))[other.active].all())

    def nearest(self, other: "Span", period: int) -> "Span":
        """The same positions of a periodic dim, counted so that they lie next to `other`."""
        middle = np.where(other.active, other.low + other.high, 2 * other.origin + other.length)
        return self.shifted((middle - self.low - self.high + period) // (2 * period) * period)

    def hull(self, other: "Span") -> "Span":
        """Both, in blocks that stay at one distance from this span's."""
        mine, theirs = self.active, other.active
        distances = (other.origin - self.origin)[mine & theirs]
        origin = np.where(mine | ~theirs, self.origin, other.origin - (distances[0] if len(distances) else 0))
        distances = (other.origin - origin)[theirs]
        front, back = min(0, int(distances.min())), max(self.length, int(distances.max()) + other.length)
        low = np.where(mine & theirs, np.minimum(self.low, other.low), np.where(mine, self.low, other.low))
        high = np.where(mine & theirs, np.maximum(self.high, other.high), np.where(mine, self.high, other.high))
        return Span(self.factor, origin + front, back - front, low, high)


class Box(NamedTuple):
    """A span for each dim. `users` has, for each sharded factor, the devices along it that have a use for the box.

    `sizes` has the length of each factor along which the arrays are a tile of those that were traced.
    """

    spans: tuple[Span, ...]
    users: Mapping[Factor, np.ndarray]
    sizes: Mapping[Factor | None, int]

    @property
    def shape(self) -> Shape:
        return tuple(span.length for span in self.spans)

    @property
    def is_empty(self) -> bool:
        return not all(span.active.any() for span in self.spans)

    def of(self, spans: Sequence[Span]) -> "Box":
        """A box that this one is made from."""
        users = {**self.users, **{s.factor: s.active for s in spans if s.factor is not None}}
        return Box(tuple(spans), users, self.sizes)

    def along(self, dim: int, span: Span) -> "Box":
        return self.of(blocks.replaced(self.spans, dim, span))

    def whole(self, factor: Factor | None, size: int) -> Span:
        """All of a dim, on the devices that have a use for this box."""
        users, size = self.users.get(factor, np.ones(1, bool)), self.sizes.get(factor, size)
        zeros = np.zeros(len(users), np.int64)
        return Span(factor if factor in self.users else None, zeros, size, zeros, size * users)

    def even(self, factor: Factor | None, size: int) -> Span:
        size = self.sizes.get(factor, size)
        return Span.even(factor, size, len(self.users[factor])) if factor in self.users else Span.even(None, size, 1)


def merged(boxes: Sequence[Box], periods: Sequence[int | None]) -> tuple[list[Box], list[tuple[int, Box]]]:
    """Fewer boxes that hold all of `boxes` in no more room; and for each of those, which holds it and where."""
    hulls: list[Box] = []
    places: dict[int, tuple[int, Box]] = {}
    for i in sorted(range(len(boxes)), key=lambda i: -math.prod(boxes[i].shape)):
        box = boxes[i]
        for h, hull in enumerate(hulls):
            spans = [s.nearest(t, n) if n else s for s, t, n in zip(box.spans, hull.spans, periods, strict=True)]
            users = {factor: its | box.users[factor] for factor, its in hull.users.items()}
            both = Box(tuple(map(Span.hull, hull.spans, spans)), users, box.sizes)
            if math.prod(both.shape) <= math.prod(hull.shape) + math.prod(box.shape):
                hulls[h], places[i] = both, (h, box.of(spans))
                break
        else:
            places[i] = len(hulls), box
            hulls.append(box)
    return hulls, [places[i] for i in range(len(boxes))]


def _offsets(inner: Span, outer: Span, active: np.ndarray) -> np.ndarray:
    """Where `inner` starts in `outer`. Idle devices follow the others, so that the offset is static if it can be."""
    offsets = inner.origin - outer.origin
    return np.where(active, offsets, offsets[active.argmax()] * active.any())


def _overlap(a: Span, b: Span) -> np.ndarray:
    return np.maximum(a.low, b.low) < np.minimum(a.high, b.high)


def _padded(x: Array, dim: int, fill: Any, low: int, high: int, interior: int = 0) -> Array:
    if not (low or high or interior):
        return x
    return lax.pad(x, blocks.full((), fill, x.dtype), blocks.replaced([(0, 0, 0)] * x.ndim, dim, (low, high, interior)))


def reframed(x: Array, dim: int, have: Span, want: Span, sharded: Sharded, fill: Any = 0) -> Array:
    """The block `x` of `have`, as a block of `want`."""
    offsets = _offsets(want, have, _overlap(have, want))
    first, last = int(offsets.min()), int(offsets.max())
    before, after = max(0, -first), max(0, last + want.length - have.length)
    x = _padded(x, dim, fill, before, after)
    if first < last:
        return blocks.window_dim(x, dim, blocks.lookup(offsets + before, sharded[want.factor]), want.length)
    return (
        x if x.shape[dim] == want.length else lax.slice_in_dim(x, first + before, first + before + want.length, 1, dim)
    )


def reboxed(x: Array, have: Box, want: Box, sharded: Sharded) -> Array:
    for dim, (old, new) in enumerate(zip(have.spans, want.spans, strict=True)):
        x = x if old is new else reframed(x, dim, old, new, sharded)
    return x


def _mask(frame: Span, valid: Span, dim: int, ndim: int, sharded: Sharded) -> Array:
    """Which positions of a block of `frame` matter to `valid`."""
    low, high = (
        blocks.lookup(np.clip(end - frame.origin, 0, frame.length), sharded.get(frame.factor, ()))
        for end in (valid.low, valid.high)
    )
    at = blocks.indices(frame.length, ())
    return blocks.along((at >= low) & (at < high), dim, ndim)


def masked(x: Array, dim: int, span: Span, sharded: Sharded, fill: Any = 0) -> Array:
    """With `fill` in all positions that do not matter."""
    if (span.high - span.low == span.length).all():
        return x
    return blocks.select(_mask(span, span, dim, x.ndim, sharded), x, fill)


def _seen(want: Span, origin: np.ndarray, length: int) -> Span:
    """The part of `want` that lies in other blocks."""
    return Span(want.factor, origin, length, np.maximum(want.low, origin), np.minimum(want.high, origin + length))


def spread(x: Array, dim: int, have: Span, stride: int, low: int, want: Span, sharded: Sharded, fill: Any) -> Array:
    """Position j of `x` goes to `low + j * stride`, and the rest of `want` gets `fill`."""
    have = have.strided(stride).shifted(low)
    x = reframed(_padded(x, dim, fill, 0, 0, stride - 1), dim, have, want, sharded, fill)
    landed = want.origin - _offsets(want, have, _overlap(have, want))
    if have.covers(_seen(want, landed, have.length)):
        return x
    return blocks.select(_mask(want, have, dim, x.ndim, sharded), x, fill)


def overlaid(
    x: Array,
    box: Box,
    piece: Array,
    part: Box,
    sharded: Sharded,
    combine: Callable[[Array, Array], Array] | None = None,
) -> Array:
    """`x`, a block of `box`, with `piece` written over it or combined with it, where `part` matters."""
    starts, keep = [], None
    for dim, (outer, inner) in enumerate(zip(box.spans, part.spans, strict=True)):
        length = min(inner.length, outer.length)
        offsets = np.clip(_offsets(inner, outer, _overlap(inner, outer)), 0, outer.length - length)
        window = _seen(outer, outer.origin + offsets, length)
        piece = reframed(piece, dim, inner, window, sharded)
        starts.append(blocks.lookup(offsets, sharded.get(outer.factor, ())))
        if not inner.covers(window):
            inside = _mask(window, inner, dim, x.ndim, sharded)
            keep = inside if keep is None else keep & inside
    old = blocks.window(x, starts, piece.shape)
    if combine is jnp.add and keep is not None:
        piece, keep = blocks.select(keep, piece, 0), None
    piece = combine(old, piece) if combine else piece
    return blocks.paste(x, piece if keep is None else blocks.select(keep, piece, old), starts)


def joined(pieces: Sequence[tuple[Array, Span]], dim: int, box: Box, sharded: Sharded) -> Array:
    """A block of `box`, from pieces that do not overlap and differ from it only along `dim`."""
    want = box.spans[dim]
    if slots := _slots([span for _, span in pieces], want):
        parts = [reframed(pieces[i][0], dim, pieces[i][1], slot, sharded) for i, slot in slots]
        return lax.concatenate(parts, dim)
    (x, span), *rest = sorted(pieces, key=lambda piece: -piece[1].length)
    x = reframed(x, dim, span, want, sharded)
    for piece, span in rest:
        x = overlaid(x, box, piece, box.along(dim, span), sharded)
    return x


def _slots(spans: Sequence[Span], want: Span) -> list[tuple[int, Span]] | None:
    """For each span in turn a part of `want`, if each keeps to the same part of the block on all devices."""
    ranges = sorted(
        (int((span.low - want.origin)[span.active].min()), int((span.high - want.origin)[span.active].max()), i)
        for i, span in enumerate(spans)
    )
    edges = [0, *(start for start, _, _ in ranges[1:]), want.length]
    if any(stop > edge for (_, stop, _), edge in zip(ranges, edges[1:], strict=True)):
        return None
    slots = zip(ranges, edges, edges[1:], strict=False)
    return [(i, _seen(want, want.origin + start, stop - start)) for (_, _, i), start, stop in slots]
