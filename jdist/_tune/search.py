"""`tune`: screens meshes with the solver, and then plans the best few just as `spmdize` will."""

import contextlib
import functools
import inspect
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from tqdm import tqdm

from jdist._array.pytree_node import is_stored
from jdist._cost.hardware import Hardware, hardware_for
from jdist._fit.fitting import Pinned
from jdist._fit.notes import summary
from jdist._layout.device_order import make_mesh
from jdist._layout.grid import MAX_DEVICES, AnyMesh
from jdist._layout.meshes import describe_mesh
from jdist._layout.parse import Placements
from jdist._runtime.arguments import is_dynamic, locate
from jdist._runtime.options import checked_argnums, checked_dtype, checked_memory, checked_rewrite
from jdist._runtime.signature import Options
from jdist._runtime.spmdize import Spmdized
from jdist._tune.misfits import Misfit
from jdist._tune.plans import TunedPlan
from jdist._tune.plots import Estimate
from jdist._tune.screening import TIE, screened_meshes
from jdist._tune.trials import Trial, Trials, is_much_the_same

# So many of the screened meshes are planned in full; one fewer of a step with rewrites or stages, which is slower.
_FINALISTS = 3
# A step of which no more plans than this are affordable has no runners-up planned for their own sake.
_FEW_PLANS = 5
# A second search on a mesh is worth it for this share of the time.
_AGAIN = 0.03

Other = tuple[Callable[..., Any], Sequence[Any], float]


def tune(
    fn: Callable[..., Any],
    /,
    *args: Any,
    devices: int | Sequence[Any] | None = None,
    hardware: Hardware | str | None = None,
    memory: float | str | None = None,
    donate_argnums: int | Sequence[int] = (),
    axes: Sequence[str] = (),
    rewrite: bool = True,
    reduce_dtype: Any = None,
    strict: bool = False,
    out_placements: Placements = None,
    beside: TunedPlan | None = None,
    others: Sequence[Other] = (),
) -> TunedPlan:
    """The mesh, the placements of `args` and the rewrites that run `fn` in the least predicted time, within memory.

    Nothing is run, so `args` may be shapes. Arguments that are already placed keep their placements and their mesh.
    A function that is already spmdized keeps the options that are not given here.

    Args:
        devices: a count, which gives a mesh with no devices; or a list, such as `jax.devices()`.
        hardware, memory, donate_argnums, rewrite, reduce_dtype, strict, out_placements: as for `spmdize`. `memory` is
            by default the chip's.
        axes: mesh axes that `fn` names in JAX's own calls. Those in jdist's calls are found without it.
        beside: in place of `devices`, the plan of another function of the same job. Arguments that have the structure
            and shapes of that plan's, or of a part of one, are placed as those are. Its other state keeps its memory.
        others: further functions of the job, each as `(fn, args, calls)`, where `calls` is how often it runs for each
            call of this one. The plan is the best for them all, and its `.others` has theirs.

    >>> def step(w, x):
    ...     return w - jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w).sum())(w)
    >>> best = jdist.tune(step, np.ones((64, 64), "f"), np.ones((8192, 64), "f"), devices=jax.devices())
    >>> w, x = best.distribute(np.ones((64, 64), "f"), np.ones((8192, 64), "f"))
    >>> x.local_shape, best.step(w, x).placements == w.placements
    ((1024, 64), True)
    """
    given = checked_options(fn, hardware, memory, donate_argnums, rewrite, reduce_dtype, strict)
    others = _checked_others(others)
    args, options = (args, given) if beside is None else beside._sharing(fn, args, given)
    found = searched(fn, args, devices, options, axes, out_placements, others)
    if isinstance(found, Misfit):
        raise ValueError(found.message())
    return found


def checked_options(
    fn: Any, hardware: Any, memory: Any, donate_argnums: Any, rewrite: Any, reduce_dtype: Any, strict: bool = False
) -> Options:
    if not callable(fn):
        raise TypeError(f"tune: expected a function, got {fn!r}. Write tune(step, *args, devices=8).")
    options = Options(
        hardware=None if hardware is None else hardware_for(hardware),
        memory=checked_memory(memory),
        donate_argnums=checked_argnums(donate_argnums),
        rewrite=checked_rewrite(rewrite),
        reduce_dtype=checked_dtype(reduce_dtype),
        strict=strict,
    )
    return with_own_options(fn, options)


def searched(
    fn: Callable[..., Any],
    args: Sequence[Any],
    devices: Any,
    options: Options,
    axes: Sequence[str],
    out_placements: Placements = None,
    others: Sequence[Other] = (),
) -> TunedPlan | Misfit:
    count, real = checked_devices(options.mesh.size if devices is None and options.mesh is not None else devices)
    own = _mesh_of(args, count, options.mesh)
    chip = hardware_for(options.hardware, Mesh(np.array(real), ("devices",)) if real else own, together=True)
    options = options._replace(hardware=chip, mesh=None)
    trials = Trials(fn, args, options, options.memory or chip.memory, out_placements)
    named = () if own else trials.named_axes((axes,) if isinstance(axes, str) else tuple(axes), count)

    def on_its_mesh(trial: Trial, anew: bool) -> TunedPlan | None:
        mesh = own or (make_mesh(*trial.grid[::-1], devices=real) if real else AbstractMesh(*trial.grid[::-1]))
        make = functools.partial(TunedPlan, fn, args, mesh, trial.layouts, out_placements=out_placements)
        plan = _planned(make, trial, options, anew)
        bar.update()
        return plan

    with tqdm(desc="tune", unit="plan", leave=False, disable=None) as bar:
        screened = screened_meshes(trials, own, count, named, chip, bar)
        finalists = _finalists(screened, on_its_mesh, trials.affordable)
    plans, errors = dict[TunedPlan, float](), list[ValueError]()
    for plan in finalists:
        try:
            plans[plan] = plan.report.seconds + _seconds_of_others(plan, others)
        except ValueError as error:
            errors.append(error)
    # Each other function may want the weights elsewhere, and be called often enough to have its way.
    for other, its_args, _ in (other for other in others if other[2]):
        alone = with_own_options(other, Options(own, hardware=chip, memory=options.memory))
        with contextlib.suppress(ValueError):
            if isinstance(first := searched(other, its_args, real or count, alone, named), TunedPlan):
                shared, its_options = first._sharing(fn, args, options)
                if isinstance(found := searched(fn, shared, count, its_options, named, out_placements), TunedPlan):
                    plans[found] = found.report.seconds + _seconds_of_others(found, others)
    if errors and not plans:
        raise errors[0]
    if not plans:
        return Misfit(trials, screened[0], None if own else named, options)
    tied = (1 + TIE) * min(plans.values())
    best, *rest = sorted(plans, key=lambda plan: (max(plans[plan], tied), len(plan.mesh.axis_names), plans[plan]))
    best.runners_up = tuple(plan for plan in rest if not _splits_for_nothing(plan, best))[: _FINALISTS - 1]
    best.screened = tuple(
        Estimate(str(trial.grid), summary(recipe), seconds, peak)
        for trial in screened
        for recipe, seconds, peak in trial.tried
    )
    return best


def _finalists(
    screened: Sequence[Trial], planned: Callable[[Trial, bool], TunedPlan | None], affordable: float
) -> list[TunedPlan]:
    """The best trials, planned in full. One that cannot win is only worth that as a runner-up."""
    first, plans, unplanned = screened[0].best, list[TunedPlan](), list[Trial]()
    trials = [
        trial for trial in screened[: _FINALISTS - bool(first.recipe or first.source.stages)] if trial.best.over <= 0
    ]

    def could_win(trial: Trial, by: float) -> bool:
        return all((1 + by) * trial.best.seconds < plan.report.seconds for plan in plans)

    for trial in trials:
        is_of_interest = affordable > _FEW_PLANS and not (first.recipe and is_much_the_same(trial.best, first))
        if (is_of_interest or could_win(trial, TIE)) and (plan := planned(trial, False)):
            plans.append(plan)
        else:
            unplanned.append(trial)
    # Rewrites are chosen anew only for a mesh that they failed on, until one fits.
    failed = (trial for trial in unplanned if trial.best.recipe and could_win(trial, _AGAIN))
    anew = filter(None, (planned(trial, True) for trial in failed))
    return [*plans, *itertools.islice(anew, 1)]


def _splits_for_nothing(plan: TunedPlan, best: TunedPlan) -> bool:
    """Whether it is the best plan again, on a mesh with more axes."""
    figures = [(its.report.seconds, its.report.bytes, its.report.memory.peak) for its in (plan, best)]
    return bool(np.allclose(figures[0], figures[1], rtol=1e-3, atol=0))


def with_own_options(fn: Callable[..., Any], given: Options) -> Options:
    """`given`, and in place of its defaults the options of `fn`, if that is spmdized."""
    inner = inspect.unwrap(fn, stop=lambda f: isinstance(f, Spmdized)) if isinstance(fn, jax.stages.Wrapped) else fn
    if not isinstance(inner, Spmdized):
        return given
    own, usual = inner._options._replace(rewrite=bool(inner._options.rewrite)), Options()
    names = "mesh", "hardware", "memory", "donate_argnums", "rewrite", "reduce_dtype", "strict"
    return given._replace(
        **{name: getattr(own, name) for name in names if getattr(given, name) is getattr(usual, name)}
    )


def _checked_others(others: Any) -> list[Other]:
    for other in others:
        is_triple = isinstance(other, tuple | list) and len(other) == 3
        if not (is_triple and callable(other[0]) and isinstance(other[1], tuple | list)):
            raise TypeError(
                "others: give a list of (function, arguments, calls), as in [(evaluate, (params, x), 0.1)]."
            )
        if not (isinstance(other[2], numbers.Real) and 0 <= float(other[2]) < np.inf):
            raise ValueError(f"others: {other[2]!r} is no number of calls. Give one such as 0.1, for every tenth step.")
    return list(others)


def _seconds_of_others(plan: TunedPlan, others: Sequence[Other]) -> float:
    plan.others = tuple(tune(fn, *args, beside=plan) for fn, args, _ in others)
    return sum(its.report.seconds * calls for its, (*_, calls) in zip(plan.others, others, strict=True))


def checked_devices(devices: Any) -> tuple[int, list[Any]]:
    """How many there are, and the devices themselves if they were given."""
    if devices is None:
        raise TypeError("devices: say what to plan for. Give a count, as in devices=8, or devices=jax.devices().")
    is_count = isinstance(devices, numbers.Integral) and not isinstance(devices, bool)
    real = [] if is_count else np.ravel(getattr(devices, "devices", devices)).tolist()
    if not all(hasattr(device, "device_kind") for device in real):
        raise TypeError(f"devices: {devices!r} is neither a count nor a list of devices. Give 8, or jax.devices().")
    count = int(devices) if is_count else len(real)
    if not 1 <= count <= MAX_DEVICES:
        raise ValueError(f"devices: jdist plans for 1 to {MAX_DEVICES:,} devices, not {count:,}. Give such a count.")
    return count, real


def _mesh_of(args: Sequence[Any], count: int, given: AnyMesh | None) -> AnyMesh | None:
    """That of the arguments which are already placed, or else the one that was `given`."""
    meshes = [locate(x, "an argument")[0] for x in jax.tree.leaves(args, is_stored) if is_dynamic(x, False)]
    mesh = max((mesh for mesh in (given, *meshes) if mesh is not None), key=lambda mesh: mesh.size, default=None)
    if mesh is not None and mesh.size != count:
        raise ValueError(
            f"devices: there are {count:,}, but an argument is already placed on the mesh {describe_mesh(mesh)}. "
            "Give that many, or pass its shape in place of that argument."
        )
    return mesh


def _planned(make: Callable[..., TunedPlan], trial: Trial, options: Options, anew: bool) -> TunedPlan | None:
    """The plan, with its rewrites pinned, if it fits. They are the trial's, unless it has none or they are `anew`."""
    recipe = trial.best.recipe
    shapes = tuple(node.outs[0].shape for node in trial.best.source.graph.inputs[: len(trial.layouts)])
    rewrite = Pinned(recipe, None if anew else shapes) if recipe else options.rewrite
    plan = make(options._replace(rewrite=rewrite))
    if not plan.report.memory.fits or plan.report._program.excess:
        return None
    return plan._pinned(shapes) if rewrite else plan
