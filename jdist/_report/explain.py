"""`explain`: what a function communicates, takes and holds, with nothing run."""

import functools
import inspect
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jdist._array.pytree_node import is_stored
from jdist._fit.notes import Rewrite
from jdist._layout.grid import Axes
from jdist._report import measure
from jdist._report.chart import chart
from jdist._report.memory import memory_of
from jdist._report.schedules import PipelineSchedule, notes_of, remarks
from jdist._report.summary import summary
from jdist._report.timeline import Timeline
from jdist._report.timing import timing
from jdist._report.trace_events import trace_events
from jdist._report.units import amount, duration
from jdist._report.waste import waste_warnings
from jdist._reshard.collective import Collective
from jdist._reshard.table import TextTable
from jdist._runtime.program import Program
from jdist._runtime.spmdize import Spmdized, spmdize
from jdist._solve.fallbacks import fallbacks

# A trace shows this many trips of a loop one by one, and sums the rest.
_TRACED_TRIPS = 3


class Fallback(str):
    """The name of an op that has no rule, and so runs on gathered operands. `source` is the user's line."""

    source: str


class Total(NamedTuple):
    """Of all the collectives over some axes."""

    bytes: int = 0
    seconds: float = 0.0
    hidden_seconds: float = 0.0


class Report:
    """What one call does on the busiest device. Print it for a summary; a notebook also draws its timeline.

    Bytes are read from the per-device program. Seconds and memory are predicted, for `hardware`.

    Attributes:
        collectives: each `Collective`, in program order.
        bytes: what a device receives in all of them.
        host_copies: to and from the host's memory, with the same fields but for `axes`.
        fallbacks: the ops that have no rule, and so run on gathered operands.
        seconds: the time of the call.
        compute_seconds: the part of it spent on arithmetic and memory traffic.
        exposed_seconds: the part spent waiting for collectives and host copies.
        hidden_seconds: the time of those that run beside arithmetic, and so add nothing.
        flops: of the products and other heavy ops, recomputation and padding included.
        memory: `(arguments, results, temporaries)`, with `.peak`, `.capacity`, `.fits`, `.donated` and `.live`.
        rewrites: what was recomputed, tiled or offloaded: each with `.kind`, `.text`, `.sources`, `.seconds`, `.saved`.
        pipelines: the schedule of each pipeline, with `.ticks`, `.bubble` and `.drawing()`.
        jaxpr: the per-device program.
        compiler_options: those that jdist gives the GPU compiler. Under a `jax.jit` of your own, pass them to that.
    """

    def __init__(self, name: str, program: Program) -> None:
        self._program, self._title = program, f"{name} on {program.graph.grid}"
        self.jaxpr, self.hardware = program.jaxpr, program.settings.hardware
        self._timing = timing(program.solution.program, measure.collectives(self.jaxpr, program.assignment.machine))
        self.collectives: tuple[Collective, ...] = self._timing.collectives
        self.host_copies = self._timing.host_copies
        self.bytes = sum(collective.bytes for collective in self.collectives)
        replay, self.flops = self._timing.replay, self._timing.flops
        self.seconds, self.compute_seconds, self.exposed_seconds = replay.seconds, replay.computing, replay.exposed
        self.hidden_seconds = sum(c.hidden_seconds for c in self.collectives + self.host_copies)
        self.memory, self.compiler_options = memory_of(program), dict(program.compiler_options)
        self.pipelines = notes_of(program.graph, PipelineSchedule)
        ungathered = fallbacks(program.assignment)
        self.fallbacks = tuple(Fallback(node.name) for node in ungathered)
        for fallback, node in zip(self.fallbacks, ungathered, strict=True):
            fallback.source = node.line

    @functools.cached_property
    def rewrites(self) -> tuple[Rewrite, ...]:
        return self._program.fitted.rewrites([spec.known for spec in self._program.inputs])

    @property
    def utilization(self) -> float:
        """The share of the chip's peak 16-bit FLOP/s that the call reaches. With 8-bit products it may pass 1."""
        return self.flops / (self.seconds * self.hardware.flops) if self.seconds else 0.0

    @functools.cached_property
    def by_axes(self) -> dict[Axes, Total]:
        """The `.bytes`, `.seconds` and `.hidden_seconds` over each set of axes, in mesh order, the costliest first."""
        totals: dict[Axes, Total] = {}
        for c in self.collectives:
            axes = self._program.graph.grid.ordered(c.axes)
            size, seconds, hidden = totals.get(axes, Total())
            totals[axes] = Total(size + c.bytes, seconds + c.seconds, hidden + c.hidden_seconds)
        return dict(sorted(totals.items(), key=lambda item: -item[1].seconds))

    @functools.cached_property
    def warnings(self) -> tuple[str, ...]:
        """Of a plan that does not fit the chip, and of heavy work that is repeated or spent on padding."""
        found = waste_warnings(self._program.solution.program, self.seconds)
        if not self.memory.fits:
            found.insert(
                0,
                f"no plan fits in the {amount(self.memory.capacity)} of memory of {self.hardware.name}. This one, the "
                f"fastest, needs {amount(self.memory.peak)}. Shard or donate the arguments, or take more devices. "
                "With memory=, the error says what no rewrite could shrink.",
            )
        return tuple(found)

    def _table(self, full: bool = False) -> TextTable:
        graph = self._program.graph
        return summary(
            self,
            self._title,
            any(node.name == "while" for node in graph.nodes),
            full,
            remarks(graph, self._timing.replay),
        )

    def text(self, program: bool = False, *, full: bool = False) -> str:
        """The summary. `full` leaves out no collective and no live array, and `program` adds the per-device program."""
        return f"{self._table(full)}\n\n{self.jaxpr}" if program else str(self._table(full))

    @property
    def _caption(self) -> str:
        return f"{self._title}: {duration(self.seconds)} predicted on {self.hardware.name}"

    def svg(self) -> str:
        """A timeline of compute, collectives and memory. A loop's body is drawn once, as long as all its trips."""
        return chart(Timeline(self._program.usage, self._timing), self._caption, self.memory.capacity)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline as JSON in Chrome's trace format, which Perfetto opens."""
        events = trace_events(Timeline(self._program.usage, self._timing, _TRACED_TRIPS), self._caption)
        with open(path, "w", encoding="utf-8") as file:
            json.dump(events, file)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return f"<div>{self._table().html()}{self.svg()}</div>"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """A report on `fn(*args, **kwargs)`, spmdized or not. Nothing is run, so shapes on an `AbstractMesh` will do.

    It lists every collective, and predicts time and memory on the hardware that `spmdize` plans for. See `Report`.

    >>> x = jdist.distribute(np.ones((8, 4), "f"), mesh, {"tp": Shard(0)})
    >>> [(c.kind, c.axes, c.bytes) for c in jdist.explain(lambda x: x.sum(0), x).collectives]
    [('all_reduce', ('tp',), 24)]
    """
    is_jitted = isinstance(fn, jax.stages.Wrapped) and not isinstance(fn, Spmdized)
    inner = inspect.unwrap(fn, stop=lambda f: isinstance(f, Spmdized)) if is_jitted else fn
    spmdized = inner if isinstance(inner, Spmdized) else spmdize(inner)
    for option in sorted(kwargs.keys() & inspect.signature(spmdize).parameters.keys()):
        if not any(p.name == option or p.kind is p.VAR_KEYWORD for p in inspect.signature(fn).parameters.values()):
            raise TypeError(
                f"explain: {option} is an option of spmdize. Write explain(spmdize(fn, {option}=...), *args)."
            )
    leaves, treedef = jax.tree.flatten((args, kwargs), is_stored)
    return Report(getattr(fn, "__name__", "function"), spmdized.stage(treedef, leaves, shared=False).traced.program)
