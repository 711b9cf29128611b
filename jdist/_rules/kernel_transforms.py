"""The derivatives and the `vmap` of a kernel, each of which is a kernel again.

Differentiating `y = f(x)` gives three: forward, `x -> y, saved`; linear, `x, saved, dx -> dy`; and its transpose,
`x, saved, dy -> dx`. The last traces `jax.vjp(f, x)` anew and swaps in the saved residuals, which leaves the forward
pass dead but for the residuals that were not saved.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal
from jax.interpreters import ad, batching

from jdist._compat import opened
from jdist._layout.grid import ceil_div
from jdist._rules.kernel import Kernel, kernel_p, resized
from jdist._rules.rule import Factor, Factors, sizes_of


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _of_moving(kernel: Kernel, primals: Sequence[Any], moving: Sequence[int]) -> Callable[..., Any]:
    """The float results as a function of the `moving` operands; and all results."""

    def fn(*some: Array) -> Any:
        outs = kernel.fn(*(dict(zip(moving, some, strict=True)).get(i, x) for i, x in enumerate(primals)))
        return [out for out in outs if _is_float(out)], list(outs)

    return fn


def _vjp(kernel: Kernel, primals: Sequence[Any], moving: Sequence[int]) -> tuple[list[Array], list[Any], Any]:
    """The results, the residuals, and the tree that makes a pullback of those."""
    _, pullback, outs = jax.vjp(_of_moving(kernel, primals, moving), *(primals[i] for i in moving), has_aux=True)
    return outs, *jax.tree.flatten(pullback)


def _kinds(arrays: Sequence[Any]) -> list[Any]:
    return [(x.dtype, x.ndim) for x in map(jax.typeof, arrays)]


def _computed(jaxpr: Any) -> set[Any]:
    """The variables that are computed from the arguments."""
    reached = set(jaxpr.invars)
    for eqn in jaxpr.eqns:
        if any(not isinstance(var, Literal) and var in reached for var in eqn.invars):
            reached.update(eqn.outvars)
    return reached - set(jaxpr.invars)


@dataclasses.dataclass
class _Residuals:
    """Which residuals the forward pass keeps. Each has a slot among the results and the `extra` ones after them."""

    kinds: list[Any] = dataclasses.field(default_factory=list)  # Of all residuals, kept or not.
    slots: dict[int, int] = dataclasses.field(default_factory=dict)
    extra: dict[int, Factors] = dataclasses.field(default_factory=dict)


def _residuals(kernel: Kernel, avals: Sequence[Any], moving: Sequence[int]) -> _Residuals:
    """Finds the factors of the residuals by doubling each factor in turn, and seeing which dims follow.

    One is kept only if it has one dim for each factor, and is not of integers, which may be positions within a block.
    """
    count = len(kernel.results)

    def trace(sizes: Any) -> tuple[Any, list[Any]] | None:
        try:
            closed = jax.make_jaxpr(lambda *xs: _vjp(kernel, xs, moving)[:2])(*resized(avals, kernel.operands, sizes))
        except Exception:
            # Kernels refuse shapes that their tiles do not fit, each with an error of its own.
            return None
        return opened(closed)[0], closed.out_avals[count:]

    def kinds(traced: Any) -> list[Any]:
        return [(x.dtype, x.ndim) for x in traced[1]]

    sizes = {f: sizes_of(f, avals, kernel.operands) for f in kernel.factors}
    plain, doubled = trace({}), {f: trace({f: lambda n: 2 * n}) for f in sizes}
    least = trace({f: functools.partial(ceil_div, k=math.gcd(*ns) or 1) for f, ns in sizes.items()}) or plain
    if not plain or not all(other and kinds(other) == kinds(plain) for other in (least, *doubled.values())):
        return _Residuals()

    def factors(i: int, shape: Sequence[int]) -> Factors | None:
        dims: list[Any] = [None] * len(shape)
        for f, other in doubled.items():
            assert other
            grown = [d for d, n in enumerate(other[1][i].shape) if n != shape[d]]
            if len(grown) != 1 or dims[d := grown[0]] is not None:
                return None
            if shape[d] not in sizes[f] or other[1][i].shape[d] != 2 * shape[d]:
                return None
            dims[d] = f
        return tuple(dims)

    (jaxpr, residuals), found = plain, _Residuals(kinds(plain))
    computed = _computed(jaxpr)
    slots = {var: slot for slot, var in enumerate(jaxpr.outvars[:count]) if not isinstance(var, Literal)}
    for i, (var, x) in enumerate(zip(jaxpr.outvars[count:], residuals, strict=True)):
        is_data = not isinstance(var, Literal) and var in computed and (_is_float(x) or x.dtype == jnp.bool_)
        if is_data and (dims := factors(i, x.shape)) is not None:
            if var not in slots:
                slots[var], found.extra[i] = count + len(found.extra), dims
            found.slots[i] = slots[var]
    return found


def _differentiable(kernel: Kernel) -> Kernel:
    """Only of a sum is the derivative that of each term. The factors that other reductions take stay on one device."""
    if kernel.op == "sum":
        return kernel
    operands, results = (
        tuple(tuple(f if all(f in out for out in kernel.results) else None for f in dims) for dims in side)
        for side in (kernel.operands, kernel.results)
    )
    return dataclasses.replace(kernel, operands=operands, results=results, op="sum")


def _derivative(kernel: Kernel, jaxpr: Any, moving: Sequence[int]) -> tuple[Kernel, Kernel, list[int]]:
    """The forward kernel, the linear one, and which results of the first the second takes."""
    kept = _residuals(kernel, jaxpr.in_avals, moving)
    slots = sorted(set(kept.slots.values()))
    given, fixed = len(kernel.operands), len(kernel.operands) + len(slots)

    def forward(*xs: Array) -> list[Array]:
        outs, residuals, _ = _vjp(kernel, xs, moving)
        if kept.slots and _kinds(residuals) != kept.kinds:
            raise ValueError(
                f"jdist.with_rule: {kernel.name} saves other residuals at the shapes {[x.shape for x in xs]} than at "
                "the global ones. Name with '_' the dims on whose sizes it branches."
            )
        return [*outs, *(residuals[i] for i in kept.extra)]

    def linear(*xs: Array) -> list[Array]:
        fn = _of_moving(kernel, xs[:given], moving)
        return jax.jvp(fn, tuple(xs[i] for i in moving), xs[fixed:], has_aux=True)[1]

    def backward(*xs: Array) -> list[Array]:
        (_, residuals, tree), saved = _vjp(kernel, xs[:given], moving), dict(zip(slots, xs[given:], strict=False))
        if _kinds(residuals) == kept.kinds and all(residuals[i].shape == saved[s].shape for i, s in kept.slots.items()):
            residuals = [saved[kept.slots[i]] if i in kept.slots else x for i, x in enumerate(residuals)]
        return list(jax.tree.unflatten(tree, residuals)(list(xs[fixed:])))

    floats = [i for i, aval in enumerate(jaxpr.out_avals) if _is_float(aval)]
    of_all = (*kernel.results, *kept.extra.values())
    of_fixed = (*kernel.operands, *(of_all[slot] for slot in slots))
    of_dx, of_dy = tuple(kernel.operands[i] for i in moving), tuple(kernel.results[i] for i in floats)
    derived = functools.partial(Kernel, flops=2 * kernel.flops, admits=kernel.admits)
    transposed = derived(f"the gradient of {kernel.name}", backward, of_fixed + of_dy, of_dx, is_gradient=True)
    tangent = derived(
        f"the tangent of {kernel.name}", linear, of_fixed + of_dx, of_dy, transposed=transposed, tangents=len(moving)
    )
    return derived(kernel.name, forward, kernel.operands, of_all, flops=kernel.flops), tangent, slots


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, kernel: Kernel, jaxpr: Any) -> tuple[Any, Any]:
    moving = tuple(i for i, t in enumerate(tangents) if type(t) is not ad.Zero)
    forward, tangent, slots = kernel.once(("jvp", moving), lambda: _derivative(_differentiable(kernel), jaxpr, moving))
    everything = forward(*primals)
    outs = everything[: len(kernel.results)]
    changes = tangent(*primals, *(everything[slot] for slot in slots), *(tangents[i] for i in moving))
    found = dict(zip((i for i, y in enumerate(outs) if _is_float(y)), changes, strict=True))
    return outs, [found[i] if i in found else ad.Zero(jax.typeof(y).to_tangent_aval()) for i, y in enumerate(outs)]


def _transpose(cotangents: Sequence[Any], *operands: Any, kernel: Kernel, jaxpr: Any) -> list[Any]:
    fixed = len(operands) - kernel.tangents
    if not kernel.transposed or any(map(ad.is_undefined_primal, operands[:fixed])):
        raise TypeError(
            f"jdist.with_rule: {kernel.name} is not known to be linear, so it cannot be transposed. Use jax.vjp."
        )
    pulled = kernel.transposed(*operands[:fixed], *map(ad.instantiate_zeros, cotangents))
    return [None] * fixed + [
        ct if ad.is_undefined_primal(x) else None for x, ct in zip(operands[fixed:], pulled, strict=True)
    ]


def _mapped(kernel: Kernel, batched: Sequence[bool], size: int, factor: Factor) -> Kernel:
    """`kernel`, over a new first dim of the `batched` operands and of all results."""
    fixed = len(batched) - kernel.tangents
    axes = tuple(0 if b else None for b in batched)
    return dataclasses.replace(
        kernel,
        fn=jax.vmap(kernel.fn, axes),
        operands=tuple((factor,) * b + dims for b, dims in zip(batched, kernel.operands, strict=True)),
        results=tuple((factor, *dims) for dims in kernel.results),
        flops=kernel.flops * size,
        transposed=kernel.transposed
        and _mapped(kernel.transposed, [*batched[:fixed], *[True] * len(kernel.results)], size, factor),
    )


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, kernel: Kernel, jaxpr: Any) -> tuple[Any, Any]:
    size = axis.size
    if all(d is None for d in dims):
        return kernel_p.bind(*operands, kernel=kernel, jaxpr=jaxpr), [None] * len(kernel.results)
    # Tangents are all mapped, so that their cotangents are too.
    batched = [d is not None or i >= len(dims) - kernel.tangents for i, d in enumerate(dims)]
    fronted = [
        jnp.moveaxis(x, d, 0) if d is not None else jnp.broadcast_to(x, (size, *x.shape)) if b else x
        for x, d, b in zip(operands, dims, batched, strict=True)
    ]
    mapped = kernel.once(
        ("vmap", size, *batched), lambda: _mapped(kernel, batched, size, f"vmap {len(kernel.factors)}")
    )
    return mapped(*fronted), [0] * len(kernel.results)


ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose
batching.fancy_primitive_batchers[kernel_p] = _batch
