"""Follows the rows of a batch through a graph, to show that a function can run on some of them at a time.

Each value then has rows, is a sum over them, or is the same for all. An op that is not known to treat each row by
itself is taken to mix them.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jdist._ir.factors import rule_of
from jdist._ir.graph import Control, Graph, Node, Value
from jdist._layout.grid import Shape
from jdist._reshard.blocks import replaced
from jdist._rules import rule_for
from jdist._rules.rule import Rule

SUM = "sum"
_CROSSINGS = ("to_local", "from_local")


class Rows(NamedTuple):
    """The dim that holds the rows. It is seen as `(outer, rows, inner)`, since a reshape may merge them with others."""

    dim: int
    inner: int = 1

    def shifted(self, by: int) -> "Rows":
        return self._replace(dim=self.dim + by)


State = Rows | str | None  # The string is SUM, of which each piece has a term. With None, all pieces have the value.


class Share(NamedTuple):
    """A piece has `size` of `rows` rows. If it is `padded`, some of those stand for no row."""

    rows: int
    size: int
    padded: bool = False

    def shape(self, shape: Shape, state: State) -> Shape:
        if not isinstance(state, Rows):
            return shape
        return replaced(shape, state.dim, shape[state.dim] // self.rows * self.size)


class MixedRowsError(Exception):
    """The function does not treat each row by itself, or cannot be shown to."""

    def __init__(self, node: Node, what: str) -> None:
        super().__init__(f"{what}, in {node.name}" + f" at {node.line}" * bool(node.line))


def rule_at(node: Node) -> Rule | None:
    """As `rule_of`, and for ops with no operands too."""
    if node.ins or not node.primitive or node.control:
        return rule_of(node)
    with node.context.manager if node.context else contextlib.nullcontext():
        return rule_for(node)


def only_adds(graph: Graph, carry: Node) -> bool:
    """Whether a loop does nothing with a carry but add to it."""
    value = carry.outs[0]
    while len(uses := graph.uses(value)) == 1 and _adds_to(uses[0][0], value):
        value = uses[0][0].outs[0]
    return uses == [(carry, 1)] and value is not carry.outs[0] and value.shape == carry.outs[0].shape


def _adds_to(node: Node, value: Value) -> bool:
    """A carry that starts as a Python number is also cast to its own dtype."""
    return node.name in ("add", "add_any") or (
        node.name == "convert_element_type" and node.outs[0].dtype == value.dtype
    )


class Follower:
    """Follows rows through `nodes`, which are in the order of the graph.

    Args:
        skips: whether an op is to be passed over, so that nothing is known of its results.
        grouped: whether the rows are sorted into groups, as a ragged product wants them, and each piece has the
            sizes of its own.
        op: how the terms of the pieces combine.
    """

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        share: Share,
        *,
        skips: Callable[[Node], bool] = lambda node: False,
        grouped: bool = False,
        op: str = "sum",
    ) -> None:
        self.graph, self.nodes, self.share = graph, nodes, share
        self._skips, self._grouped, self._op = skips, grouped, op
        self._inside = set(nodes)
        self._rules: dict[Node, Rule | None] = {}
        self.states: dict[Value, State] = {}
        self.needs: dict[Node, tuple[State, ...]] = {}  # The state in which a node reads each operand.
        self.maps: dict[Control, Rows] = {}  # The scans that take the rows one by one.

    def rule(self, node: Node) -> Rule | None:
        if node not in self._rules:
            self._rules[node] = None if node.has_effects else rule_at(node)
        return self._rules[node]

    def follow(
        self, seeds: Mapping[Value, Rows], wanted: Mapping[Value, Rows], may_have_rows: Callable[[Value], bool]
    ) -> list[tuple[Value, Rows]]:
        """Finds the states, and returns what meets the rows with a different entry for each, and does not have them.

        Rows begin at `seeds`; and wherever that mixes none, at what meets them and `may_have_rows`.
        """
        seeds, tried = dict(seeds), set[Value]()
        self._settle(seeds)
        while True:
            origins = self._origins(wanted)
            new = {value: rows for value, rows in origins if value not in tried and may_have_rows(value)}
            if not new:
                return origins
            tried.update(new)
            if self._settles(seeds | new):
                seeds |= new
                continue
            for value, rows in new.items():
                seeds |= {value: rows} if len(new) > 1 and self._settles(seeds | {value: rows}) else {}
            self._settle(seeds)

    def _settles(self, seeds: Mapping[Value, Rows]) -> bool:
        try:
            self._settle(seeds)
        except MixedRowsError:
            return False
        return True

    def _settle(self, seeds: Mapping[Value, Rows]) -> None:
        self.states, self.needs, self.maps = dict(seeds), {}, {}
        # A loop's carry may take up the rows only on a later trip.
        known, repeats = -1, any(node.is_link for node in self.nodes)
        while known != len(self.states) + len(self.maps) and (known < 0 or repeats):
            known = len(self.states) + len(self.maps)
            for node in self.nodes:
                if not self._skips(node) and (found := self._step(node)):
                    self.needs[node] = found[: len(node.ins)]
                    self._agree(node, found)

    def _agree(self, node: Node, found: Sequence[State]) -> None:
        for value, state in zip(node.ins + node.outs, found, strict=True):
            if self.states.get(value, state) != state:
                raise MixedRowsError(_maker(node.ins[-1]) or node if node.is_link else node, "mixes rows")
        self.states.update(pair for pair in zip(node.outs, found[len(node.ins) :], strict=True) if pair[1])

    def _step(self, node: Node) -> tuple[State, ...] | None:
        """The states of the operands and results, if any has one."""
        given = [self.states.get(value) for value in node.ins + node.outs]
        if node.name == "xs" and isinstance(rows := given[0], Rows) and not rows.dim and not self.share.padded:
            self.maps.setdefault(node.control, rows)  # type: ignore[arg-type]
        if node.is_link and node.control in self.maps:
            return self._mapped(node, self.maps[node.control])
        for slot, rows in enumerate(given):
            if isinstance(rows, Rows):
                if found := self.spread(node, slot, rows):
                    return found
                known = self.rule(node) or node.control
                raise MixedRowsError(node, "mixes rows" if known else "runs an op that has no rule")
        terms = {i for i in range(len(node.ins)) if given[i]}
        return self._linear(node, terms) if terms else None

    def _mapped(self, link: Node, rows: Rows) -> tuple[State, ...]:
        if link.name == "carry" and not only_adds(self.graph, link):
            raise MixedRowsError(link, "carries a value from row to row")
        return {"xs": (rows, None), "ys": (None, rows), "carry": (SUM, None, None, SUM)}[link.name]

    def _linear(self, node: Node, terms: set[int]) -> tuple[State, ...]:
        rule, everything = self.rule(node), (tuple(range(len(node.ins))),)
        groups: Sequence[Sequence[int]]
        if self._op != "sum":
            groups = everything if node.traits.view or (rule and rule.reduced and rule.op == self._op) else ()
        elif node.name == "convert_element_type":
            groups = everything if jnp.issubdtype(node.outs[0].dtype, jnp.inexact) else ()
        elif node.name in _CROSSINGS:
            groups = everything if node.params["crossing"].layout.op == "sum" else ()
        else:
            groups = () if not rule else everything if not node.primitive or node.name == "pvary" else rule.linear
        for group in groups:
            if terms <= set(group):
                return *(SUM if i in group else None for i in range(len(node.ins))), *[SUM] * len(node.outs)
        raise MixedRowsError(node, "uses a sum over all rows")

    def spread(self, node: Node, slot: int, rows: Rows) -> tuple[State, ...] | None:
        """The states of all operands and results, given the rows of one. None if the op cannot run on some rows."""
        values, rule = node.ins + node.outs, self.rule(node)
        if node.name == "reshape":
            return self._reshaped(node, slot, rows)
        factor = rule and (rule.operands + rule.results)[slot][rows.dim]
        if (
            not rule
            or factor is None
            or not self._is_alike_for_all_rows(node, rule, factor, values[slot].shape[rows.dim])
        ):
            return None
        found: list[State] = [
            Rows(dims.index(factor), rows.inner) if factor in dims else None for dims in rule.operands + rule.results
        ]
        sizes = {v.shape[state.dim] for v, state in zip(values, found, strict=True) if isinstance(state, Rows)}
        is_even = all(size % (self.share.rows * rows.inner) == 0 for size in sizes)
        if not is_even or (len(sizes) > 1 and node.name not in _CROSSINGS):
            return None
        lacking = [i for i in range(len(node.outs)) if not found[len(node.ins) + i]]
        if lacking and self._tests_examples(node):
            return tuple(found)
        if lacking and not self._sums(node, rule, factor, lacking):
            return None
        for i in lacking:
            found[len(node.ins) + i] = SUM
        if lacking and rule.accumulator is not None:
            found[rule.accumulator] = SUM
        return tuple(found) if self.params(node, found) is not None else None

    def _is_alike_for_all_rows(self, node: Node, rule: Rule, factor: Any, size: int) -> bool:
        """A rule may shard a factor by working out where its block lies, which a piece does not know."""
        if factor == "group" or node.name == "custom_partitioning":
            return False
        if node.traits.in_place and factor not in rule.operands[node.traits.in_place]:
            return False
        if node.name == "ragged_dot_general":
            (ragged,) = node.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions
            return self._grouped or rule.operands[0][ragged] != factor
        # Windows may happen to lie within each half, and yet reach from row to row.
        return bool(rule.resized or not rule.cost or not any(rule.cost(factor, k) for k in (2, max(size, 2))))

    def _sums(self, node: Node, rule: Rule, factor: Any, results: list[int]) -> bool:
        if rule.op != self._op or node.traits.selects or (factor not in rule.reduced and set(results) - {*rule.summed}):
            return False
        # Padding is masked where it enters a sum, which is out of reach in an op that holds a function.
        return not (self.share.padded and rule.summed) or self._grouped or node.name == "routine"

    def _tests_examples(self, node: Node) -> bool:
        """Whether it asks if a loop that `vmap` made goes on for any example. The others keep their values."""
        users = [user for value in node.outs for user, _ in self.graph.uses(value)]
        if node.name != "reduce_or" or [user.name for user in users] != ["predicate"]:
            return False
        return any(loop.control is users[0].control and loop.params.get("vmapped") for loop in self.nodes)

    def _reshaped(self, node: Node, slot: int, rows: Rows) -> tuple[State, ...] | None:
        order = list(node.params["dimensions"] or range(node.ins[0].ndim))
        shapes = [node.ins[0].shape[d] for d in order], node.outs[0].shape
        stride = rows.inner * math.prod(shapes[slot][(rows.dim if slot else order.index(rows.dim)) + 1 :])
        for dim, size in enumerate(other := shapes[1 - slot]):
            inner, left = divmod(stride, math.prod(other[dim + 1 :]) or 1)
            if inner and not left and size % (inner * self.share.rows) == 0:
                return (Rows(order[dim], inner), rows) if slot else (rows, Rows(dim, inner))
        return None

    def params(self, node: Node, states: Sequence[State]) -> Mapping[str, Any] | None:
        """Those of the same op on a piece, if it can run on one."""
        values, rule, params = node.ins + node.outs, self.rule(node), node.params
        shapes = [self.share.shape(value.shape, state) for value, state in zip(values, states, strict=True)]
        slot, rows = next(((i, s) for i, s in enumerate(states) if isinstance(s, Rows)), (0, None))
        if rows is None:
            return params
        if rule and rule.resized:
            operands = [jax.ShapeDtypeStruct(shape, v.dtype) for shape, v in zip(shapes, node.ins, strict=False)]
            with node.context.manager:
                return rule.resized((rule.operands + rule.results)[slot][rows.dim], operands)
        if node.name in _CROSSINGS:
            return {**params, "crossing": params["crossing"]._replace(shape=shapes[node.name == "from_local"])}
        if node.name in ("broadcast_in_dim", "iota", "empty", "reshape"):
            return {**params, "new_sizes" if node.name == "reshape" else "shape": shapes[-1]}
        for name in {"slice_sizes", "limit_indices"} & set(params):
            if not slot and params[name][rows.dim] == values[0].shape[rows.dim]:
                return {**params, name: replaced(params[name], rows.dim, shapes[0][rows.dim])}
        return params

    def made_from(self, value: Value, rows: Rows) -> tuple[State, ...] | None:
        """For a value that does not come of the rows, how the op that makes it can make a piece of it."""
        node = value.producer
        if node not in self._inside or node.name in ("carry", "stencil") or self._skips(node):
            return None
        found = self.spread(node, len(node.ins) + node.outs.index(value), rows)
        return found if found and SUM not in found else None

    def _origins(self, wanted: Mapping[Value, Rows]) -> list[tuple[Value, Rows]]:
        read = (pair for node, needs in self.needs.items() for pair in zip(node.ins, needs, strict=True))
        pending, seen, origins = [*wanted.items(), *read], set(), []
        for value, rows in pending:
            if not isinstance(rows, Rows) or value in self.states or (value, rows) in seen:
                continue
            seen.add((value, rows))
            node, found = value.producer, self.made_from(value, rows)
            if node in self._inside and node.name == "ys" and not rows.dim:
                pending += [(link.ins[0], rows) for link in self.graph.links(node.control, "xs")]
            if not node or not found or counts_rows(node, found):
                origins.append((value, rows))
            else:
                pending += zip(node.ins, found, strict=False)
        return origins


def _maker(value: Value) -> Node | None:
    node = value.producer
    return _maker(node.ins[0]) if node and node.traits.identity else node


def counts_rows(node: Node, states: Sequence[State]) -> bool:
    """Whether an op gives each row a value by its position."""
    rows = states[-1]
    if not isinstance(rows, Rows) or any(states[: len(node.ins)]):
        return False
    return node.traits.draws or (node.name == "iota" and node.params["dimension"] == rows.dim)


def reached(nodes: Sequence[Node], sources: Iterable[Value]) -> set[Value]:
    """`sources`, and all that depends on them."""
    found, known = set(sources), -1
    while known != len(found):
        known = len(found)
        for node in nodes:
            if not found.isdisjoint(node.ins):
                found.update(node.outs)
    return found
