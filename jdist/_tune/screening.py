"""Which meshes `tune` solves a step on, and in what order."""

import functools
from collections.abc import Sequence
from typing import Any

from jax.sharding import AbstractMesh

from jdist._cost.hardware import Hardware
from jdist._fit.judge import Candidate
from jdist._layout.grid import AnyMesh, Axes, Grid
from jdist._tune.expert_meshes import for_experts
from jdist._tune.meshes import finer_meshes, first_meshes
from jdist._tune.stage_meshes import for_a_pipeline, in_stages, on_its_own_mesh
from jdist._tune.staged_trials import StagedTrials
from jdist._tune.trials import Trial, Trials, is_much_the_same

# Meshes within this share of the best time count as equal, and the simpler goes first.
TIE = 0.003
# A step with rewrites is screened no further once so many meshes in a row have given much the same plan.
_PATIENCE = 3
# A mesh of one more axis is tried for a step of up to this many variables, or for one that names its axes.
_SMALL_STEP, _FINER_MESHES = 500, 3


def _ranked(found: list[Trial]) -> list[Trial]:
    tied = (1 + TIE) * min((trial.best.seconds for trial in found if trial.best.over <= 0), default=0)
    return sorted(found, key=lambda trial: (max(trial.best.over, 0), max(trial.best.seconds, tied)))


def _has_settled(plans: Sequence[Candidate]) -> bool:
    """Whether a rewritten plan fits, and the meshes since have had no use for their other sizes."""
    if len(plans) <= _PATIENCE:
        return False
    first, *rest = plans[-1 - _PATIENCE :]
    return bool(first.recipe) and first.over <= 0 and all(is_much_the_same(other, first) for other in rest)


def screened_meshes(
    trials: Trials, own: AnyMesh | None, count: int, named: Axes, chip: Hardware, bar: Any
) -> list[Trial]:
    """The best first. A step may refuse some sizes of the axes that it names, but not all."""
    errors = []

    def screen(trials: Trials | StagedTrials, mesh: AnyMesh | Grid) -> Trial | None:
        try:
            return trials.on(AbstractMesh(*mesh[::-1]) if isinstance(mesh, Grid) else mesh)
        except ValueError as error:
            errors.append(error)
            return None
        finally:
            bar.update()

    def on_each(meshes: Sequence[AnyMesh | Grid]) -> list[Trial]:
        found: list[Trial] = []
        for trial in filter(None, (screen(trials, mesh) for mesh in meshes)):
            found.append(trial)
            if not named and _has_settled([its.best for its in found]):
                break
        return found

    asked = trials.pipelines if named else ()
    found = for_a_pipeline(trials, count, asked[0], chip, screen) if asked and asked[0].axes == named else []
    if found:
        return _ranked(found)
    if (experts := trials.experts) and named == (experts.axis,):
        # The rest of the step is free to use that axis, so a large one needs no further spare one.
        found, needs_spares = _ranked(for_experts(experts, count, chip, functools.partial(screen, trials))), False
    else:
        found = _ranked(on_each([own] if own else first_meshes(count, named, chip, trials.largest, trials.affordable)))
        needs_spares = bool(named)
    if not found:
        raise errors[0]
    if own:
        return _ranked(found + on_its_own_mesh(trials, found[0], own, screen))
    if needs_spares or found[0].variables <= _SMALL_STEP:
        finer = finer_meshes(found[0].grid, named, chip, _FINER_MESHES)
        found = _ranked(found + on_each([grid for grid in finer if all(grid != t.grid for t in found)]))
    return found if asked else _ranked(found + in_stages(trials, found[0], named, chip, screen))
