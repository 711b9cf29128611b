"""A roll by a fixed shift, as one op. As two slices and a concatenation it would move most of the array twice."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from jdist._layout.grid import Axes, Grid, ceil_div
from jdist._reshard import blocks
from jdist._rules import windows
from jdist._rules.registry import rule
from jdist._rules.rule import Op, Rule, Site, same_dims
from jdist._rules.windows import Window, permuted

# Only rewrites bind it, and its rule lowers it. `shift` is between 0 and the size of `dim`.
roll_p = Primitive("roll")
roll_p.def_abstract_eval(lambda x, *, shift, dim: x)


def _from_behind(x: Array, steps: int, axes: Axes, grid: Grid) -> Array:
    """The `x` of the device that is `steps` before this one, around the ring."""
    devices = np.arange(grid.size(axes))
    return permuted(x, np.roll(devices, steps), devices, axes, grid) if steps % len(devices) else x


@rule("roll")
def _roll(op: Op) -> Rule:
    (x,), shift, dim = op.ins, op.params["shift"], op.params["dim"]
    size = x.shape[dim]

    def fetches(_: int, k: int) -> list[tuple[object, Window]]:
        return [(x, Window.sliding(size, size, k, low=low)) for low in (shift - size, shift)]

    def cost(factor: int, k: int) -> float:
        if factor != dim or size % k:
            return windows.cost(fetches)(factor, k) if factor == dim else 0
        steps, rest = divmod(shift, size // k)
        moved = rest * bool((steps + 1) % k) + (size // k - rest) * bool(steps % k)
        return moved * blocks.nbytes(x.shape, x.dtype) / size

    def lower(site: Site) -> list[Array]:
        (block,), axes = site.operands, site.axes(dim)
        k = site.grid.size(axes)
        length = ceil_div(size, k)
        if size % k:
            wrapped, rest = (windows.fetch(block, dim, window, axes, site.grid) for _, window in fetches(dim, k))
            return [blocks.select(blocks.along(blocks.indices(length, axes) < shift, dim, x.ndim), wrapped, rest)]
        steps, split = shift // length, length - shift % length
        pieces = [
            _from_behind(lax.slice_in_dim(block, low, high, axis=dim), behind, axes, site.grid)
            for low, high, behind in ((split, length, steps + 1), (0, split, steps))
            if low < high
        ]
        return [jnp.concatenate(pieces, dim)]

    return Rule((same_dims(x),), (same_dims(x),), ((0,),), lower=lower, cost=cost, reads=(2,))
