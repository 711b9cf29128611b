"""Which ops can run on a tile of a factor, and what they then are."""

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jdist._compat import opened
from jdist._ir.factors import rule_of
from jdist._ir.graph import DEVICE, Node, Value, key_of
from jdist._ir.ops import named_axes
from jdist._layout.grid import Grid, Shape
from jdist._reshard.blocks import replaced
from jdist._rewrite.writer import traced
from jdist._rules import rule_for
from jdist._rules.rule import PARTIAL_OTHER, Option, Rule, Site

_AXIS = "tile"


class Cut(NamedTuple):
    """A dim is seen as `lanes` runs of `rows` rows, and a tile has the same `step` rows of each run.

    With a lane for each device that shards the dim, a tile is a part of each device's own block, and no data moves.
    Dims of other sizes, as after a reshape, are cut in proportion.
    """

    lanes: int
    rows: int
    step: int
    loops: bool = True  # Otherwise the tiles are written one after the other.

    def cuts(self, size: int) -> bool:
        return size % self.lanes == 0 and size // self.lanes * self.step % self.rows == 0

    def scaled(self, size: int, rows: int) -> int:
        """What `rows` rows are, in each lane of a dim of this size."""
        return size // self.lanes * rows // self.rows

    def shape(self, value: Value, dim: int, rows: int) -> Shape:
        return value.shape if dim < 0 else replaced(value.shape, dim, self.lanes * self.scaled(value.shape[dim], rows))

    def locate(self, start: Array, rows: int, positions: Array, size: int) -> Array:
        """Where `positions` lie in the tile of `rows` rows that begins at `start` in each lane; -1 outside it."""
        lane, row = jnp.divmod(positions, size // self.lanes)
        row, length = row - start.astype(row.dtype), self.scaled(size, rows)
        return jnp.where((row >= 0) & (row < length), lane * length + row, -1)

    @property
    def sizes(self) -> list[int]:
        """The rows of a tile, and of the shorter one that is left over."""
        return [rows for rows in (self.step, self.rows % self.step) if rows]


class Lowered(NamedTuple):
    jaxpr: Any  # Of the operands, and last the tile's start.
    is_same: bool  # Whether the op with its own params gives the same.


class Resizer:
    def __init__(self, cut: Cut) -> None:
        self.cut = cut
        self._lowered: dict[Any, Any] = {}
        self.rule = functools.cache(tiling_rule)

    def option(self, node: Node, slot: int, dim: int) -> Option | None:
        """How `node` runs on tiles of one dim of an operand or a result, if it can."""
        rule = self.rule(node)
        option = next((o for o in rule.shardings if (o.ins + o.outs)[slot] == dim), None) if rule else None
        return option if rule and option and self._runs(node, rule, option) else None

    def _runs(self, node: Node, rule: Rule, option: Option) -> bool:
        sizes = {v.shape[d] for v, d in zip(node.ins + node.outs, option.ins + option.outs, strict=True) if d >= 0}
        if not all(map(self.cut.cuts, sizes)) or (option.factor in rule.reduced and rule.op is None):
            return False
        if PARTIAL_OTHER in option.ins and rule.op == "prod":
            return False
        if node.name == "reshape" or not node.primitive:
            return True
        if rule.resized:
            return all(self.params(node, option, rows) is not None for rows in self.cut.sizes)
        if len(sizes) > 1 or (rule.cost and rule.cost(option.factor, 2)):
            return False
        return not rule.lower or is_positional(node) or self._lowers(node, option)

    def _lowers(self, node: Node, option: Option) -> bool:
        return all(self.lowered(node, option, rows) for rows in self.cut.sizes)

    def _operands(self, node: Node, option: Option, rows: int) -> list[jax.ShapeDtypeStruct]:
        pairs = zip(node.ins, option.ins, strict=True)
        return [jax.ShapeDtypeStruct(self.cut.shape(v, d, rows), v.dtype) for v, d in pairs]

    def shapes(self, node: Node, option: Option, rows: int) -> list[Shape]:
        return [self.cut.shape(v, d, rows) for v, d in zip(node.outs, option.outs, strict=True)]

    def params(self, node: Node, option: Option, rows: int) -> Any:
        """Of the same op on a tile. None if the op's lowering must be spelled out."""
        rule = self.rule(node)
        assert rule
        if node.name == "reshape":
            return {**node.params, "new_sizes": self.shapes(node, option, rows)[0]}
        if rule.resized:
            with settings_of(node):
                return rule.resized(option.factor, self._operands(node, option, rows))
        if is_positional(node):
            return None
        return None if rule.lower and not self.lowered(node, option, rows).is_same else node.params  # type: ignore[union-attr]

    def lowered(self, node: Node, option: Option, rows: int) -> Lowered | None:
        """The op's lowering for a sharded factor, if that is the same on every device and sends nothing."""
        types, shapes = self._operands(node, option, rows), self.shapes(node, option, rows)
        known = tuple(key_of(v.constant) for v in node.ins)
        key = (
            node.primitive,
            key_of(dict(node.params)),
            node.context,
            option,
            tuple(types),
            tuple(shapes),
            known,
            rows,
            tuple(v.shape for v in node.ins + node.outs),
        )
        if key not in self._lowered:
            self._lowered[key] = self._trace(node, option, rows, types, shapes)
        return self._lowered[key]

    def _trace(
        self, node: Node, option: Option, rows: int, types: Sequence[Any], shapes: list[Shape]
    ) -> Lowered | None:
        sharded, grid = {option.factor: (_AXIS,)}, Grid((_AXIS,), (2,))

        def trace(emit: Any) -> Any:
            def fn(*operands: Any) -> Any:
                locate = functools.partial(self.cut.locate, operands[-1], rows)
                return emit(
                    Site(node.primitive, node.params, list(operands[:-1]), shapes, sharded, grid, locate=locate)
                )

            try:
                with settings_of(node):
                    closed = traced(fn, [*types, jax.ShapeDtypeStruct((), "int32")], axis_env=[(_AXIS, 2)])
            except (TypeError, ValueError):
                # JAX's check of the shapes: the op counts on sizes that a tile does not have.
                return None
            return closed if [aval.shape for aval in closed.out_avals] == shapes else None

        closed = trace(self.rule(node).lower)  # type: ignore[union-attr]
        if closed is None or closed.effects or _names_an_axis(opened(closed)[0]):
            return None
        jaxpr = opened(closed)[0]
        binds = sum(eqn.primitive is node.primitive for eqn in jaxpr.eqns)
        is_placed = any(var is jaxpr.invars[-1] for eqn in jaxpr.eqns for var in eqn.invars)
        return Lowered(closed, binds == 1 and not is_placed and trace(Site.bind) is not None)


class HopefulResizer(Resizer):
    """For estimates: an op whose lowering ran on tiles of one size is taken to run on any. `known` has the verdicts."""

    def __init__(self, cut: Cut, known: dict[Hashable, bool]) -> None:
        super().__init__(cut)
        self._known = known

    def _lowers(self, node: Node, option: Option) -> bool:
        key = node.primitive, key_of(dict(node.params)), option
        if not self._known.get(key):
            self._known[key] = super()._lowers(node, option)
        return self._known[key]


def is_positional(node: Node) -> bool:
    """Such an op is written anew for each tile, from the tile's positions."""
    return node.name == "iota" or node.traits.draws


def settings_of(node: Node) -> Any:
    return node.context.manager if node.context else contextlib.nullcontext()


def _names_an_axis(jaxpr: Any) -> bool:
    return any(
        named_axes(eqn.primitive.name, eqn.params)
        or any(map(_names_an_axis, jax.extend.core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def tiling_rule(node: Node) -> Rule | None:
    """Local code sees whole blocks, and effects whole arrays."""
    values = node.ins + node.outs
    if node.has_effects or node.traits.collective or any(v.manual or not v.nbytes for v in values):
        return None
    if any(v.memory != DEVICE for v in values) and not (node.is_link or node.name == "to_memory"):
        return None
    if node.name == "to_memory" and node.ins[0].producer and node.ins[0].producer.name == "input":
        return None
    if node.ins or not node.primitive:
        return rule_of(node)
    with settings_of(node):
        return rule_for(node)
