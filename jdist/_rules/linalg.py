"""Linear algebra and FFTs, which are mapped over their leading dims."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jdist._cost.forms import fft_flops
from jdist._reshard.target import current
from jdist._rules.elementwise import leading_dims
from jdist._rules.registry import rule
from jdist._rules.rule import Op, Rule, Site

# The leading term of the FLOPs for one real n by n matrix, in units of n cubed.
_CUBIC = {
    "lu": 2 / 3,
    "geqrf": 4 / 3,
    "geqp3": 4 / 3,
    "householder_product": 4 / 3,
    "tridiagonal": 4 / 3,
    "qr": 8 / 3,
    "hessenberg": 10 / 3,
    "eigh": 9,
    "svd": 21,
    "eig": 25,
    "schur": 25,
}
# The same for applying one such matrix to another operand, in units of n for each element of the result.
_APPLIED = {"ormqr": 2, "symmetric_product": 1}


@rule(" ".join([*_CUBIC, *_APPLIED]))
def _matrices(op: Op) -> Rule:
    matrix = op.ins[0]
    if op.name in _CUBIC:
        flops = _CUBIC[op.name] * math.prod(matrix.shape) * min(matrix.shape[-2:])
    else:
        flops = _APPLIED[op.name] * math.prod(op.outs[0].shape) * matrix.shape[-1]
    flops *= 4 if jnp.issubdtype(matrix.dtype, jnp.complexfloating) else 1
    return leading_dims(op, matrix.ndim - 2, padding=0, flops=flops)


@rule("lu_pivots_to_permutation tridiagonal_solve")
def _vectors(op: Op) -> Rule:
    return leading_dims(op, op.ins[0].ndim - 1, padding=0)


@custom_vmap
def _row_major(x: Array) -> Array:
    return lax.optimization_barrier(x.reshape(-1)).reshape(x.shape)


_row_major.def_vmap(lambda _size, _batched, x: (_row_major(x), True))


@rule("fft")
def _fft(op: Op) -> Rule:
    (x,), (out,), lengths = op.ins, op.outs, op.params["fft_lengths"]
    mapped = x.ndim - len(lengths)

    def lower(site: Site) -> list[Array]:
        if not current().may_be_cpu:
            return site.bind()
        # XLA's FFT on CPU fails on any layout but row-major, which a collective before it may not leave.
        return [_row_major(site.bind(_row_major(site.operands[0]))[0])]

    flops = fft_flops(math.prod(x.shape[:mapped]), math.prod(lengths), x.dtype != out.dtype)
    return leading_dims(op, mapped, linear=((0,),), lower=lower, flops=flops)
