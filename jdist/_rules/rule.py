"""A rule: which dims of an op's operands and results can be sharded together, and where it is linear."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from jax import Array

from jdist._layout.grid import Axes, Grid, Shape

# Along one axis a value is sharded in a dim, given by its number, or is one of these.
REPLICATED, PARTIAL, PARTIAL_OTHER = -1, -2, -3

Factor = Any  # A name: any hashable value.
Factors = tuple[Factor | None, ...]  # One for each dim. None marks a dim that cannot be sharded.


class Op(Protocol):
    """What a rule is made from. Operands and results have `shape`, `ndim` and `dtype`."""

    @property
    def name(self) -> str: ...
    @property
    def ins(self) -> tuple[Any, ...]: ...
    @property
    def outs(self) -> tuple[Any, ...]: ...
    @property
    def params(self) -> Mapping[str, Any]: ...


class Option(NamedTuple):
    """One way to run an op along one axis: the state of each operand and result, and the factor that is sharded."""

    ins: tuple[int, ...]
    outs: tuple[int, ...]
    factor: Factor | None = None

    @staticmethod
    @functools.cache
    def replicated(operands: int, results: int) -> "Option":
        return Option((REPLICATED,) * operands, (REPLICATED,) * results)


@dataclass
class Site:
    """An op at the moment that it is emitted, on blocks."""

    primitive: Any
    params: Mapping[str, Any]
    operands: list[Array]
    shapes: list[Shape]  # Of the results' blocks.
    sharded: Mapping[Factor, Axes]
    grid: Grid
    terms: Mapping[int, Axes] = field(default_factory=dict)  # For each operand that is Partial, along which axes.
    correct: Callable[[Sequence[Array], Array], Array] | None = None  # Each result of `bind`, given what it read.
    # For a block that is a tile in time: the places in it of positions along a dim of the given size.
    locate: Callable[[Array, int], Array] | None = None

    def axes(self, factor: Factor | None) -> Axes:
        return self.sharded.get(factor, ())

    def bind(self, *operands: Any, **changed: Any) -> list[Array]:
        """Runs the op itself, on other operands if any are given."""
        params = self.primitive.get_bind_params({**self.params, **changed})
        read = operands or self.operands
        out = self.primitive.bind(*read, **params)
        outs = list(out) if self.primitive.multiple_results else [out]
        return [self.correct(read, x) for x in outs] if self.correct else outs


@dataclass(frozen=True)
class Rule:
    """Dims that share a factor are sharded together. A matmul is `m k, k n -> m n`, linear in each operand.

    Attributes:
        linear: groups of operands in which the op is linear jointly. A pending sum passes through them.
        needs_finite: whether `linear` fails if another operand is infinite, as it may be. The solver must then
            ignore `linear`, unless a Partial that the user declared reaches the op.
        summed: results that are `Partial(op)` along any factor that they lack, even one that other results have.
        op: cutting a factor that no result has makes the results `Partial(op)`. With None, `lower` settles them.
        accumulator: an operand that the results are added to, which is then Partial too.
        lower: emits the op on blocks, where that takes more than binding it as it is.
        cost: the bytes that `lower` itself receives if a factor is sharded k ways; infinite if it cannot be.
        overlapped: the share of that cost which travels while the op computes.
        scratch: the bytes that `lower` holds beside its operands and results, given their blocks' shapes and the
            number of ways that each factor is sharded.
        reads: for an op that is made of several shifts, at how many offsets it reads each operand.
        spills: the bytes that it writes to memory and reads back by itself, on global arrays.
        feeds: pairs of factors. Sharding the first, in the operands, shards the second in the results. The second may
            also be sharded alone, from replicated operands.
        loops: whether `lower` communicates inside a loop of its own.
        flops: those of the op on global arrays, if it runs on the matrix units or does much for each element.
        masks: whether padding along a reduced factor is first set to the identity of `op`.
        padding: what all padding is first set to, for an op that arbitrary numbers could hang or fail.
        groups: for a factor that is the first of several dims: in each array those dims, with their sizes. Axes
            that fill the first exactly go on to the next.
        pointwise: whether each element of the result comes from the same element of the operands.
        resized: for an op whose `lower` would spell it out: given a factor, and operands that are shorter along it,
            the params of the same op on those. None if it cannot run on any part of that factor alike.
    """

    operands: tuple[Factors, ...]
    results: tuple[Factors, ...]
    linear: tuple[tuple[int, ...], ...] = ()
    op: str | None = "sum"
    accumulator: int | None = None
    lower: Callable[[Site], Sequence[Array]] | None = None
    cost: Callable[[Any, int], float] | None = None
    flops: float = 0
    masks: bool = True
    padding: float | None = None
    pointwise: bool = False
    needs_finite: bool = False
    summed: tuple[int, ...] = ()
    groups: tuple[tuple[Factor, tuple[tuple[tuple[int, int], ...], ...]], ...] = ()
    resized: Callable[[Factor, Sequence[Any]], Mapping[str, Any] | None] | None = None
    overlapped: Callable[[Factor, int], float] | None = None
    scratch: Callable[[Sequence[Shape], Mapping[Factor, int]], int] | None = None
    feeds: tuple[tuple[Factor, Factor], ...] = ()
    loops: bool = False
    reads: tuple[float, ...] = ()
    spills: float = 0

    @functools.cached_property
    def reduced(self) -> frozenset[Factor]:
        kept = {f for dims in self.results for f in dims}.union(dict(self.feeds))
        return frozenset(f for dims in self.operands for f in dims if f is not None and f not in kept)

    @functools.cached_property
    def shardings(self) -> tuple[Option, ...]:
        """An option for each factor, those of the results first."""
        factors = dict.fromkeys(f for dims in self.results + self.operands for f in dims if f is not None)
        return tuple(map(self._cut, factors))

    def _cut(self, factor: Factor) -> Option:
        partial = REPLICATED if self.op is None else PARTIAL if self.op == "sum" else PARTIAL_OTHER
        rest = partial if factor in self.reduced else REPLICATED
        ins = [dims.index(factor) if factor in dims else REPLICATED for dims in self.operands]
        if self.accumulator is not None and rest != REPLICATED:
            ins[self.accumulator] = rest
        fed = dict(self.feeds).get(factor, factor)
        outs = (
            dims.index(fed) if fed in dims else partial if i in self.summed else rest
            for i, dims in enumerate(self.results)
        )
        return Option(tuple(ins), tuple(outs), factor)

    @functools.cached_property
    def partials(self) -> tuple[Option, ...]:
        """An option for each group of operands through which a sum can stay partial."""
        operands, outs = range(len(self.operands)), (PARTIAL,) * len(self.results)
        return tuple(Option(tuple(PARTIAL if i in g else REPLICATED for i in operands), outs) for g in self.linear)


def same_dims(value: Any) -> Factors:
    """Each dim is its own factor, named by its number."""
    return tuple(range(value.ndim))


def dims_but(value: Any, whole: Sequence[int]) -> Factors:
    return tuple(None if d in whole else d for d in range(value.ndim))


def sizes_of(factor: Factor, arrays: Sequence[Any], factors: Sequence[Factors]) -> set[int]:
    return {x.shape[dims.index(factor)] for x, dims in zip(arrays, factors, strict=True) if factor in dims}
