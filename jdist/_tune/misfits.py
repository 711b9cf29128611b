"""What `tune` says when nothing fits: what holds the memory, why, and how many devices would do."""

from typing import NamedTuple

from jax.sharding import AbstractMesh

from jdist._cost.hardware import Hardware, hardware_for
from jdist._fit.notes import summary
from jdist._fit.obstacles import obstacles
from jdist._layout.grid import MAX_DEVICES, Axes
from jdist._report.units import amount, short
from jdist._runtime.signature import Options
from jdist._tune.meshes import first_meshes
from jdist._tune.trials import Trial, Trials


class Misfit(NamedTuple):
    """`named` is None if the mesh was given."""

    trials: Trials
    nearest: Trial
    named: Axes | None
    options: Options

    def message(self) -> str:
        """It searches on more devices."""
        trials, nearest, named, options = self
        best, count = nearest.best, nearest.grid.size(nearest.grid.names)
        where = f"on {nearest.grid}" + f" with {summary(best.recipe)}" * bool(best.recipe)
        needs = (
            f"needs {amount(best.peak)}, which is {amount(best.over)} over"
            if best.over > 0
            else f"came to {amount(best.peak)} when it was screened, but to more than the cap when planned in full"
        )
        held = obstacles(best.solution, bool(options.rewrite))
        lines = [f"  {amount(size)} for {short(what)}" + f": {why}" * bool(why) for size, what, why in held]
        chip = hardware_for(options.hardware)
        enough = None if named is None else _fewest_devices(trials, count, best.peak, named, chip)
        advice = (
            [f"It would fit on {enough:,} devices."]
            if enough
            else ["More devices would not make it fit."] * (named is not None)
        )
        saved = 0 if best.usage.donated else min(best.usage.arguments, best.usage.results)
        advice += ["Donate the arguments that it updates."] * (saved > max(best.over, 0) / 10)
        advice += ["Or allow rewrites."] * (not options.rewrite)
        first = f"tune: no plan fits in the {amount(trials.capacity)} of memory of each of {count:,} devices."
        return "\n".join([f"{first} The nearest, {where}, {needs}:", *lines, " ".join(advice) or "Take more devices."])


def _fewest_devices(trials: Trials, count: int, peak: float, named: Axes, chip: Hardware) -> int | None:
    """The count is doubled until the step fits, or until that stops helping."""
    while (count := 2 * count) <= MAX_DEVICES:
        grids, before = first_meshes(count, named, chip, trials.largest, trials.affordable), peak
        for grid in dict.fromkeys((grids[0], grids[len(grids) // 2])):
            if (peak := min(peak, trials.on(AbstractMesh(*grid[::-1]), lean=True).best.peak)) <= trials.capacity:
                return count
        if peak > 0.95 * before:
            break
    return None
