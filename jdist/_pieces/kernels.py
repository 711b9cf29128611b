"""Checks the rule that a user gave a function against the ops of that function."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

from jdist._identity import Same
from jdist._ir.graph import Node
from jdist._layout.grid import AnyMesh
from jdist._pieces.piece import Body, body_of
from jdist._pieces.promises import check_blocks, check_numbers
from jdist._pieces.rows import SUM, MixedRowsError, Rows, rule_at
from jdist._rules.kernel import Kernel, resized
from jdist._rules.rule import Factor, sizes_of


class RuleChecker:
    """It serves a kernel and the kernels of its derivatives, each of which is checked by itself."""

    def __init__(self, mesh: AnyMesh, where: str) -> None:
        self._mesh, self._where = mesh, where

    def admits(self, kernel: Kernel, jaxpr: Any, factor: Factor, count: int) -> bool:
        if doubt := self._doubt(kernel, jaxpr, factor, count):
            warnings.warn(
                f"{self._where} cannot shard {factor!r}, since {kernel.name} {doubt}. Name that dim with '_', or move "
                "that op out of the function; or if blocks give blocks all the same, give check=False.",
                stacklevel=1,
            )
        return not doubt

    def is_better_inlined(self, kernel: Kernel, operands: Sequence[Any]) -> bool:
        """Whether the rule is in doubt while all the ops have their own, by which the planner can place them."""
        jaxpr = kernel.trace(*operands)
        if any(map(_is_opaque, self._body(kernel, jaxpr).nodes)):
            return False
        counts = {factor: math.gcd(*sizes_of(factor, operands, kernel.operands)) for factor in kernel.factors}
        return any(self._doubt(kernel, jaxpr, factor, count) for factor, count in counts.items())

    def _body(self, kernel: Kernel, jaxpr: Any) -> Body:
        return kernel.once(("body", Same(jaxpr)), lambda: body_of(jaxpr, self._mesh)[0])

    def _doubt(self, kernel: Kernel, jaxpr: Any, factor: Factor, count: int) -> MixedRowsError | None:
        # The dim of a `vmap` is mapped by JAX.
        if count < 2 or str(factor).startswith("vmap "):
            return None
        body = self._body(kernel, jaxpr)

        def rows(value: Any, factors: Any) -> Rows | None:
            return Rows(dim := factors.index(factor), value.shape[dim] // count) if factor in factors else None

        operands = list(map(rows, body.inputs, kernel.operands))
        results = [state or SUM for state in map(rows, body.outputs, kernel.results)]
        try:
            for node in (node for node in body.nodes if node.traits.callback):
                raise MixedRowsError(node, "has an effect, which must happen once")
            check_blocks(body, operands, results, count, functools.cache(_is_opaque), kernel.op)
            if other := _at_another_size(kernel, jaxpr, factor):
                check_numbers(body.graph, self._body(kernel, other).graph)
        except MixedRowsError as error:
            return error
        return None


def _is_opaque(node: Node) -> bool:
    return bool(node.primitive) and not node.control and not node.traits.callback and not rule_at(node)


def _at_another_size(kernel: Kernel, jaxpr: Any, factor: Factor) -> Any:
    try:
        return kernel.trace(*resized(jaxpr.in_avals, kernel.operands, {factor: lambda n: 2 * n}))
    except Exception:
        # Kernels refuse shapes that their tiles do not fit, each with an error of its own.
        return None
