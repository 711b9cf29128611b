"""A mesh without its devices: axis names and sizes, and the arithmetic of device indices."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jax.sharding import AbstractMesh, Mesh

Axes = tuple[str, ...]
Shape = tuple[int, ...]
AnyMesh = Mesh | AbstractMesh

MAX_DEVICES = 1 << 16


def ceil_div(n: int, k: int) -> int:
    return -(-n // k)


class Grid(NamedTuple):
    names: Axes
    sizes: Shape

    @staticmethod
    def of(mesh: AnyMesh) -> "Grid":
        if not isinstance(mesh, AnyMesh):
            raise TypeError(f"mesh: expected a jax.sharding.Mesh, got {mesh!r}. Build one with jax.make_mesh.")
        return _grid_of(mesh)

    def size(self, axes: Iterable[str]) -> int:
        return _size(self, tuple(axes))

    def ordered(self, axes: Iterable[str]) -> Axes:
        """`axes` in mesh order."""
        wanted = set(axes)
        return tuple(a for a in self.names if a in wanted)

    def only(self, axes: Iterable[str]) -> "Grid":
        names = self.ordered(axes)
        return Grid(names, tuple(self.size((a,)) for a in names))

    @property
    def active(self) -> Axes:
        """The axes that have more than one device."""
        return tuple(a for a, k in zip(self.names, self.sizes, strict=True) if k > 1)

    def positions(self, axes: Axes, over: Axes) -> np.ndarray:
        """For each device of the sub-grid `over`, in row-major order, its flat index along `axes`."""
        devices = np.arange(self.size(over))
        index = np.zeros_like(devices)
        for axis in axes:
            k = self.size((axis,))
            index = index * k + devices // self.size(over[over.index(axis) + 1 :]) % k
        return index

    def __str__(self) -> str:
        return "(" + ", ".join(f"{a}={k}" for a, k in zip(self.names, self.sizes, strict=True)) + ")"


@functools.lru_cache(maxsize=4096)
def _size(grid: Grid, axes: Axes) -> int:
    return math.prod(grid.sizes[grid.names.index(a)] for a in axes)


@functools.lru_cache(maxsize=256)
def _grid_of(mesh: AnyMesh) -> Grid:
    if mesh.size > MAX_DEVICES:
        raise ValueError(
            f"mesh: it has {mesh.size:,} devices, past jdist's limit of {MAX_DEVICES:,}. Use a smaller mesh."
        )
    return Grid(tuple(mesh.axis_names), tuple(mesh.axis_sizes))
