"""A best-first search over recipes. Moves are ranked by a guess, and each that is tried is planned and simulated."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from jdist._fit.judge import Candidate, Judge
from jdist._fit.moves import Move, Moves, Rest
from jdist._fit.recounts import recounts
from jdist._fit.replays import Replay, Replays
from jdist._ir.graph import Graph
from jdist._rewrite.steps import Park, Recipe, Recompute, Stage
from jdist._rewrite.writer import Labelled

# The search is bounded by work and not by the clock, so that every host finds the same plan.
_TRIED_NODES, _FEWEST_TRIES, _MOST_TRIES = 40_000, 10, 40
# It ends when this share of the tries has gone by since the best was found.
_PATIENCE = 0.2
_MOST_STEPS = 8
# On two meshes, a program is much the same if its time and its peak differ by no more than this share.
_ALIKE = 0.05
# A guess at the rest of the way is taken so many times, while some move then still promises a gain.
_GREEDY = 1.5
# A gain of less than this share of the time is not worth more tries, or more steps.
_GAIN = 0.002
# A program that fits is rewritten only for this share of its time, and for this many seconds.
_WORTH, _WORTH_SECONDS = 0.01, 1e-3


class Lessons(NamedTuple):
    as_written: tuple[float, int]  # The seconds and the peak.
    seen: set[tuple[Recipe, float]]
    errors: dict[Hashable, float]
    tiles: dict[Hashable, bool]


class Search:
    """`tried` has every candidate. `state` is as for `Moves`."""

    def __init__(self, judge: Judge, state: Sequence[int] = ()) -> None:
        self.judge, self._state = judge, state
        self.tried: list[Candidate] = []
        self._moves: dict[Move, Hashable] = {}  # With the family of each that is a first guess.
        self._open: dict[Candidate, Moves] = {}  # Those whose moves are yet to be listed.
        self._seen: set[tuple[Recipe, float]] = set()
        self._sources: dict[Recipe, Labelled | None] = {}
        self._errors: dict[Hashable, float] = {}  # The seconds by which a family's last guess was short.
        self._tiles: dict[Hashable, bool] = {}

    @property
    def best(self) -> Candidate:
        """The fastest that fits, or else the nearest."""
        return min(self.tried, key=lambda c: (max(c.over, 0), c.seconds * (1 + _GAIN / 2 * len(c.recipe))))

    def add(self, candidate: Candidate, goes_on: bool = True) -> Candidate:
        self.tried.append(candidate)
        self._seen.add((candidate.recipe, candidate.price))
        self._sources[candidate.recipe] = candidate.source
        if not goes_on:
            return candidate
        if candidate.over > 0 and len(candidate.recipe) < _MOST_STEPS:
            self._open[candidate] = Moves(candidate, self._state)
        self._moves |= {move: move.family for move in recounts(candidate, self._source, self._seconds)}
        recomputes = any(isinstance(step, Recompute) for step in candidate.recipe)
        if candidate.over <= 0 and not recomputes and (replay := cheaper_than_storing(candidate)):
            step, seconds = Recompute(replay.ops), candidate.seconds + replay.seconds
            self._moves[Move(candidate, step, seconds, Rest(), candidate.price)] = None
        return candidate

    def run(self, effort: float = 1, within: float = math.inf) -> Candidate:
        """Goes on from what was added. Only a plan that takes less than `within` seconds is of use."""
        tries = math.ceil(effort * min(max(affordable(self.tried[0].source.graph), _FEWEST_TRIES), _MOST_TRIES))
        while self._goes_on(tries, within):
            bound = (1 - _GAIN) * min(within, self.best.seconds if self.best.over <= 0 else math.inf)
            ranked: dict[Move | Candidate, tuple[float, Rest]] = {
                move: (move.seconds + self._errors.get(family, 0), move.rest) for move, family in self._moves.items()
            }
            ranked |= {candidate: (candidate.seconds, moves.rest()) for candidate, moves in self._open.items()}
            hopes = {key: seconds + rest.least for key, (seconds, rest) in ranked.items()}
            guesses = {key: seconds + _GREEDY * rest.likely for key, (seconds, rest) in ranked.items()}
            useful = [key for key in ranked if hopes[key] < bound] or list(ranked) * (bound == math.inf)
            if not useful:
                break
            first = min(useful, key=lambda key: (min(guesses[key], bound), hopes[key]))
            if isinstance(first, Candidate):
                self._moves |= {move: move.family for move in self._open.pop(first).listed(self._tiles)}
            else:
                self._try(first, self._moves.pop(first))
        return self.best

    def _goes_on(self, tries: int, within: float) -> bool:
        """Where nothing has fitted yet, it is worth going on for longer."""
        best = self.best
        is_lost, since = best.over > 0 and within == math.inf, len(self.tried) - 1 - self.tried.index(best)
        return len(self.tried) < tries * (1 + is_lost) and since < max(3, _PATIENCE * tries * (1 + is_lost))

    def pruned(self, source: Labelled) -> Candidate:
        """The best, without the steps that later ones made needless."""
        for step in self.best.recipe[:-1] if len(self.best.recipe) > 2 and self.best.over <= 0 else ():
            if step in self.best.recipe and not isinstance(step, Park | Stage):
                self.start(source, tuple(other for other in self.best.recipe if other != step), self.best.price)
        return self.best

    @property
    def lessons(self) -> Lessons:
        return Lessons((self.tried[0].seconds, self.tried[0].peak), self._seen, self._errors, self._tiles)

    def learn(self, earlier: Lessons) -> None:
        """From the search on another mesh: where the program is much the same there, its recipes need no new try."""
        self._tiles |= earlier.tiles
        if np.allclose(self.lessons.as_written, earlier.as_written, rtol=_ALIKE, atol=0):
            self._seen |= earlier.seen
            self._errors |= earlier.errors

    def _source(self, recipe: Recipe) -> Labelled | None:
        if recipe and recipe not in self._sources:
            before = self._source(recipe[:-1])
            self._sources[recipe] = before and recipe[-1](before)
        return self._sources.get(recipe)

    def _seconds(self, recipe: Recipe) -> float | None:
        return min((its.seconds for its in self.tried if its.recipe == recipe), default=None)

    def _try(self, move: Move, family: Hashable) -> None:
        parent, recipe = move.parent, move.recipe
        if (recipe, move.price) in self._seen:
            return
        self._seen.add((recipe, move.price))
        if source := self._source(recipe):
            result = self.judge(recipe, source, move.price)
            is_vain = result.over > 0 and result.peak > parent.peak - parent.over / 100
            # It may still have taken away one of several equal peaks.
            is_lighter = sum(result.crowding.values()) < sum(parent.crowding.values()) - parent.over / 100
            is_new = not any(_is_as_good(other, result) for other in self.tried)
            self.add(result, goes_on=is_new and (not is_vain or is_lighter or move.replaces is not None))
            self._moves |= dict.fromkeys(move.others(result))
            if family:
                rest = (self._open.get(result) or Moves(result)).rest().likely if result.over > 0 else 0
                # A step that saved nothing is not worth trying again on this guess, however little it cost.
                error = result.seconds + rest - move.seconds - move.rest.likely + is_vain * _WORTH * result.seconds
                self._errors[family] = max(0, error)

    def start(self, source: Labelled, recipe: Recipe, price: float) -> Candidate | None:
        """Tries a recipe that was found elsewhere, or as much of it as applies."""
        self._sources[()] = source
        while not (rewritten := self._source(recipe)):
            recipe = recipe[:-1]
        return None if (recipe, price) in self._seen else self.add(self.judge(recipe, rewritten, price))


def affordable(graph: Graph) -> float:
    """How many plans of it are a fair amount of work."""
    return _TRIED_NODES / len(graph.nodes)


def _is_as_good(other: Candidate, candidate: Candidate) -> bool:
    """By the same kinds of step, so that whatever could follow one could follow the other."""
    kinds = [sorted((type(s).__name__, getattr(s, "lanes", 0)) for s in its.recipe) for its in (other, candidate)]
    is_lighter = other.peak <= 1.03 * candidate.peak and other.price == candidate.price
    return kinds[0] == kinds[1] and is_lighter and other.seconds <= (1 + _GAIN) * candidate.seconds


def cheaper_than_storing(candidate: Candidate) -> Replay | None:
    """Elementwise ops whose results take longer to write and read than to compute again."""
    replay = Replays(candidate).at(0)
    return replay if -replay.seconds > max(_WORTH * candidate.seconds, _WORTH_SECONDS) else None
