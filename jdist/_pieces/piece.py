"""A function that was traced on the whole batch, as an op that runs on one piece of it.

A piece knows the positions of its rows. So `len(x)`, random bits and an array with an entry for each row mean on it
what they mean on one device.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxprs_in_params

from jdist._ir.builder import computed
from jdist._ir.graph import Graph, Node, Scope, Value
from jdist._ir.importer import import_jaxpr
from jdist._ir.inliner import At
from jdist._layout.grid import AnyMesh, Shape
from jdist._pieces.rows import Follower, MixedRowsError, Rows, Share, State, counts_rows, reached
from jdist._reshard import blocks
from jdist._rewrite.copier import Copier
from jdist._rewrite.writer import Labelled, OpenControl, Writer, traced
from jdist._rules.random import bits_at
from jdist._trace.lowering import without_refs
from jdist._trace.notes import InStages


class Piece(NamedTuple):
    """Arrays that say which rows a piece has."""

    positions: Any
    real: Any  # Which of them are no padding.
    is_first: Any  # In one piece, which adds to a sum what does not come of the rows.
    is_used: Any  # If not, the operands may be anything.


class Body(NamedTuple):
    """A function within a graph: the nodes of `scope`, and all that they hold."""

    graph: Graph
    scope: Scope
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    carries: Sequence[Node] = ()  # Links by which outputs become inputs.
    zeros: Collection[Value] = ()  # What the nodes read, and is to be taken for zero.

    @property
    def nodes(self) -> list[Node]:
        held = {node for unit in self.graph.body(self.scope) for node in self.graph.nested(unit)}.union(self.carries)
        return [node for node in self.graph.nodes if node in held and node.name != "output"]


def body_of(closed: Any, mesh: AnyMesh) -> tuple[Body, dict[Value, Any]]:
    """The function of a jaxpr, and the constants that it reads."""
    graph, constants = import_jaxpr(without_refs(closed)[0], mesh)
    inputs, count = [node.outs[0] for node in graph.inputs], len(graph.inputs) - len(constants)
    body = Body(graph, graph.root, inputs[:count], [node.ins[0] for node in graph.outputs])
    return body, dict(zip(inputs[count:], constants, strict=True))


class Piecewise:
    """Raises `MixedRowsError` unless `body` can run on a `share` of the rows.

    Args:
        given: the state of some inputs, by their number. The others get rows if they have an entry for each.
        wanted: that of some outputs. One that is wanted as a sum may also turn out to have rows.
        steady: how many of the first inputs are real data even where the piece is not used.
        sizes: the number of an input that holds the sizes of the groups into which a piece's rows are sorted.
    """

    def __init__(
        self,
        body: Body,
        share: Share,
        given: Mapping[int, State],
        wanted: Mapping[int, State] | None = None,
        steady: int = 0,
        sizes: int | None = None,
    ) -> None:
        self.body, self.share, nodes, wanted = body, share, body.nodes, wanted or {}
        self.unsteady = reached(nodes, body.inputs[steady:])
        self.relative = set[Value]() if sizes is None else made_only_of(nodes, body.inputs, sizes)
        self.follower = Follower(body.graph, nodes, share, skips=self._is_relative, grouped=sizes is not None)
        self.origins: list[tuple[Value, Rows]] = []
        if share.rows > 1:
            self._follow(given, wanted)
        states = self.follower.states
        self.operands = [states.get(value) for value in body.inputs]
        self.results = [
            states.get(value) or (wanted.get(i) if share.rows > 1 else None) for i, value in enumerate(body.outputs)
        ]
        self.stencils = {
            node: self._spelled_out(node, needs)
            for node, needs in self.follower.needs.items()
            if node.name == "stencil" and any(isinstance(state, Rows) for state in needs)
        }

    def _spelled_out(self, node: Node, needs: Sequence[State]) -> "Piecewise":
        """A piece runs a stencil's ops, so that its padding can be masked where it enters a sum among them."""
        with node.context.manager:
            jaxpr = traced(node.params["stencil"].on_whole_arrays, node.ins)
        out = Writer(Labelled(self.body.graph, {}))
        inputs = [out.input(jax.ShapeDtypeStruct(value.shape, value.dtype)) for value in node.ins]
        graph = out.finish(out.inline(jaxpr, inputs, At(out.root, node.source)))
        body = Body(graph, graph.root, inputs, [output.ins[0] for output in graph.outputs])
        wanted = dict(enumerate(map(self.follower.states.get, node.outs)))
        return Piecewise(body, self.share, dict(enumerate(needs)), wanted)

    def _is_relative(self, node: Node) -> bool:
        return not node.traits.view and not self.relative.isdisjoint(node.outs)

    @property
    def uses_positions(self) -> bool:
        draws = any(
            counts_rows(node, (*needs, self.follower.states.get(node.outs[-1])))
            for node, needs in self.follower.needs.items()
            if node.outs
        )
        is_told = any(value not in self.relative for value, _ in self.origins)
        return draws or is_told or any(its.uses_positions for its in self.stencils.values())

    def _follow(self, given: Mapping[int, State], wanted: Mapping[int, State]) -> None:
        inputs, outputs = self.body.inputs, self.body.outputs
        free = {value for i, value in enumerate(inputs) if i not in given and value not in self.relative}
        demands = {outputs[i]: rows for i, rows in wanted.items() if isinstance(rows, Rows)}
        self.origins = self.follower.follow(
            {inputs[i]: rows for i, rows in given.items() if isinstance(rows, Rows)},
            demands,
            lambda value: value in free or bool(value.producer and value.producer.traits.draws),
        )
        for value, rows in demands.items():
            if self.follower.states.get(value, rows) != rows and value.producer:
                raise MixedRowsError(value.producer, "moves the rows out of their dim")

    def __call__(self, piece: Piece, *operands: Array) -> list[Array]:
        """Operands and results that have rows have just those of `piece`."""
        return piece_p.bind(*piece, *operands, function=self)


def made_only_of(nodes: Sequence[Node], inputs: Sequence[Value], index: int) -> set[Value]:
    """What depends on one input, and on no other."""
    return reached(nodes, [inputs[index]]) - reached(nodes, [v for i, v in enumerate(inputs) if i != index])


# It stands only in the jaxprs that a `LocalWriter` reads.
piece_p = Primitive("piece")
piece_p.multiple_results = True


@piece_p.def_abstract_eval
def _piece_types(*_: Any, function: Piecewise) -> list[Any]:
    pairs = zip(function.body.outputs, function.results, strict=True)
    return [jax.core.ShapedArray(function.share.shape(v.shape, s), v.dtype) for v, s in pairs]


class PieceCopier(Copier):
    """Writes the ops of a `Piecewise` on one piece."""

    def __init__(self, out: Writer, function: Piecewise, piece: Piece) -> None:
        super().__init__(out)
        self.function, self.piece, self.graph = function, piece, function.body.graph
        self.follower, self.share = function.follower, function.share
        self._scopes: dict[Scope, Scope] = {}
        self._pieces: dict[tuple[Value, Rows], Value] = {}

    def run(self, operands: Sequence[Value], at: At) -> list[Value]:
        body, self._at = self.function.body, at
        self.env.update(zip(body.inputs, operands, strict=True))
        for value in body.zeros:
            self.env[value] = self.out.apply(_full, at, shape=value.shape, dtype=value.dtype)
        self.body(body.scope, at.scope)
        return [self._as(value, state, at) for value, state in zip(body.outputs, self.function.results, strict=True)]

    def body(self, old: Scope, new: Scope) -> None:
        self._scopes[old] = new
        super().body(old, new)

    def _as(self, old: Value, state: State, at: At) -> Value:
        if self.follower.states.get(old) == state:
            return self.value(old, at.scope)
        if isinstance(state, Rows):
            if (old, state) not in self._pieces:
                self._pieces[old, state] = self._piece_of(old, state)
            return self._pieces[old, state]
        return self.out.apply(_kept, at, self.piece.is_first, self.value(old, at.scope))

    def _piece_of(self, old: Value, rows: Rows) -> Value:
        """Of a value that does not come of the rows: made as a piece if it can be, or else taken from the whole."""
        node, states = old.producer, self.follower.made_from(old, rows)
        at = At(self._scopes.get(old.scope, self._at.scope), (node and node.source) or self._at.source)
        if old in self.function.body.zeros:
            return self.out.apply(_full, at, shape=self.share.shape(old.shape, rows), dtype=old.dtype)
        if node and states and not node.control:
            return self._written(node, states, at.scope)[node.outs.index(old)]
        positions = self.piece.positions
        if old in self.function.relative:
            positions = self.out.apply(_counted, at, size=self.share.size)
        return self.out.apply(_taken, at, self.value(old, at.scope), positions, rows=rows, count=self.share.rows)

    def operand(self, node: Node, index: int, scope: Scope) -> Value:
        needs = self.follower.needs.get(node)
        new = self._as(node.ins[index], needs[index] if needs else None, At(scope, node.source))
        is_test = node.name == "predicate" and node.control and node.control.name == "while"
        if is_test and node.ins[0] in self.function.unsteady:
            # On data that nothing uses, a loop might never end.
            return self.out.apply(jnp.logical_and, At(scope, node.source), new, self.piece.is_used)
        return new

    def op(self, node: Node, scope: Scope) -> None:
        if node.name == "output":
            return
        if isinstance(note := node.params.get("note"), InStages) and note.axis in self.out.unchecked:
            self.env[node.outs[0]] = self.operand(node, 0, scope)
            return
        needs = self.follower.needs.get(node, (None,) * len(node.ins))
        states = (*needs, *map(self.follower.states.get, node.outs))
        self.env.update(zip(node.outs, self._written(node, states, scope), strict=True))

    def _written(self, node: Node, states: Sequence[State], scope: Scope) -> Sequence[Value]:
        at, rule = At(scope, node.source), self.follower.rule(node)
        ins = [self._as(value, state, at) for value, state in zip(node.ins, states, strict=False)]
        if node in self.function.stencils:
            outer, self.out.unchecked = self.out.unchecked, self.out.unchecked | node.outs[0].manual
            new, self.out.unchecked = (
                PieceCopier(self.out, self.function.stencils[node], self.piece).run(ins, at),
                outer,
            )
            return new
        shapes = [self.share.shape(v.shape, state) for v, state in zip(node.outs, states[len(ins) :], strict=True)]
        if counts_rows(node, states):
            fn = functools.partial(_by_position, node, shapes[0], states[-1], self.share.rows)
            with node.context.manager:
                jaxpr = traced(fn, [self.piece.positions, *ins])
            return self.out.inline(jaxpr, [self.piece.positions, *ins], at)
        sums = not all(isinstance(state, Rows) for state in states[len(ins) :])
        if (routine := node.params.get("routine")) and (i := routine.switch) is not None:
            ins[i] = self.out.apply(_switched, at, ins[i], self.piece.real, self.piece.is_used, rows=states[i])
        # A ragged product and a kernel like it leave out the rows of no group themselves.
        elif sums and self.share.padded and node.name != "ragged_dot_general" and not (rule and rule.summed):
            ins = [
                self.out.apply(_masked, at, x, self.piece.real, rows=rows) if isinstance(rows, Rows) else x
                for x, rows in zip(ins, states, strict=False)
            ]
        params = self.follower.params(node, states)
        if self.function.unsteady.isdisjoint(node.ins) or not _may_hang(node):
            return self._bound(node, ins, scope, shapes, params)
        return self._if_used(node, ins, at, shapes, params)

    def _bound(self, node: Node, ins: Sequence[Value], scope: Scope, shapes: Any, params: Any) -> tuple[Value, ...]:
        pairs = zip(node.outs, shapes, strict=True)
        outs = tuple(computed(v, scope, shape=shape, manual=v.manual | self.out.unchecked) for v, shape in pairs)
        fields = node.source, node.primitive, params, node.context, node.has_effects
        if node.has_effects:
            return self.out.write(Node(node.name, tuple(ins), outs, scope, *fields), node).outs
        # Repeats are merged, as are a forward pass and the same pass within a backward one.
        outer, self.out.unchecked = self.out.unchecked, outs[0].manual
        new, self.out.unchecked = self.out.op(Node(node.name, tuple(ins), (), scope, *fields), outs), outer
        self.out.stands_for(new[0].producer, node)  # type: ignore[arg-type]
        return new

    def _if_used(self, node: Node, ins: Sequence[Value], at: At, shapes: Any, params: Any) -> list[Value]:
        outer, out = at.scope, self.out
        idle, busy = (Scope(outer, outer.trips, False, outer.counted) for _ in range(2))
        branch = OpenControl(out, "cond", at, (idle, busy))
        branch.link("predicate", [out.apply(jnp.int32, at, self.piece.is_used)], None, outer)
        results = self._bound(
            node, [branch.link("enter", [x], computed(x, busy), busy) for x in ins], busy, shapes, params
        )
        blanks = [out.apply(_full, at._replace(scope=idle), shape=y.shape, dtype=y.dtype) for y in results]
        outs = [
            branch.link("exit", pair, computed(pair[1], outer), outer) for pair in zip(blanks, results, strict=True)
        ]
        branch.close(platforms=None)
        return outs

    def control(self, node: Node, scope: Scope, length: int | None = None) -> None:
        if rows := self.follower.maps.get(node.control):  # type: ignore[arg-type]
            (length,) = self.share.shape((node.params["length"],), rows)
        super().control(node, scope, length)


def holds_a_loop(params: Mapping[str, Any]) -> bool:
    """Whether an op's own function has a loop whose trips depend on data."""
    eqns = (eqn for jaxpr in jaxprs_in_params(params) for eqn in jaxpr.eqns)
    return any(eqn.primitive.name == "while" or holds_a_loop(eqn.params) for eqn in eqns)


def _may_hang(node: Node) -> bool:
    """Whether arbitrary numbers could hang the op, or make it fail."""
    return node.traits.opaque or node.name in ("random_gamma", "random_poisson") or holds_a_loop(node.params)


def _full(shape: Shape, dtype: Any) -> Array:
    return blocks.full(shape, 0, dtype)


def _kept(condition: Array, x: Array) -> Array:
    return blocks.select(condition, x, 0)


def _counted(size: int) -> Array:
    return lax.iota(jnp.int32, size)


def _in_three(x: Array, rows: Rows, count: int) -> Array:
    outer = x.shape[rows.dim] // (count * rows.inner)
    return x.reshape(*x.shape[: rows.dim], outer, count, rows.inner, *x.shape[rows.dim + 1 :])


def _taken(x: Array, positions: Array, rows: Rows, count: int) -> Array:
    whole, dim = _in_three(x, rows, count), rows.dim + 1
    part = (
        blocks.window_dim(whole, dim, positions[0], 1)
        if len(positions) == 1
        else whole.take(positions, dim, mode="clip")
    )
    return part.reshape(Share(count, len(positions)).shape(x.shape, rows))


def _along(vector: Array, rows: Rows, size: int) -> Array:
    """For a vector with an entry for each row of a piece, that of each position of a dim of this size."""
    outer = size // (len(vector) * rows.inner)
    return lax.broadcast_in_dim(vector, (outer, len(vector), rows.inner), (1,)).reshape(size)


def _masked(x: Array, real: Array, rows: Rows, fill: int = 0) -> Array:
    return blocks.select(blocks.along(_along(real, rows, x.shape[rows.dim]), rows.dim, x.ndim), x, fill)


def _switched(x: Array, real: Array, is_used: Array, rows: State) -> Array:
    return _masked(x, real & is_used, rows, -1) if isinstance(rows, Rows) else blocks.select(is_used, x, -1)


def _by_position(node: Node, shape: Shape, rows: Any, count: int, positions: Array, *key: Array) -> list[Array]:
    def along(dim: int) -> Array:
        at = blocks.indices(shape[dim], ())
        if dim != rows.dim:
            return at
        before = at // (len(positions) * rows.inner) * count + _along(positions, rows, shape[dim])
        return before * rows.inner + at % rows.inner

    if key:
        return bits_at(node, key[0], shape, along)
    return [lax.broadcast_in_dim(along(rows.dim).astype(node.outs[0].dtype), shape, (rows.dim,))]
