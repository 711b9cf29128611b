"""The meshes that are worth trying for a count of devices."""

import itertools
import math
from collections.abc import Iterator

from jdist._cost.hardware import Hardware
from jdist._layout.grid import Axes, Grid, Shape

_FEWEST_MESHES, _MOST_MESHES = 3, 10
_SPARE_NAMES = "xyzuvw"
# The nearest axis starts with so many devices, or with those of a node if they are fewer.
_NEAR = 8


def divisors(count: int) -> list[int]:
    return [k for k in range(1, count + 1) if count % k == 0]


def nearby(count: int, chip: Hardware) -> int:
    """A first guess at how many of `count` devices the nearest axis should have."""
    return max(k for k in divisors(count) if k <= min(_NEAR, chip.node_size or _NEAR))


def _shapes(count: int, rank: int) -> Iterator[Shape]:
    """All that have `count` devices, those with the smallest last axes first."""
    if rank == 1:
        yield (count,)
        return
    for last in divisors(count):
        yield from ((*rest, last) for rest in _shapes(count // last, rank - 1))


def spare_names(taken: Axes) -> Iterator[str]:
    numbered = (f"x{i}" for i in itertools.count(len(_SPARE_NAMES)))
    return (name for name in itertools.chain(_SPARE_NAMES, numbered) if name not in taken)


def _distinct(grids: Iterator[Grid], named: Axes, hardware: Hardware) -> list[Grid]:
    """Without spare axes of size 1, and with one of each set of meshes that the links do not tell apart."""
    found: dict[object, Grid] = {}
    for grid in grids:
        axes = [(a if a in named else "", k) for a, k in zip(*grid, strict=True) if k > 1 or a in named] or [("", 1)]
        fits_a_node = math.prod(grid.sizes) <= (hardware.node_size or math.inf)
        key = tuple(sorted(axes) if fits_a_node and not hardware.torus_dims else (a for a in axes if a[1] > 1))
        spare = spare_names(named)
        found.setdefault(key, Grid(tuple(a or next(spare) for a, _ in axes), tuple(k for _, k in axes)))
    return list(found.values())


def _thinned(grids: list[Grid], most: int) -> list[Grid]:
    """The first half, and an even sample of the rest."""
    if len(grids) <= most:
        return grids
    rest, wanted = grids[most // 2 :], most - most // 2
    return grids[: most // 2] + [rest[i * len(rest) // wanted] for i in range(wanted)]


def _filling(count: int, shape: Shape) -> Shape:
    """The devices along each dim, the longest dims first. Empty if two dims have room, or if no spread is even."""
    if math.prod(sorted(shape)[-2:]) >= count:
        return ()
    sizes: Shape = ()
    for length in sorted(shape, reverse=True):
        if (size := math.gcd(length, count // math.prod(sizes))) > 1:
            sizes += (size,)
    return sizes if math.prod(sizes) == count else ()


def first_meshes(
    count: int, named: Axes, hardware: Hardware, largest: Shape = (), most: float = math.inf
) -> list[Grid]:
    """Meshes of the axes that the step names and one more; or of two, if it names none.

    If no two dims of its `largest` array have room for all devices, the first has an axis for each dim that it takes.
    """
    names = (*itertools.islice(spare_names(named), 1 if named else 2), *named)
    orders = itertools.permutations(names) if named else [names]
    grids = (Grid(order, shape) for order in orders for shape in _shapes(count, len(names)))
    usual = sorted(_distinct(grids, named, hardware), key=lambda g: g.sizes[-1] * (len(g.sizes) > 1))
    sizes = () if named else _filling(count, largest)
    filling = [Grid(tuple(itertools.islice(spare_names(()), len(sizes))), sizes)] if sizes else []
    return _thinned(filling + usual, round(min(max(most, _FEWEST_MESHES), _MOST_MESHES)))


def finer_meshes(grid: Grid, named: Axes, hardware: Hardware, most: int) -> list[Grid]:
    """`grid` with one more axis, which is taken out of a spare one and lies nearest."""
    grids = (
        Grid((*grid.names, ""), (*grid.sizes[:i], size // k, *grid.sizes[i + 1 :], k))
        for i, (axis, size) in enumerate(zip(*grid, strict=True))
        for k in range(2, size)
        if axis not in named and size % k == 0
    )
    return _thinned(sorted(_distinct(grids, named, hardware), key=lambda grid: grid.sizes[-1]), most)
