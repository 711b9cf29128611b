"""Says in words what each step of a recipe does, at which source lines, and what it saves and costs."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jdist._ir.factors import sources
from jdist._ir.graph import Graph, Node
from jdist._layout.layout import Layout, dtype_name
from jdist._rewrite.passes import Passes, Reach
from jdist._rewrite.resize import Resizer
from jdist._rewrite.steps import Nest, Offload, Park, Recompute, Stage, Step, Tile
from jdist._rewrite.units import Units
from jdist._rewrite.writer import Labelled
from jdist._rules import rule_for

_MOST_NAMES = 4


class Rewrite(NamedTuple):
    """One thing that the planner did to a function.

    Attributes:
        kind: "tile", "recompute", "nest", "offload", "park" or "stage".
        sources: the user's lines that it acts on.
        seconds: what it adds to the predicted time, after the rewrites before it.
        saved: the bytes that it takes off the peak.
    """

    kind: str
    text: str
    sources: tuple[str, ...]
    seconds: float
    saved: int


def summary(recipe: Sequence[Step]) -> str:
    """As in `8 tiles, recompute`."""
    return ", ".join(map(_summary, recipe))


def _summary(step: Step) -> str:
    if isinstance(step, Stage):
        return f"stages on {', '.join(step.axes)}"
    return f"{step.count} tiles" if isinstance(step, Tile) else type(step).__name__.lower()


def described(step: Step, source: Labelled, inputs: Sequence[Layout]) -> tuple[str, tuple[str, ...]]:
    """What `step` does to `source`, whose inputs are placed so; and where."""
    if isinstance(step, Tile):
        return _tile(step, source, inputs)
    if isinstance(step, Nest):
        scan = max(source.nodes(step.op), key=lambda node: node.params["length"])
        text = (
            f"keeps the state of a scan of {scan.params['length']:,} trips once in {step.run:,}, and runs those again"
        )
        return text, (scan.line,)
    if isinstance(step, Park):
        return f"keeps {_count(len(step.arguments), 'array')} of the arguments on the host", ()
    nodes = [node for node in source.graph.nodes if source.labels.get(node) in step.ops]
    lines = tuple(line for line in dict.fromkeys(node.line for node in nodes) if line)
    if isinstance(step, Stage):
        stages, count = source.graph.grid.size(step.axes), step.micro_batches
        text = f"runs {_count(len(step.ops), 'scan')} in {stages:,} stages on {', '.join(step.axes)}"
        return text + f", with {count:,} micro-batches" * (count > 1), lines
    where = _listed(found[1] for line in lines if (found := re.search(r"\((.*)\)$", line)))
    if isinstance(step, Offload):
        return f"offloads {_count(len(step.ops), 'residual')} of {where} to the host", lines
    assert isinstance(step, Recompute)
    heavy = {source.labels[node] for node in nodes if _is_heavy(node, source.graph)}
    what = f"{_count(len(heavy), 'heavy op')} and {_count(len(step.ops) - len(heavy), 'cheap one')}"
    return f"recomputes {what if heavy else 'cheap ops'} of {where}", lines


def _tile(step: Tile, source: Labelled, inputs: Sequence[Layout]) -> tuple[str, tuple[str, ...]]:
    graph, seeds = source.graph, step.seeds(source)
    anchor, cut = seeds[0][0], step.cut(seeds[0][0].shape[step.dim])
    count, lines = -(-cut.rows // cut.step), (anchor.producer.line,)  # type: ignore[union-attr]
    units, resizer = Units(graph, anchor.scope), Resizer(step.first_cut(anchor.shape[step.dim]))
    passes = Passes(Reach.of(units, resizer, [seed for seed in seeds if seed[0].scope is anchor.scope]), step.share)
    times = f", in {len(passes.loops)} passes" * (len(passes.loops) > 1)
    placed = {node.outs[0]: layout for node, layout in zip(graph.inputs, inputs, strict=True)}
    is_whole_pass = anchor.scope is graph.root and (not step.share or anchor.producer.name == "ys")  # type: ignore[union-attr]
    reads = (pair for node, its in passes.options.items() for pair in zip(node.ins, its.ins, strict=True))
    sliced = [(value, dim) for value, dim in reads if dim >= 0 > passes.state(value) and is_whole_pass]
    for x, dim in (found for pair in sliced for found in sources(*pair, placed.__contains__)):
        if x in placed and dim == 0 and (cut.cuts(x.shape[0]) or x.shape[0] == anchor.shape[step.dim]):
            block = placed[x].block(cut.shape(x, 0, cut.step), graph.grid)
            return f"{count:,} micro-batches of {' × '.join(map(str, block))} on a device{times}", lines
    return f"{count:,} tiles along dim {step.dim} of {dtype_name(anchor.dtype)}{list(anchor.shape)}{times}", lines


def _is_heavy(unit: Node, graph: Graph) -> bool:
    rules = (rule_for(node) for node in graph.nested(unit) if node.primitive and not node.control)
    return any(rule and rule.flops for rule in rules)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _listed(names: Iterable[str]) -> str:
    found = [name.rsplit(".", 1)[-1] for name in dict.fromkeys(names) if "<lambda>" not in name] or ["the function"]
    *first, last = found if len(found) <= _MOST_NAMES else [*found[: _MOST_NAMES - 1], "others"]
    return f"{', '.join(first)} and {last}" if first else last
