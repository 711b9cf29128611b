"""Plans a program within its cap: as it is written if that is fastest, and otherwise rewritten."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jdist._cost.machine import Machine
from jdist._fit.judge import FIRST_PRICE, Candidate, Judge, constrained_like
from jdist._fit.notes import Rewrite, described
from jdist._fit.pipelines import Load, recounted, sharded_by_layer
from jdist._fit.precedents import Precedents
from jdist._fit.search import Search, cheaper_than_storing
from jdist._layout.grid import Axes
from jdist._layout.layout import Layout
from jdist._layout.storage import Spec
from jdist._pieces.origins import source_of
from jdist._plan.memory_price import LOWEST_PRICE
from jdist._plan.planner import plan
from jdist._plan.solution import Limits, Solution
from jdist._rewrite.steps import Park, Recipe, Recompute, applied
from jdist._rewrite.writer import Labelled
from jdist._solve.constraints import Constrained
from jdist._solve.solver import canonical_axes


class Pinned(NamedTuple):
    """A recipe that was chosen for arguments of these shapes. For others, it is chosen anew.

    If it `may_grow`, it is only where the search starts.
    """

    recipe: Recipe
    shapes: tuple[tuple[int, ...], ...] | None
    may_grow: bool = False

    @property
    def parked(self) -> Recipe:
        """What holds for any shapes, since it says where the arguments are."""
        return tuple(step for step in self.recipe if isinstance(step, Park))

    @property
    def on_host(self) -> tuple[int, ...]:
        return tuple(i for step in self.recipe if isinstance(step, Park) for i in step.arguments)

    def holds_for(self, program: Constrained) -> bool:
        shapes = tuple(node.outs[0].shape for node in program.graph.inputs)
        return self.shapes is not None and shapes[: len(self.shapes)] == self.shapes


@dataclass(frozen=True, eq=False)
class Task:
    """A program as it was written. `updated` has for each result the input whose place it takes, if any."""

    written: Constrained
    updated: Sequence[int | None]
    inputs: Sequence[Spec]
    machine: Machine
    limits: Limits

    @functools.cached_property
    def source(self) -> Labelled:
        return source_of(self.written.graph, self.updated)

    def planned(self, recipe: Recipe = (), source: Labelled | None = None) -> "Fitted":
        program = constrained_like(self.written, source, self.inputs) if source else self.written
        return Fitted(self, recipe, source or self.source, plan(program, self.machine, self.limits))

    @functools.cached_property
    def loads(self) -> dict[Axes, Load]:
        """Of the scans whose stacks are sharded by layer. Under `strict`, no collective may be added for them."""
        found = {} if self.limits.strict else sharded_by_layer(self.source, self.written, self.inputs)
        return {axes: Load(scans, self.source, self.written) for axes, scans in found.items()}

    def judge(self, seconds: float) -> Judge:
        unit = max(seconds, 1e-12) / self.limits.memory
        return Judge(self.written, self.inputs, self.machine, canonical_axes(self.written), self.limits, unit)


class Fitted(NamedTuple):
    task: Task
    recipe: Recipe
    source: Labelled
    solution: Solution

    @property
    def fits_freely(self) -> bool:
        return self.solution.fits and not self.solution.is_priced

    @property
    def rank(self) -> tuple[float, float]:
        return max(self.solution.usage.peak, self.task.limits.memory), self.solution.seconds

    def rewrites(self, inputs: Sequence[Layout]) -> tuple[Rewrite, ...]:
        """The program is planned again after each step, to tell what that one did. `inputs` are as it is placed."""
        if not self.recipe:
            return ()
        sources = list(
            itertools.accumulate(self.recipe[:-1], lambda s, step: applied(s, [step]), initial=self.task.source)
        )
        precedents = Precedents()
        precedents.record(self.source, self.solution.assignment, FIRST_PRICE)
        judge = self.task.judge(self.solution.seconds)._replace(precedents=precedents)
        stages = [*(judge((), source).solution for source in sources), self.solution]
        return tuple(
            Rewrite(type(step).__name__.lower(), *described(step, source, inputs), *_change(before, after))
            for step, source, (before, after) in zip(self.recipe, sources, itertools.pairwise(stages), strict=True)
        )


def _change(before: Solution, after: Solution) -> tuple[float, int]:
    return after.seconds - before.seconds, before.usage.peak - after.usage.peak


def fitted(task: Task, rewrite: bool | Pinned) -> Fitted:
    """The fastest that fits. If none does: under a hard limit the nearest, and otherwise the program as written."""
    # The rewrites do not follow what runs on a sub-mesh.
    if not rewrite or task.written.submeshes:
        return task.planned()
    pinned = rewrite if isinstance(rewrite, Pinned) else Pinned((), None)
    holds = pinned.holds_for(task.written)
    recipe = pinned.recipe if holds else pinned.parked
    plain = task.planned(recipe, applied(task.source, recipe) if recipe else None)
    if holds and (plain.solution.fits or not pinned.may_grow):
        return plain
    first, usage = plain if holds else _in_stages(plain), plain.solution.usage
    starts = [plain] if first is plain else [first, plain]
    # Any other rewrite could join the two parts of a program that is run so.
    if task.written.graph.late or usage.arguments + usage.results - usage.donated > task.limits.memory:
        return first
    if first.fits_freely:
        return _without_needless_stores(first)
    search = Search(task.judge(first.solution.assignment.seconds))
    for start in starts:
        search.add(search.judge(start.recipe, start.source))
    search.run(within=min((start.solution.seconds for start in starts if start.solution.fits), default=math.inf))
    best = search.pruned(task.source)
    for load in task.loads.values():
        best = recounted(best, load, functools.partial(search.judge.__call__, price=best.price))
    found = [*starts, Fitted(task, best.recipe, best.source, best.solution)]
    found += [task.planned(best.recipe, best.source)] if all(best.recipe != its.recipe for its in starts) else []
    nearest = min(found, key=lambda its: its.rank)
    return nearest if nearest.solution.fits or task.limits.is_hard else first


def _in_stages(best: Fitted) -> Fitted:
    """With those scans in stages for which that is faster, whether or not it fits yet."""
    task = best.task
    for axes, load in task.loads.items():
        step = load.stage(task.machine, axes)
        staged = task.planned((*best.recipe, step), step(best.source))
        staged = recounted(staged, load, task.planned) if staged.fits_freely else staged
        best = min(best, staged, key=lambda its: its.solution.seconds)
    return best


def _without_needless_stores(plain: Fitted) -> Fitted:
    if not any(node.name == "ys" for node in plain.source.graph.nodes):
        return plain
    if not (replay := cheaper_than_storing(Candidate(plain.recipe, plain.source, LOWEST_PRICE, plain.solution))):
        return plain
    step = Recompute(replay.ops)
    return min(plain, plain.task.planned((*plain.recipe, step), step(plain.source)), key=lambda its: its.rank)
