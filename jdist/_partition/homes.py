"""Which sub-mesh each value lives on. Off its home a value holds nothing of use, and its ops do not run."""

from collections.abc import Sequence
from typing import Any

from jdist._layout.meshes import Home
from jdist._layout.storage import Spec
from jdist._partition.equality import named_axes
from jdist._partition.graph import Graph, Node, Value

_CLASH = -1


def find_homes(graph: Graph, inputs: Sequence[Spec], stays: Sequence[Home | None]) -> None:
    """Sets `home` on nodes and values, and sends a value to all devices where a node elsewhere reads it.

    An output stays on the sub-mesh that `stays` names, or with None wherever it is.
    """
    for node, spec in zip(graph.inputs, inputs, strict=True):
        node.home = node.outs[0].home = spec.home
    if not any(node.home or node.name in ("to_submeshes", "to_submesh") for node in graph.nodes):
        return
    origins: dict[int, Home] = {}
    seen: dict[Node, dict[str, int]] = {node: {} for node in graph.nodes}
    changed = True
    while changed:
        changed = False
        for node in graph.nodes[len(graph.inputs) :]:
            before = [value.home for value in node.outs]
            node.home = _home_of(node, seen[node], graph)
            for i, value in enumerate(node.outs):
                value.home = _result_home(node, i, origins, graph)
            changed |= before != [value.home for value in node.outs]
    # Gradients, and what is updated with them, go back to where the arguments are.
    trained, given = _after_backward(graph), {spec.home for spec in inputs}
    for node, home in zip(graph.outputs, stays, strict=True):
        if home is not None:
            node.home = home
        elif node in trained and node.home not in given:
            node.home = ()
    for node in graph.nodes:
        if node.name == "from_submeshes":
            _check_tiling(node)
        if node.name == "to_submesh":
            node.home = tuple(pair for pair in node.home if pair[0] in dict(node.outs[0].home))
    _insert_releases(graph)


def _after_backward(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        if node.is_backward or any(value.producer in found for value in node.ins):
            found.add(node)
    return found


def _check_tiling(join: Node) -> None:
    """Parts that tile another axis, and not the one that was taken, show that the wrong one was."""
    homes, axis = [dict(part.home) for part in join.ins], join.params["axis"]
    tiled = [a for a in homes[0] if [home.get(a) for home in homes] == list(range(len(homes)))]
    if tiled and axis not in tiled and len(homes) > 1:
        raise join.error(
            f"parts: they tile the mesh along {tiled[0]!r}, not {axis!r}. Give from_submeshes axis={tiled[0]!r}."
        )


def _sorted(home: dict[str, int], graph: Graph) -> Home:
    return tuple((axis, home[axis]) for axis in graph.grid.ordered(home) if home[axis] != _CLASH)


def _home_of(node: Node, seen: dict[str, int], graph: Graph) -> Home:
    for value in node.ins:
        for axis, index in value.home:
            seen[axis] = index if seen.get(axis, index) == index else _CLASH
    if node.name == "predicate" or (
        node.name == "place" and node.params["kind"] == "gradient" and node.params["whole"]
    ):
        return ()
    spread = set(named_axes(node) if node.name != "psum_invariant" else ()).union(*(v.differs for v in node.ins))
    if node.name in ("place", "to_local", "from_local"):
        layout = node.params["layout"]
        spread |= set((layout.owing(()) if node.name == "from_local" else layout).axes)
    if node.name in ("to_submeshes", "from_submeshes"):
        spread.add(node.params["axis"])
    seen.update((axis, _CLASH) for axis in spread if axis in seen)
    return _sorted(seen, graph)


def _result_home(node: Node, index: int, origins: dict[int, Home], graph: Graph) -> Home:
    if node.name == "to_submeshes":
        return _sorted({**dict(node.home), node.params["axis"]: index}, graph)
    if node.name != "to_submesh":
        return node.home
    if node.params["home"] is None:
        return origins.get(node.params["move"], ())
    origins[node.params["move"]] = node.home
    return node.params["home"]


def _insert_releases(graph: Graph) -> None:
    releases: dict[Any, Node] = {}
    after: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        for i, value in enumerate(node.ins):
            here = {*node.home, *([(node.params["axis"], i)] if node.name == "from_submeshes" else [])}
            kept = tuple(pair for pair in value.home if pair in here)
            if kept != value.home and value.producer:
                if (value, kept) not in releases:
                    out = Value(value.shape, value.dtype, value.scope, value.varying, layout=value.layout)
                    out.differs, out.home = value.differs, kept
                    out.producer = Node("release", [value], [out], value.scope, node.source or value.producer.source)
                    out.producer.home = kept
                    releases[value, kept] = out.producer
                    after.setdefault(value.producer, []).append(out.producer)
                node.ins[i] = releases[value, kept].outs[0]
    graph.nodes = [n for node in graph.nodes for n in (node, *after.get(node, ()))]
    for scope in {release.scope for release in releases.values()}:
        # What a scope is handed is released at its start, and anything else as soon as it is made.
        handed = scope.control.links if scope.control else graph.inputs
        ordered = [release for maker in handed for release in after.get(maker, ())]
        for node in scope.nodes:
            ordered += [node, *(release for maker in (node, *node.links) for release in after.get(maker, ()))]
        scope.nodes = [node for node in ordered if node.scope is scope]
