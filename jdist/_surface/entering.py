"""A DTensor that a traced function closed over becomes an ordinary array."""

import functools
from typing import Any

import jax
from jax import Array

from jdist._layout.grid import AnyMesh, Grid, Shape
from jdist._layout.layout import Layout
from jdist._layout.meshes import auto_twin, describe_mesh, home_in, same_mesh
from jdist._layout.storage import Spec, is_traced, retyped
from jdist._partition.boundary import Crossing, from_block, in_first_term, split, to_block, vary
from jdist._partition.tracing import Tracing
from jdist._surface.hosting import hosted
from jdist._surface.stored import Stored, is_stored


class OtherMeshError(ValueError):
    def __init__(self, where: str, mesh: AnyMesh, ours: AnyMesh) -> None:
        super().__init__(
            f"{where} is on the mesh {describe_mesh(mesh)}, but the program runs on {describe_mesh(ours)}. "
            "Move it with jdist.redistribute(x, placements, mesh=mesh)."
        )
        self.mesh = mesh


def on_mesh(x: Stored, mesh: AnyMesh, where: str) -> Stored:
    """`x`, stored on `mesh`, which must be its own or the parent of its own."""
    if same_mesh(x._host_mesh, mesh):
        return x
    home = home_in(mesh, x.mesh)
    if home is None:
        raise OtherMeshError(where, x._host_mesh, mesh)
    return hosted(x, mesh, home, where)


def entered(x: Any, trace: Tracing, where: str = "a closed-over DTensor") -> Any:
    if not is_stored(x):
        return x
    trace.saw_dtensor = True
    x = on_mesh(x, trace.mesh, where)
    shape, spec = x._checked(where)
    storage = retyped(x._storage, auto_twin(x._host_mesh), jax.P())
    whole = _from_storage(storage if is_traced(storage) else jax.numpy.asarray(storage), shape, spec, trace.grid)
    note_home(whole, spec, trace)
    return trace.placed(whole, spec.layout)


def note_home(x: Array, spec: Spec, trace: Tracing) -> None:
    trace.parts[x] = bool(spec.home)
    trace.cut_axes += [axis for axis, _ in spec.home]


def _storage_crossing(shape: Shape, spec: Spec, grid: Grid) -> Crossing:
    layout = Layout(spec.known.dims + tuple((axis,) for axis in spec.stacked))
    return Crossing(spec.stored_shape(shape, grid), layout, grid, grid.names)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _from_storage(storage: Array, shape: Shape, spec: Spec, grid: Grid) -> Array:
    block = to_block(storage, _storage_crossing(shape, spec, grid)).reshape(spec.known.block(shape, grid))
    for axis, index in spec.home:
        block = split(block, axis)[index]
    axes = tuple(a for a in grid.names if a not in dict(spec.home))
    return from_block(block, Crossing(shape, spec.known, grid, axes), "")


def _to_storage(shape: Shape, spec: Spec, grid: Grid, _: None, ct: Array) -> tuple[Array]:
    # The gradient of a Partial is stored as a Partial, whose value is the true gradient.
    block = vary(to_block(in_first_term(ct, spec.known), Crossing(shape, spec.known, grid, grid.names)), grid.names)
    return (
        from_block(block.reshape(block.shape + (1,) * len(spec.stacked)), _storage_crossing(shape, spec, grid), ""),
    )


_from_storage.defvjp(lambda storage, *static: (_from_storage(storage, *static), None), _to_storage)
