"""A stencil as a value, and its rule."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from scipy.cluster.hierarchy import DisjointSet

from jdist._layout.grid import Grid
from jdist._reshard.target import current
from jdist._rules.registry import rule
from jdist._rules.repeats import Repeats
from jdist._rules.rule import Factor, Factors, Op, Rule, Site, sizes_of
from jdist._rules.stencil.halos import CannotShardError
from jdist._rules.stencil.passage import Passage, Place
from jdist._rules.stencil.steps import Context, Step

# Only the pass that finds stencils makes it, and its rule lowers it.
stencil_p = Primitive("stencil")
stencil_p.multiple_results = True

# Run as a transpose, a gradient needs no masks for the devices at the edges, but may send its corners. XLA on CPU
# computes each mask again for each reader, and so is faster with that many times the bytes. On a GPU it is not.
_WORTH_ON_CPU = 1.05


@dataclass(frozen=True)
class Stencil:
    """`steps` make `results` from `sources`. Stencils with the same `key` are the same function.

    Attributes:
        placed: values that are computed once, each position on the device that has its place, and fetched from there.
        summed: dims that a convolution sums over, where its terms can pass through to the only result.
        transposed: for a linear stencil, its transpose. By that, terms are added up before they are sent.
        sizes: the length of each factor along which it runs on a tile of the arrays that were traced.
    """

    key: Any = field(repr=False)
    sources: tuple[Any, ...] = field(compare=False, repr=False)
    steps: tuple[Step, ...] = field(compare=False, repr=False)
    results: tuple[Any, ...] = field(compare=False, repr=False)
    placed: Mapping[Any, Place] = field(default_factory=dict, compare=False, repr=False)
    summed: Collection[tuple[Any, int]] = field(default=(), compare=False, repr=False)
    is_linear: bool = field(default=False, compare=False)
    flops: float = field(default=0, compare=False)
    transposed: "Stencil | None" = field(default=None, compare=False, repr=False)
    sizes: tuple[tuple[Factor, int], ...] = ()

    @functools.cached_property
    def context(self) -> Context:
        values = dict.fromkeys([*self.sources, *(v for step in self.steps for v in (*step.ins, step.out))])
        classes, contracted = DisjointSet([(v, d) for v in values for d in range(v.ndim)]), []
        periodic = {v: frozenset(range(v.ndim)) for v in values}
        for step in self.steps:
            named: dict[Any, list[tuple[Any, int]]] = {}
            for value, names in zip((*step.ins, step.out), step.dims, strict=True):
                for d, name in enumerate(names):
                    if name is not None:
                        named.setdefault(name, []).append((value, d))
                        classes.merge(named[name][0], (value, d))
            contracted += [dims for name, dims in named.items() if name not in step.dims[-1]]
            periodic[step.out] = frozenset(
                d
                for d, name in enumerate(step.dims[-1])
                if name is not None and (name not in step.moved or name == step.rotated) and not step.contracts
                if all(e in periodic[v] for v, e in named[name][:-1])
            )
        # A factor must reach a result, or be summed over; and no array may have it twice.
        ends = {classes[v, d] for v in self.results for d, n in enumerate(v.shape) if n > 1}
        sums = {classes[dim] for dim in self.summed}
        barred = (ends & sums) | ({classes[dims[0]] for dims in contracted} - sums)
        for v in values:
            own = [classes[v, d] for d in range(v.ndim)]
            barred.update(c for c in own if own.count(c) > 1)
        numbers: dict[Any, int] = {}
        allowed = (ends | sums) - barred
        factors = {
            v: tuple(
                numbers.setdefault(c, len(numbers)) if (c := classes[v, d]) in allowed else None for d in range(v.ndim)
            )
            for v in values
        }
        return Context(factors, periodic, dict(self.sizes))

    @functools.cached_property
    def repeats(self) -> Repeats:
        found = Repeats()
        found.stored.update(self.placed)
        found.read(self.results)
        for step in reversed(self.steps):
            (found.compute if step.kind == "map" else found.shift)(step.ins, [step.out])
        return found

    def dims(self, values: Sequence[Any]) -> tuple[Factors, ...]:
        return tuple(self.context.factors[value] for value in values)

    @functools.cached_property
    def _mirrored(self) -> Mapping[Factor, Factor] | None:
        """The transpose's name for each factor, if it has the same ones."""
        if not self.transposed:
            return None
        ours, theirs = (
            self.dims(self.sources + self.results),
            self.transposed.dims(self.transposed.results + self.transposed.sources),
        )
        pairs = {
            pair for a, b in zip(ours, theirs, strict=True) for pair in zip(a, b, strict=True) if pair != (None, None)
        }
        names = dict(pairs)
        # Along a factor that some array lacks, the transpose would leave a sum to reduce.
        alike = len(pairs) == len(names) == len(set(names.values())) and all(None not in pair for pair in pairs)
        return {f: g for f, g in names.items() if all(f in dims for dims in ours)} if alike else None

    def passage(
        self, ways: Mapping[Factor, int], share: float = 1
    ) -> tuple[Passage | None, Mapping[Factor, Factor] | None]:
        """The transpose's, with its names for the factors, if it receives less than that `share`. Or else its own."""
        own, names = _passage(self, tuple(sorted(ways.items()))), self._mirrored
        if self.transposed and names and set(ways) <= set(names):
            other = _passage(self.transposed, tuple(sorted((names[f], k) for f, k in ways.items())))
            if other and (not own or other.received < share * own.received):
                return other, names
        return own, None

    def resized(self, factor: Factor, size: int) -> "Stencil | None":
        """The same on a part of `factor`, if every step treats all its positions alike."""
        factors, lengths = self.context.factors, set()
        for step in self.steps:
            for value, names in zip((*step.ins, step.out), step.dims, strict=True):
                for name, its, length in zip(names, factors[value], value.shape, strict=True):
                    if its == factor and (name in (None, "group", *step.moved) or value.literal is not None):
                        return None
                    lengths.update([length] * (its == factor))
        if len(lengths) != 1:
            return None
        sizes, mirrored = dict(self.sizes), (self._mirrored or {}).get(factor)
        transposed = self.transposed.resized(mirrored, size) if self.transposed and mirrored is not None else None
        flops = self.flops * size / sizes.get(factor, *lengths)
        return replace(self, flops=flops, transposed=transposed, sizes=tuple(sorted((sizes | {factor: size}).items())))

    def on_whole_arrays(self, *operands: Array) -> list[Array]:
        passage = _passage(self, ())
        assert passage
        return passage.pull(operands, {}, Grid((), ()))

    def received(self, factor: Factor, k: int) -> float:
        passage = self.passage({factor: k})[0]
        return passage.received if passage else math.inf


@functools.lru_cache(maxsize=512)
def _passage(stencil: Stencil, ways: tuple[tuple[Factor, int], ...]) -> Passage | None:
    try:
        return Passage(stencil.sources, stencil.steps, stencil.results, stencil.placed, stencil.context, dict(ways))
    except CannotShardError:
        return None


@rule("stencil")
def _stencil(op: Op) -> Rule:
    stencil: Stencil = op.params["stencil"]
    share = op.outs[0].nbytes / stencil.results[0].nbytes  # Of the arrays that were traced, if this is a tile.

    def lower(site: Site) -> list[Array]:
        ways = {factor: site.grid.size(axes) for factor, axes in site.sharded.items()}
        passage, names = stencil.passage(ways, _WORTH_ON_CPU if current().chip == "cpu" else 1)
        assert passage
        is_wide = any(step.out.dtype.itemsize > 4 and step.out.dtype != "complex64" for step in stencil.steps)
        with jax.enable_x64(jax.enable_x64.value or is_wide):
            if names:
                return passage.push(site.operands, {names[f]: axes for f, axes in site.sharded.items()}, site.grid)
            return passage.pull(site.operands, site.sharded, site.grid)

    def scratch(_: Any, ways: Mapping[Factor, int]) -> int:
        passage = stencil.passage(ways)[0]
        # Steps that follow one another take turns with the result's buffer.
        between = max((v.nbytes for v in stencil.repeats.stored if v not in stencil.placed), default=0)
        return (passage.held if passage else 0) + round(share * between / math.prod(ways.values()))

    @functools.cache
    def on_tile(factor: Factor, size: int) -> Mapping[str, Any] | None:
        return {"stencil": tile} if (tile := stencil.resized(factor, size)) else None

    def resized(factor: Factor, operands: Sequence[Any]) -> Mapping[str, Any] | None:
        size = min(sizes_of(factor, operands, dims[0]), default=0)
        return on_tile(factor, size) if size else None

    linear = (tuple(range(len(op.ins))),) * stencil.is_linear
    dims = stencil.dims(stencil.sources), stencil.dims(stencil.results)
    cost = functools.cache(stencil.received)
    return Rule(
        *dims,
        linear,
        lower=lower,
        cost=cost,
        flops=stencil.flops,
        masks=False,
        resized=resized,
        scratch=scratch,
        reads=tuple(map(stencil.repeats.reads, stencil.sources)),
        spills=share * sum(value.nbytes for value in stencil.repeats.stored),
    )
