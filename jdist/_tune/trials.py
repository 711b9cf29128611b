"""Solves a step on one mesh after another, with the layouts of its arguments left to the solver."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.sharding import AbstractMesh

from jdist._cost.machine import Machine
from jdist._fit.judge import FIRST_PRICE, Candidate, Judge
from jdist._fit.search import Lessons, Search, affordable
from jdist._ir.graph import DEVICE
from jdist._layout.grid import AnyMesh, Axes, Grid, Shape
from jdist._layout.layout import Layout
from jdist._layout.meshes import NoSuchAxisError
from jdist._lower.lower import Lowering
from jdist._pieces.expand import expanded
from jdist._pieces.origins import source_of
from jdist._pieces.schedule import PipelineSchedule
from jdist._plan.memory_price import HIGHEST_PRICE, LOWEST_PRICE, MemoryPrice, best_of
from jdist._plan.solution import Limits, Solution
from jdist._report.schedules import notes_of
from jdist._rewrite.writer import Labelled
from jdist._runtime.function import Imported
from jdist._runtime.program import Settings, constrained, without_collection
from jdist._runtime.signature import Options
from jdist._runtime.spmdize import Spmdized
from jdist._solve.model import Model
from jdist._solve.solver import assign, descend
from jdist._trace.notes import Tokens
from jdist._tune.arguments import data_inputs
from jdist._tune.loading import loaded_apart
from jdist._tune.meshes import spare_names

# How many prices of memory are tried on the first mesh, and on each later one.
_FIRST_TRIES, _LATER_TRIES = 5, 2
# The share of a full search for rewrites that a mesh gets when it can start from another's recipe.
LATER_EFFORT = 0.2
# A mesh is searched for rewrites only while it may come within this share of the best time so far.
_SLACK = 0.01
# Nor is it if the best rewrites so far are this much slower on it, and do not save this share of the memory.
_BEHIND, _ROOM = 0.03, 0.1


class Trial(NamedTuple):
    """`layouts` has one for each array among the arguments. `tried` has the recipe, time and peak of each candidate."""

    grid: Grid
    layouts: tuple[Layout, ...]
    best: Candidate
    variables: int
    tried: tuple[tuple[Any, float, int], ...]


class Problem(NamedTuple):
    """A step on one mesh. Its first inputs are the `arrays` among its arguments, of which `data` are new in each call.

    Only `state` can be kept on the host: donated arguments that the solver places, which a plan then makes and loads.
    """

    judge: Judge
    source: Labelled
    arrays: int
    data: Sequence[int]
    state: Sequence[int]
    rewrites: bool

    @property
    def can_fit(self) -> bool:
        values = (node.outs[0] for i, node in enumerate(self.source.graph.inputs[: self.arrays]) if i not in self.state)
        stays = sum(value.nbytes for value in values if value.memory == DEVICE)
        return stays / math.prod(self.judge.machine.grid.sizes) <= self.judge.limits.memory

    def trial(self, best: Candidate, search: Search, variables: int = 0) -> Trial:
        inputs, machine = best.source.graph.inputs[: self.arrays], self.judge.machine
        layouts = [best.layout(node.outs[0]) for node in inputs]
        for i in (i for i in self.data if i < self.arrays and not self.judge.inputs[i].layout):
            layouts[i] = loaded_apart(inputs[i].outs[0], layouts[i], machine)
        tried = tuple((its.recipe, its.seconds, its.peak) for its in dict.fromkeys((*search.tried, best)))
        return Trial(machine.grid, tuple(layouts), best, variables, tried)


class Trials:
    """It learns from each mesh what memory is worth and which rewrites help, and starts from that on the next."""

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], options: Options, capacity: float, out_placements: Any = None
    ) -> None:
        self._fn, self._args, self._options, self.capacity = fn, args, options, capacity
        self._out_placements = out_placements
        self._captured: tuple[Imported, Settings] | None = None
        self._price: MemoryPrice | None = None
        self._leader: Candidate | None = None
        self._searches: list[Lessons] = []
        self._names_axes = True

    def _capture(self, mesh: AnyMesh) -> tuple[Imported, Settings]:
        options = self._options._replace(mesh=mesh, iterated=True)
        return Spmdized(self._fn, options, self._out_placements).capture(*self._args)

    def named_axes(self, known: Axes, count: int) -> Axes:
        """The axes that the step needs, found by tracing it until it misses none. All devices go to a spare one."""
        while True:
            names = next(spare_names(known)), *known
            try:
                self._captured = self._capture(AbstractMesh((count, *[1] * len(known)), names))
            except NoSuchAxisError as error:
                if not isinstance(error.axis, str) or error.axis in known:
                    raise
                known += (error.axis,)
            else:
                graph = self._captured[0].graph
                self._names_axes = bool(known) or any(value.manual for node in graph.nodes for value in node.outs)
                return known

    @property
    def largest(self) -> Shape:
        """Of the arrays that are as large as any in the step, the shape with the most dims."""
        values = (v for node in self._captured[0].graph.nodes for v in node.outs) if self._captured else ()
        return max(((v.nbytes, v.ndim, v.shape) for v in values), default=(0, 0, ()))[2]

    @property
    def affordable(self) -> float:
        """How many plans of the step are a fair amount of work."""
        return affordable(self._captured[0].graph) if self._captured else math.inf

    @property
    def unit(self) -> float:
        """The seconds of a byte at a price of 1, as the first mesh showed them."""
        assert self._price
        return self._price.unit

    @property
    def pipelines(self) -> tuple[PipelineSchedule, ...]:
        """Those that the step asks for."""
        return notes_of(expanded(self._captured[0].graph), PipelineSchedule) if self._captured else ()

    @property
    def experts(self) -> Tokens | None:
        """Of the step's calls of `experts`, the one that has the most."""
        notes = notes_of(self._captured[0].graph, Tokens) if self._captured else ()
        return max(notes, key=lambda note: note.experts, default=None)

    @without_collection()
    def problem(self, mesh: AnyMesh) -> Problem:
        grid = Grid.of(mesh)
        function, settings = self._capture(mesh) if self._names_axes or not self._captured else self._captured
        graph = dataclasses.replace(function.graph, grid=grid)
        program, updated = constrained(graph, settings._replace(mesh=mesh, plain=False), anywhere=True)
        count = len(settings.inputs) - len(function.consts) - len(function.refs)
        axes = tuple(sorted(grid.active, key=lambda axis: -grid.size((axis,))))
        limits = Limits(self.capacity, settings.donated, settings.strict, reduce_dtype=settings.reduce_dtype)
        judge = Judge(program, settings.inputs, Machine(grid, settings.hardware), axes, limits, 0, ties=True)
        source, rewrites = source_of(program.graph, updated), bool(settings.rewrite) and not program.submeshes
        state = [i for i in updated if i in settings.donated and i is not None and not settings.inputs[i].layout]
        return Problem(judge, source, count, data_inputs(self._args, updated), state, rewrites)

    @without_collection()
    def on(self, mesh: AnyMesh, lean: bool = False) -> Trial:
        """With `lean`, it looks for any plan that fits."""
        problem = self.problem(mesh)
        source, judge = problem.source, problem.judge
        leader, borrowed = self._leader, None
        if leader and leader.recipe and leader.over <= 0 and problem.rewrites and not lean:
            probe = Search(judge._replace(unit=self.unit))
            borrowed = probe.start(source, leader.recipe, max(leader.price, LOWEST_PRICE))
            # A large step has too few tries left to find other rewrites from the start.
            is_last = borrowed and borrowed.over <= 0 and LATER_EFFORT * self.affordable < _LATER_TRIES
            if borrowed and (is_last or is_behind(borrowed, leader)):
                self._leader = min(leader, borrowed, key=lambda its: its.rank)
                return problem.trial(borrowed, probe, len(source.graph.nodes))
        model = judge.model(source)
        found = self._as_written(source, model, judge, lean, problem.rewrites)
        search = Search(judge._replace(unit=self.unit), problem.state)
        for candidate in filter(None, (*found, borrowed)):
            search.add(candidate)
        best = self._rewritten(search, source, lean) if problem.rewrites and problem.can_fit else search.best
        self._searches.append(search.lessons)
        if not self._leader or best.rank < self._leader.rank:
            self._leader = best
        return problem.trial(best, search, len(model.kinds))

    def _as_written(self, source: Labelled, model: Model, judge: Judge, lean: bool, rewrites: bool) -> list[Candidate]:
        """The first plan and the best. Even one that fits pays a little for memory, so a tie goes to the leaner."""
        price, tries, limits = self._price, _LATER_TRIES, judge.limits
        if price is None:
            fastest = assign(model, descend(model, judge.axes, {}))
            price, tries = MemoryPrice(limits, max(fastest.seconds, 1e-12) / limits.memory), _FIRST_TRIES
            price.charge(Solution(fastest, Lowering(model.prices), limits))
        elif self._names_axes:
            # What was priced belongs to another graph.
            price, tries = MemoryPrice(limits, price.unit, price.price), _FIRST_TRIES
        if self._leader and self._leader.recipe:
            price, tries = MemoryPrice(limits, price.unit, FIRST_PRICE), _LATER_TRIES
        self._price, price.price = price, HIGHEST_PRICE if lean and not rewrites else price.price
        tried: dict[Solution, Candidate] = {}
        for found in price.search(model, judge.axes, tries):
            tried[found] = last = Candidate((), source, price.price, found)
            if found.fits and (tries == _LATER_TRIES or lean):
                break
            if rewrites and last.least_peak > limits.memory:
                return [next(iter(tried.values()))]
        best = best_of(list(tried))
        return list(
            dict.fromkeys([next(iter(tried.values())), tried.get(best) or Candidate((), source, price.price, best)])
        )

    def _rewritten(self, search: Search, source: Labelled, lean: bool) -> Candidate:
        leader = self._leader
        if not leader or (not leader.recipe and leader.over > 0):
            search.run()
            return search.pruned(source)
        within = leader.seconds * (1 + _SLACK) if leader.over <= 0 and not lean else math.inf
        if leader.recipe and min(candidate.seconds for candidate in search.tried) < within:
            search.start(source, leader.recipe, max(leader.price, LOWEST_PRICE))
        for earlier in self._searches if within < math.inf else ():
            search.learn(earlier)
        return search.run(LATER_EFFORT, within)


def is_much_the_same(candidate: Candidate, leader: Candidate) -> bool:
    """Whether the same rewrites take about as long on its mesh, and about as much memory."""
    is_as_fast = math.isclose(candidate.seconds, leader.seconds, rel_tol=_SLACK)
    return (
        candidate.recipe == leader.recipe and is_as_fast and math.isclose(candidate.peak, leader.peak, rel_tol=_BEHIND)
    )


def is_behind(candidate: Candidate, leader: Candidate) -> bool:
    """Whether the same rewrites are slower on its mesh, and leave no room to do without some of them."""
    is_slower = candidate.seconds > (1 + _BEHIND) * leader.seconds
    return len(candidate.recipe) == len(leader.recipe) and is_slower and candidate.peak > (1 - _ROOM) * leader.peak
