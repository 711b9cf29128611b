"""An array as jdist stores it: the data of a `DTensor`, without the operations that need the pass."""

import functools
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jdist._layout.grid import AnyMesh, Grid, Shape
from jdist._layout.layout import Layout
from jdist._layout.meshes import Home, auto_twin, storage_mesh, submesh, with_types
from jdist._layout.placements import Placement
from jdist._layout.storage import Spec, is_traced, retyped
from jdist._partition import tracing


class Form(NamedTuple):
    """All but the data. Dims count from the end, so that `vmap` and `scan` can add or take whole leading dims.

    `mesh` is the one that stores the array. `layout` starts at the first cut dim, and `padding` goes with it.
    """

    mesh: AnyMesh
    layout: Layout
    padding: Shape
    home: Home = ()

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(mesh: AnyMesh, spec: Spec, shape: Shape) -> "Form":
        layout, padded = spec.known, spec.known.padded(shape, Grid.of(mesh))
        first = next((d for d, axes in enumerate(layout.dims) if axes), len(shape))
        padding = tuple(p - n for p, n in zip(padded[first:], shape[first:], strict=True))
        return Form(mesh, layout.with_rank(len(shape) - first), padding, spec.home)


@functools.lru_cache(maxsize=4096)
def _read(form: Form, stored: Shape) -> tuple[Shape, Spec] | None:
    ndim = len(stored) - len(form.layout.partial) - len(form.home)
    if ndim < len(form.padding):
        return None
    padding = (0,) * (ndim - len(form.padding)) + form.padding
    shape, spec = (
        tuple(n - p for n, p in zip(stored, padding, strict=False)),
        Spec(form.layout.with_rank(ndim), form.home),
    )
    return (
        (shape, spec) if min(shape, default=0) >= 0 and spec.stored_shape(shape, Grid.of(form.mesh)) == stored else None
    )


class Stored:
    __slots__ = ("__weakref__", "_form", "_history", "_storage", "_uses")

    # The class that users see. It is set there, since that class is built on the functions that make it.
    public: ClassVar[Any]

    def __init__(self, storage: Any, form: Form) -> None:
        self._storage, self._form = storage, form
        self._history: Any = None
        self._uses = 0

    @staticmethod
    def make(storage: Any, mesh: AnyMesh, spec: Spec, shape: Shape) -> Any:
        return Stored.public(storage, Form.of(mesh, spec, shape))

    def tree_flatten_with_keys(self) -> tuple[tuple[tuple[Any, Any], ...], Form]:
        return ((jax.tree_util.GetAttrKey("storage"), self._typed_storage()),), self._form

    def tree_flatten(self) -> tuple[tuple[Any], Form]:
        return (self._typed_storage(),), self._form

    @classmethod
    def tree_unflatten(cls, form: Form, leaves: Any) -> Self:
        return cls(leaves[0], form)

    def _typed_storage(self) -> Any:
        """The storage, typed so that JAX can compute on it under the mesh that is set now."""
        storage, trace = self._storage, tracing.current()
        if trace:
            trace.saw_dtensor = True
        if is_traced(storage) or not isinstance(storage, jax.Array) or not isinstance(storage.sharding, NamedSharding):
            return storage
        if not (self._form.mesh.explicit_axes or storage.sharding.mesh.explicit_axes):
            return storage
        return retyped(storage, storage_mesh(self._host_mesh), storage.sharding.spec)

    def _checked(self, where: str = "DTensor") -> tuple[Shape, Spec]:
        stored = getattr(self._storage, "shape", None)
        found = None if stored is None else _read(self._form, tuple(stored))
        if found is None:
            held = f"shape {stored}" if stored is not None else f"type {type(self._storage).__name__}"
            raise ValueError(
                f"{where}: its storage has {held}, which does not fit its placements. jax.vmap, lax.scan and "
                "jax.tree.map see storage, and can only add or take a leading dim that is not sharded. "
                "Do that under jdist.spmdize, or redistribute first."
            )
        return found

    @property
    def _spec(self) -> Spec:
        return self._checked()[1]

    @property
    def _layout(self) -> Layout:
        return self._spec.known

    @property
    def _host_mesh(self) -> AnyMesh:
        """The mesh that stores it. Made under `jax.jit` from a plain array, it learns its devices only afterwards."""
        mesh = self._form.mesh
        if isinstance(mesh, Mesh) or is_traced(self._storage):
            return mesh
        actual = getattr(getattr(self._storage, "sharding", None), "mesh", None)
        return with_types(actual, mesh.axis_types) if isinstance(actual, Mesh) and actual.shape == mesh.shape else mesh

    @property
    def _is_abstract(self) -> bool:
        return isinstance(self._storage, jax.ShapeDtypeStruct)

    @property
    def shape(self) -> Shape:
        """The global shape."""
        return self._checked()[0]

    @property
    def dtype(self) -> np.dtype:
        return self._storage.dtype

    @property
    def mesh(self) -> AnyMesh:
        return submesh(self._host_mesh, self._form.home)

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One for each mesh axis."""
        return self._layout.placements(Grid.of(self.mesh))

    @property
    def local_shape(self) -> Shape:
        """The shape of a block, padding included."""
        shape, spec = self._checked()
        return spec.known.block(shape, Grid.of(self._form.mesh))

    @property
    def sharding(self) -> NamedSharding:
        """The sharding of what is stored."""
        actual = None if is_traced(self._storage) else getattr(self._typed_storage(), "sharding", None)
        mesh = self._host_mesh if self._is_abstract and self._host_mesh.axis_names else storage_mesh(self._host_mesh)
        return NamedSharding(mesh, self._spec.partition, memory_kind=getattr(actual, "memory_kind", None))

    def _on_devices(self, where: str) -> jax.Array:
        """The storage, on the devices that the placements name. `jax.tree.map` may have put it elsewhere."""
        storage, sharding = self._storage, self.sharding
        if is_traced(storage) or self._is_abstract:
            state = "is being traced" if is_traced(storage) else "has only a shape"
            raise TypeError(
                f"{where}: this DTensor {state}, so it has no data. Do this with a result, outside jax.jit."
            )
        sharding = sharding.update(mesh=auto_twin(self._host_mesh))
        actual = getattr(storage, "sharding", None)
        if isinstance(actual, NamedSharding) and actual.is_equivalent_to(sharding, storage.ndim):
            return storage
        return jax.device_put(storage, sharding)


def is_stored(x: Any) -> bool:
    return isinstance(x, Stored)
