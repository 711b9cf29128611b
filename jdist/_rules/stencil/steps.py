"""The ops that a stencil can hold. Each says which boxes of its operands it reads to make a box of its result."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jdist._layout.grid import Grid
from jdist._reshard import blocks
from jdist._rules import spatial
from jdist._rules.elementwise import POINTWISE
from jdist._rules.indexing import COMBINERS
from jdist._rules.known import box_of, integers
from jdist._rules.rule import Factor, Factors, Rule, Site, same_dims
from jdist._rules.stencil.halos import CannotShardError
from jdist._rules.stencil.spans import Box, Sharded, Span, joined, masked, overlaid, spread


class Context(NamedTuple):
    """For each value of a stencil: the factors of its dims, and the dims whose ends a span may go around.

    `sizes` is as in a `Box`.
    """

    factors: Mapping[Any, Factors]
    periodic: Mapping[Any, frozenset[int]]
    sizes: Mapping[Factor | None, int]


class Work(NamedTuple):
    """`emit` takes a block for each of `reads`, None if its box is empty, and gives a block of `made`."""

    reads: Sequence[tuple[Any, Box]]
    emit: Callable[[list[Any], Sharded, Grid], Array]
    made: Box


class Step(NamedTuple):
    """One result of an op.

    Attributes:
        dims: for each of `ins`, and then for `out`, a name for each dim. Those of one name are sharded together.
        moved: the names along which a position of the result is not made from the same position of the operands.
        rotated: the one of those along which it only goes around.
        follows: for some of them an operand, a start and a stride: position j comes from `start + j * stride` of it.
        fixed: what it has read from operands that are known, and so are not among `ins`.
        contracts: whether it is a convolution, which sums over the names that the result lacks.
    """

    kind: Literal["move", "window", "map"]
    ins: tuple[Any, ...]
    out: Any
    dims: tuple[Factors, ...]
    moved: frozenset[Factor]
    work: Callable[[Box, Context], Work]
    rotated: Factor | None = None
    follows: Mapping[Factor, tuple[int, float, float]] = {}
    fixed: Any = None
    contracts: bool = False

    @property
    def is_view(self) -> bool:
        """Whether its result has the elements of its only operand, or some function of each."""
        return self.kind == "map" and len(self.ins) == 1 and math.prod(self.out.shape) == math.prod(self.ins[0].shape)


Maker = Callable[[Any, Rule, Any], Step | None]
_MAKERS: dict[str, Maker] = {}


def has_step(name: str, moving: bool = False) -> bool:
    """Whether a stencil may hold such an op; with `moving`, as one that changes positions."""
    if moving:
        return _MAKERS.get(name) not in (None, _mapped, _iota)
    return name in _MAKERS or name in POINTWISE


def step_for(op: Any, rule: Rule, out: Any) -> Step | None:
    if op.name in POINTWISE:
        return _mapped(op, rule, out) if len(op.outs) == 1 else None
    return _MAKERS[op.name](op, rule, out)


def _step(names: str) -> Callable[[Maker], Maker]:
    def register(maker: Maker) -> Maker:
        _MAKERS.update(dict.fromkeys(names.split(), maker))
        return maker

    return register


def _move(ins: Sequence[Any], out: Any, moved: Any, work: Callable[[Box, Context], Work]) -> Step:
    return Step("move", tuple(ins), out, tuple(map(same_dims, (*ins, out))), frozenset(moved), work)


@_step("broadcast_in_dim reshape squeeze transpose reduce_sum dot_general")
def _mapped(op: Any, rule: Rule, out: Any) -> Step:
    """Along a dim that passes through unchanged it runs on any span. It takes the others whole."""
    sizes: dict[Any, set[int]] = {}
    for value, factors in zip((*op.ins, out), rule.operands + rule.results, strict=True):
        for factor, size in zip(factors, value.shape, strict=True):
            sizes.setdefault(factor, set()).add(size)
    passing = {f for f in rule.results[0] if f is not None and len(sizes[f]) == 1}
    if op.name == "broadcast_in_dim":
        # An edge that is repeated has its dim twice, of which one has size 1.
        passing = {f for f in passing if sizes[f] != {1}}
    dims = tuple(tuple(f if f in passing else None for f in factors) for factors in rule.operands + rule.results)

    def work(box: Box, context: Context) -> Work:
        spans = dict(zip(dims[-1], box.spans, strict=True))

        def part(value: Any, names: Factors) -> Box:
            entries = zip(names, context.factors[value], value.shape, strict=True)
            return box.of([box.whole(factor, size) if name is None else spans[name] for name, factor, size in entries])

        def emit(operands: list[Any], _: Sharded, grid: Grid) -> Array:
            site = Site(op.primitive, op.params, operands, [made.shape], {}, grid)
            return (rule.lower(site) if rule.lower else site.bind())[0]

        made = part(out, dims[-1])
        return Work([(x, part(x, names)) for x, names in zip(op.ins, dims, strict=False)], emit, made)

    return Step("map", op.ins, out, dims, frozenset(), work)


@_step("iota")
def _iota(op: Any, _: Rule, out: Any) -> Step:
    dim = op.params["dimension"]

    def work(box: Box, _: Context) -> Work:
        def emit(_: list[Any], sharded: Sharded, __: Grid) -> Array:
            span = box.spans[dim]
            at = blocks.indices(span.length, ()) + blocks.lookup(span.origin, sharded.get(span.factor, ()))
            return lax.broadcast_in_dim(at.astype(out.dtype), box.shape, (dim,))

        return Work([], emit, box)

    return Step("map", (), out, (same_dims(out),), frozenset([dim]), work)


def _fixed(starts: Sequence[Any], part: Any, x: Any) -> list[int] | None:
    """Where `part` starts in `x`, if that is known and in range."""
    if any(start is None for start in starts):
        return None
    inside = all(0 <= start <= n - m for start, n, m in zip(starts, x.shape, part, strict=True))
    return [int(start) for start in starts] if inside else None


@_step("slice split dynamic_slice")
def _slice(op: Any, _: Rule, out: Any) -> Step | None:
    x, strides = op.ins[0], op.params.get("strides") or (1,) * out.ndim
    if op.name == "dynamic_slice":
        starts = _fixed(list(map(integers, op.ins[1:])), out.shape, x)
    else:
        starts = op.params["start_indices"] if op.name == "slice" else box_of(out)[1]  # type: ignore[index]
    if starts is None:
        return None

    def work(box: Box, _: Context) -> Work:
        def emit(operands: list[Any], *_: Any) -> Array:
            (block,) = operands
            return block if block.shape == box.shape else lax.slice(block, (0,) * x.ndim, block.shape, strides)

        spans = [s.strided(int(n)).shifted(int(at)) for s, n, at in zip(box.spans, strides, starts, strict=True)]
        return Work([(x, box.of(spans))], emit, box)

    follows = {d: (0, int(starts[d]), int(strides[d])) for d in range(x.ndim) if x.shape[d] != out.shape[d]}
    return _move([x], out, follows, work)._replace(follows=follows, fixed=tuple(follows.items()))


@_step("rev")
def _reverse(op: Any, _: Rule, out: Any) -> Step:
    dims = op.params["dimensions"]

    def work(box: Box, _: Context) -> Work:
        spans = [span.mirrored(out.shape[d]) if d in dims else span for d, span in enumerate(box.spans)]
        return Work([(op.ins[0], box.of(spans))], lambda operands, *_: lax.rev(operands[0], dims), box)

    return _move(op.ins, out, dims, work)._replace(follows={d: (0, out.shape[d] - 1, -1) for d in dims})


class _Padding(NamedTuple):
    """A box of `x`, from which to make the box `padded` of `x` with positions spread out and shifted."""

    read: Box
    padded: Box
    changes: Mapping[int, tuple[int, int]]

    @staticmethod
    def of(x: Any, padded: Box, changes: Mapping[int, tuple[int, int]]) -> "_Padding":
        """`changes` has for some dims the positions that come before the first, and the step from one to the next."""
        spans = list(padded.spans)
        for d, (low, stride) in changes.items():
            spans[d] = spans[d].shifted(-int(low)).thinned(int(stride)).within(0, x.shape[d])
        return _Padding(padded.of(spans), padded, changes)

    def emit(self, block: Array | None, fill: Any, dtype: Any, sharded: Sharded) -> Array:
        if block is None:
            return blocks.full(self.padded.shape, fill, dtype)
        for d, (low, stride) in self.changes.items():
            block = spread(block, d, self.read.spans[d], int(stride), int(low), self.padded.spans[d], sharded, fill)
        return block


@_step("pad")
def _pad(op: Any, _: Rule, out: Any) -> Step:
    x, fill = op.ins
    changes = {d: (entry[0], entry[2] + 1) for d, entry in enumerate(op.params["padding_config"]) if any(entry)}

    def work(box: Box, _: Context) -> Work:
        padding = _Padding.of(x, box, changes)
        reads = [(x, padding.read), (fill, box.of([]))]
        return Work(reads, lambda operands, sharded, _: padding.emit(operands[0], operands[1], x.dtype, sharded), box)

    follows = {d: (0, -low / stride, 1 / stride) for d, (low, stride) in changes.items()}
    return _move(op.ins, out, changes, work)._replace(follows=follows)


def _in_pieces(pieces: Sequence[tuple[Any, int]], dim: int, box: Box) -> Work:
    """The result is these values one after another, each from some position on."""
    spans = [box.spans[dim].within(start, start + x.shape[dim]) for x, start in pieces]

    def emit(operands: list[Any], sharded: Sharded, _: Grid) -> Array:
        return joined([pair for pair in zip(operands, spans, strict=True) if pair[0] is not None], dim, box, sharded)

    return Work([(x, box.along(dim, s.shifted(-at))) for (x, at), s in zip(pieces, spans, strict=True)], emit, box)


def _rotation(x: Any, out: Any, dim: int, shift: int) -> Step:
    """Position j of the result is position `j - shift` of `x`, counted around its ends."""
    size = x.shape[dim]

    def work(box: Box, context: Context) -> Work:
        span = box.spans[dim]
        if span.factor is not None and dim in context.periodic[x]:
            return Work([(x, box.along(dim, span.shifted(-shift)))], lambda operands, *_: operands[0], box)
        return _in_pieces([(x, start) for start in range(shift % size - size, out.shape[dim], size)], dim, box)

    return _move([x], out, [dim], work)._replace(rotated=dim if out.shape == x.shape else None, fixed=shift)


@_step("roll")
def _roll(op: Any, _: Rule, out: Any) -> Step:
    return _rotation(op.ins[0], out, op.params["dim"], op.params["shift"])


@_step("concatenate")
def _concatenate(op: Any, _: Rule, out: Any) -> Step:
    dim = op.params["dimension"]
    pieces = list(zip(op.ins, itertools.accumulate((x.shape[dim] for x in op.ins), initial=0), strict=False))
    x, shift = max(pieces, key=lambda piece: piece[0].shape[dim])

    def wraps(piece: Any, at: int) -> bool:
        size = x.shape[dim]
        whole, starts = (x, [0] * x.ndim) if piece is x else box_of(piece) or (None, [])
        return whole is x and (at - shift - starts[dim]) % size == 0

    if all(itertools.starmap(wraps, pieces)):
        return _rotation(x, out, dim, shift)
    return _move(op.ins, out, [dim], lambda box, _: _in_pieces(pieces, dim, box))._replace(
        follows={dim: (op.ins.index(x), -shift, 1)}
    )


@_step("dynamic_update_slice scatter scatter-add")
def _write(op: Any, _: Rule, out: Any) -> Step | None:
    x, combine, kept = op.ins[0], COMBINERS.get(op.name), list(range(out.ndim))
    given: list[Any]
    if op.name == "dynamic_update_slice":
        update, given = op.ins[1], list(map(integers, op.ins[2:]))
    else:
        (_, indices, update), numbers = op.ins, op.params["dimension_numbers"]
        known, dims = integers(indices) if indices.ndim == 1 else None, numbers.scatter_dims_to_operand_dims
        if known is None or (not combine and op.params["update_jaxpr"]):
            return None
        kept = [d for d in kept if d not in numbers.inserted_window_dims]
        given = [known[dims.index(d)] if d in dims else 0 for d in range(x.ndim)]
    extents = [update.shape[kept.index(d)] if d in kept else 1 for d in range(x.ndim)]
    if (starts := _fixed(given, extents, x)) is None:
        return None
    moved = [d for d in range(x.ndim) if extents[d] < x.shape[d] or d not in kept]

    def work(box: Box, _: Context) -> Work:
        spans = [s.within(starts[d], starts[d] + extents[d]) if d in moved else s for d, s in enumerate(box.spans)]
        part = box.of([s if d in kept else Span.between(s.factor, s.low, s.high) for d, s in enumerate(spans)])

        def emit(operands: list[Any], sharded: Sharded, _: Grid) -> Array:
            if part.is_empty:
                return operands[0]
            return overlaid(operands[0], box, jnp.reshape(operands[1], part.shape), part, sharded, combine)

        read = part.of([part.spans[d].shifted(-starts[d]) for d in kept])
        return Work([(x, box), *[(update, read)] * (not part.is_empty)], emit, box)

    return Step(
        "move", (x, update), out, (same_dims(x), tuple(kept), same_dims(x)), frozenset(moved), work, fixed=tuple(starts)
    )


def _site(op: Any, operands: list[Array], made: Box, factors: Mapping[Any, Any], sharded: Sharded, grid: Grid) -> Site:
    """`factors` has the stencil's factor for each of the op's own that is sharded."""
    return Site(op.primitive, op.params, operands, [made.shape], {f: sharded[g] for f, g in factors.items()}, grid)


def _sliding(op: Any, box: Box) -> tuple[list[int], Box]:
    """The sharded dims along which windows slide; and the box, made whole along the other such dims."""
    dims = [d for d, span in enumerate(box.spans) if spatial.slides(op, d)]
    spans = [
        box.whole(None, op.outs[0].shape[d]) if d in dims and s.factor is None else s for d, s in enumerate(box.spans)
    ]
    return [d for d in dims if spans[d].factor is not None], box.of(spans)


def _whole_unless_sharded(op: Any, x: Any, made: Box) -> list[Span]:
    whole = [s.factor is None and spatial.slides(op, d) for d, s in enumerate(made.spans)]
    return [made.whole(None, n) if w else s for s, w, n in zip(made.spans, whole, x.shape, strict=True)]


def _window(op: Any, out: Any, work: Callable[[Box, Context], Work]) -> Step:
    moved = (d for d in range(out.ndim) if spatial.slides(op, d))
    return _move(op.ins, out, moved, work)._replace(kind="window")


@_step("reduce_window_sum reduce_window_max reduce_window_min")
def _pool(op: Any, _: Rule, out: Any) -> Step:
    (x,), params = op.ins, op.params

    def work(box: Box, _: Context) -> Work:
        dims, made = _sliding(op, box)
        spans = _whole_unless_sharded(op, x, made)
        for d in dims:
            extent = (params["window_dimensions"][d] - 1) * params["window_dilation"][d] + 1
            spans[d] = spans[d].strided(params["window_strides"][d], extent)
        padding = _Padding.of(
            x, made.of(spans), {d: (params["padding"][d][0], params["base_dilation"][d]) for d in dims}
        )

        def emit(operands: list[Any], sharded: Sharded, grid: Grid) -> Array:
            fill = blocks.identity(op.name.removeprefix("reduce_window_"), x.dtype)
            block = padding.emit(operands[0], fill, x.dtype, sharded)
            site = _site(op, [block], made, {d: spans[d].factor for d in dims}, sharded, grid)
            return site.bind(**spatial.without_padding(site, "base_dilation"))[0]

        return Work([(x, padding.read)], emit, made)

    return _window(op, out, work)


@_step("select_and_scatter_add")
def _max_pool_gradient(op: Any, _: Rule, out: Any) -> Step:
    (ct, x), params = op.ins, op.params

    def work(box: Box, _: Context) -> Work:
        dims, made = _sliding(op, box)
        of_ct, of_x, lows = _whole_unless_sharded(op, ct, made), list(made.spans), {}
        for d in dims:
            slide, lows[d] = (params["window_strides"][d], params["window_dimensions"][d]), params["padding"][d][0]
            of_ct[d] = made.spans[d].shifted(lows[d]).thinned(*slide)
            of_x[d] = of_ct[d].strided(*slide)
        paddings = [
            _Padding.of(ct, made.of(of_ct), dict.fromkeys(dims, (0, 1))),
            _Padding.of(x, made.of(of_x), {d: (low, 1) for d, low in lows.items()}),
        ]

        def emit(operands: list[Any], sharded: Sharded, grid: Grid) -> Array:
            fills = 0, blocks.identity("max" if params["select_prim"].name == "ge" else "min", x.dtype)
            padded = [
                p.emit(block, fill, x.dtype, sharded) for p, block, fill in zip(paddings, operands, fills, strict=True)
            ]
            site = _site(op, padded, made, {d: of_x[d].factor for d in dims}, sharded, grid)
            (block,) = site.bind(**spatial.without_padding(site))
            for d in dims:
                block = spread(block, d, of_x[d], 1, -lows[d], made.spans[d], sharded, 0)
            return block

        return Work([(ct, paddings[0].read), (x, paddings[1].read)], emit, made)

    return _window(op, out, work)


@_step("conv_general_dilated")
def _convolution(op: Any, rule: Rule, out: Any) -> Step | None:
    """Its spatial factors are numbers. Along the others it runs on even blocks, as it would alone."""
    (x, kernel), params, dims = op.ins, op.params, rule.operands + rule.results
    x_dims = params["dimension_numbers"].lhs_spec[2:]
    if any(dims[0][d] is None for d in x_dims):
        return None

    def work(box: Box, context: Context) -> Work:
        entries = [
            list(zip(names, context.factors[v], v.shape, strict=True))
            for v, names in zip((x, kernel, out), dims, strict=True)
        ]
        sharded = {name: f for its in entries for name, f, _ in its if name is not None and f in box.users}
        of_x, of_kernel, made = (
            [box.whole(f, n) if name is None else box.even(f, n) for name, f, n in its] for its in entries
        )
        changes = {}
        for s, d in enumerate(x_dims):
            if s in sharded:
                if s in dims[2]:
                    made[dims[2].index(s)] = box.spans[dims[2].index(s)]
                sliding = made[dims[2].index(s)] if s in dims[2] else of_kernel[dims[1].index(s)]
                of_x[d] = sliding.strided(*spatial.slide(op, s)[1:])
                changes[d] = params["padding"][s][0], params["lhs_dilation"][s]
        refused = "group" in sharded and rule.cost and math.isinf(rule.cost("group", len(box.users[sharded["group"]])))
        if refused or not all(map(Span.covers, made, box.spans)):
            raise CannotShardError
        padding = _Padding.of(x, box.of(of_x), changes)

        def emit(operands: list[Any], axes: Sharded, grid: Grid) -> Array:
            operands = [padding.emit(operands[0], 0, x.dtype, axes), operands[1]]
            for i, spans in enumerate((of_x, of_kernel)):
                if "in" in dims[i]:
                    operands[i] = masked(operands[i], dims[i].index("in"), spans[dims[i].index("in")], axes)
            return spatial.convolved(op, _site(op, operands, box.of(made), sharded, axes, grid))

        return Work([(x, padding.read), (kernel, box.of(of_kernel))], emit, box.of(made))

    return Step("window", op.ins, out, dims, frozenset(range(len(x_dims))), work, contracts=True)
