"""A function of the user's as one op, which runs on blocks by being traced again at their shapes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from jdist._compat import without_dead_code
from jdist._identity import Same
from jdist._layout.grid import ceil_div
from jdist._reshard import blocks
from jdist._rules.registry import rule
from jdist._rules.rule import Factor, Factors, Op, Rule, Site, sizes_of


@dataclass(frozen=True, eq=False)
class Kernel:
    """`fn` maps arrays to a list of arrays, at any sizes of its factors.

    Attributes:
        op: a result that lacks a sharded factor is `Partial(op)`.
        transposed: if `fn` is linear in its last `tangents` operands, the kernel from the other operands and the
            results' cotangents to theirs.
        is_gradient: whether it is the backward pass of another, which takes longer than its FLOPs say.
        admits: given a kernel, its jaxpr, a factor and a number of blocks, whether blocks then give blocks. Without
            it, the factors are trusted.
    """

    name: str
    fn: Callable[..., Sequence[Array]]
    operands: tuple[Factors, ...]
    results: tuple[Factors, ...]
    op: str = "sum"
    flops: float = 0
    transposed: "Kernel | None" = None
    tangents: int = 0
    is_gradient: bool = False
    admits: "Callable[[Kernel, Any, Factor, int], bool] | None" = None
    _made: dict[Any, Any] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Any) -> list[Array]:
        return kernel_p.bind(*operands, kernel=self, jaxpr=self.trace(*operands))

    def trace(self, *operands: Any) -> Any:
        key = tuple(map(jax.typeof, operands)), jax.sharding.get_abstract_mesh()
        return self.once(key, lambda: without_dead_code(jax.make_jaxpr(self.fn)(*operands)))

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` gave the first time. Repeated layers so share their traces, and are planned as one."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    @property
    def factors(self) -> list[Factor]:
        return list(dict.fromkeys(f for dims in self.operands for f in dims if f is not None))


def _run(*operands: Any, kernel: Kernel, jaxpr: Any) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


kernel_p = Primitive("with_rule")
kernel_p.multiple_results = True
kernel_p.def_impl(_run)
kernel_p.def_effectful_abstract_eval(lambda *_, kernel, jaxpr: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(kernel_p, mlir.lower_fun(_run, multiple_results=True))


def resized(
    arrays: Sequence[Any], factors: Sequence[Factors], sizes: Mapping[Factor, Callable[[int], int]]
) -> list[jax.ShapeDtypeStruct]:
    """The shapes of `arrays`, with a function applied to the size of each factor in `sizes`."""
    return [
        jax.ShapeDtypeStruct(
            [sizes[f](n) if f in sizes else n for f, n in zip(dims, x.shape, strict=True)],
            x.dtype,
            weak_type=getattr(x, "weak_type", False),
        )
        for x, dims in zip(arrays, factors, strict=True)
    ]


@rule("with_rule")
def _kernel(op: Op) -> Rule:
    kernel: Kernel = op.params["kernel"]
    # Promotion inside `fn` depends on weak types, which only the traced types have.
    given = op.params["jaxpr"].in_avals
    share = op.params.get("share", 1)  # Of the call's work, if this is a tile of it.

    def results_of(operands: Sequence[Any]) -> tuple[Any, list[Any]]:
        pairs = zip(operands, given, strict=True)
        jaxpr = kernel.trace(*(jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=y.weak_type) for x, y in pairs))
        return jaxpr, [(out.shape, out.dtype) for out in jaxpr.out_avals]

    def admits(factor: Factor, count: int) -> bool:
        check, jaxpr = kernel.admits, op.params["jaxpr"]
        return not check or kernel.once((Same(jaxpr), factor, count), lambda: check(kernel, jaxpr, factor, count))

    @functools.cache
    def cost(factor: Factor, k: int) -> float:
        sizes = sizes_of(factor, [*op.ins, *op.outs], kernel.operands + kernel.results)
        # Padding would part a group, or reach a reduction by way of a function that nothing is known about.
        if (len(sizes) > 1 or any(factor not in dims for dims in kernel.results)) and any(n % k for n in sizes):
            return math.inf
        if not admits(factor, math.gcd(*sizes) if any(n % k for n in sizes) else k):
            return math.inf
        block = {factor: functools.partial(ceil_div, k=k)}
        try:
            found = results_of(resized(op.ins, kernel.operands, block))[1]
        except Exception:
            # Kernels refuse shapes that their tiles do not fit, each with an error of its own.
            return math.inf
        return 0 if found == [(x.shape, x.dtype) for x in resized(op.outs, kernel.results, block)] else math.inf

    def lower(site: Site) -> list[Array]:
        jaxpr, found = results_of(site.operands)
        if found != [(shape, out.dtype) for shape, out in zip(site.shapes, op.outs, strict=True)]:
            raise ValueError(
                f"jdist.with_rule: on blocks of shapes {[x.shape for x in site.operands]}, {kernel.name} gives "
                f"{[shape for shape, _ in found]}, but its rule says {site.shapes}. Name with '_' the dims whose "
                "sizes it takes from elsewhere than its arguments."
            )
        return _without_padding(jaxpr_as_fun(jaxpr), op, site)

    def on_tile(factor: Factor, operands: Sequence[Any]) -> Mapping[str, Any] | None:
        whole, part = (min(sizes_of(factor, arrays, kernel.operands)) for arrays in (op.ins, operands))
        try:
            jaxpr, found = results_of(operands)
        except Exception:  # As in `cost`.
            return None
        expected = resized(op.outs, kernel.results, {factor: lambda n: n * part // whole})
        fits = found == [(x.shape, x.dtype) for x in expected]
        fits = fits and admits(factor, math.gcd(*sizes_of(factor, op.ins, kernel.operands)))
        return {**op.params, "jaxpr": jaxpr, "share": share * part / whole} if fits else None

    summed = tuple(range(len(op.outs)))
    return Rule(
        kernel.operands,
        kernel.results,
        (),
        kernel.op,
        lower=lower,
        cost=cost,
        flops=kernel.flops * share,
        summed=summed,
        resized=on_tile,
    )


def _without_padding(fn: Callable[..., list[Array]], op: Op, site: Site) -> list[Array]:
    """Arbitrary numbers could hang `fn`. So padding repeats a block's first entry, and an empty one is skipped."""
    operands, has_data = [], []
    for block, value, factors in zip(site.operands, op.ins, op.params["kernel"].operands, strict=True):
        for dim, axes in enumerate(map(site.axes, factors)):
            if (padding := block.shape[dim] * site.grid.size(axes) - value.shape[dim]) > 0:
                real = blocks.indices(block.shape[dim], axes) < value.shape[dim]
                first = jax.numpy.broadcast_to(lax.index_in_dim(block, 0, dim), block.shape)
                block = blocks.select(blocks.along(real, dim, block.ndim), block, first)
                has_data += [real[0]] * (padding >= block.shape[dim])
        operands.append(block)

    def skipped(*_: Array) -> list[Array]:
        return [blocks.full(shape, 0, value.dtype) for shape, value in zip(site.shapes, op.outs, strict=True)]

    return lax.cond(jax.numpy.stack(has_data).all(), fn, skipped, *operands) if has_data else fn(*operands)
