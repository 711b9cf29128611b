"""Under `jax.vmap` a DTensor's storage gains a batch dim, which must not lie among its padded dims and its terms."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

ONLY_LEADING_DIMS = (
    "jax.vmap, lax.scan and jax.tree.map see storage, and can only add or take a leading dim that is not sharded. "
    "Do that under jdist.spmdize, or redistribute first."
)

_batch_first_p = Primitive("batch_first")
_batch_first_p.def_impl(lambda x, **_: x)
_batch_first_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_batch_first_p, lambda _ctx, x, **_: [x])
ad.deflinear2(_batch_first_p, lambda ct, _x, **_: [ct])


def batch_first(x: Array, rigid: int = 0, where: str = "") -> Array:
    """`x`, with any batch dim moved to the front. One that lies among the last `rigid` dims is refused."""
    return _batch_first_p.bind(x, rigid=rigid, where=where)


def _batched(_axis_data: Any, args: Any, dims: Any, *, rigid: int, where: str) -> Any:
    (x,), (dim,) = args, dims
    if dim is None:
        return batch_first(x, rigid, where), None
    if dim >= x.ndim - rigid:
        raise ValueError(f"{where}: jax.vmap maps dim {dim} of its storage. {ONLY_LEADING_DIMS}")
    return jnp.moveaxis(batch_first(x, rigid, where), dim, 0), 0


batching.fancy_primitive_batchers[_batch_first_p] = _batched
