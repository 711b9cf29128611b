"""From a graph to a program that fits. Where the compiler that it is planned for is at hand, that has the last word."""

import dataclasses

import jax
from jax.sharding import Mesh

from jdist._cost.machine import Machine
from jdist._fit.fitting import Pinned, Task, fitted
from jdist._fit.obstacles import obstacles
from jdist._ir.graph import DEVICE, Graph, Value
from jdist._layout.storage import Spec
from jdist._lower.checks import check_collectives
from jdist._plan.solution import Limits
from jdist._reshard.target import Target
from jdist._runtime.launch import platform_of
from jdist._runtime.program import Program, Settings, constrained, without_collection

# How often a cap is tightened for the compiler, and the share by which a rewritten program may then still be over.
_MOST_TIGHTENINGS, _TOLERANCE = 3, 0.1
# The compiler is asked if the program would not fit with so many times its predicted temporaries: if it has a cap
# or rewrites, and if it has neither.
_DOUBT, _PLAIN_DOUBT = 3, 1.25


class OverCapError(ValueError):
    """`program` is the nearest to fitting."""

    def __init__(self, program: Program) -> None:
        super().__init__(_does_not_fit(program))
        self.program = program


@without_collection()
def planned(graph: Graph, settings: Settings) -> Program:
    is_hard = settings.memory is not None
    limits = Limits(settings.capacity, settings.donated, settings.strict, is_hard, settings.reduce_dtype)
    task = Task(*constrained(graph, settings), settings.inputs, Machine(graph.grid, settings.hardware), limits)
    program = Program(settings, fitted(task, settings.rewrite))
    if is_hard and not program.solution.fits:
        raise OverCapError(program)
    check_collectives(program.solution.program, settings.strict)
    program = _confirmed(program, task) if _is_in_doubt(program) else program
    if is_hard and program.fitted.recipe and program.excess > _TOLERANCE * settings.capacity:
        raise OverCapError(program)
    return program


def _temporaries(program: Program) -> int:
    return int(program.usage.temporaries.max(initial=0))


def _is_in_doubt(program: Program) -> bool:
    settings, mesh, peak = program.settings, program.mesh, program.usage.peak
    doubt = _DOUBT if program.fitted.recipe or settings.memory else _PLAIN_DOUBT
    is_close = peak <= settings.capacity < peak + (doubt - 1) * _temporaries(program)
    # One process may explain a function alone, and the GPU compiler waits for all of them.
    if not (settings.rewrite and is_close and isinstance(mesh, Mesh)) or mesh.is_multi_process:
        return False
    return Target(program.assignment.machine, platform_of(mesh)).chip == platform_of(mesh)


def _confirmed(program: Program, task: Task) -> Program:
    """Plans again under a cap that is tighter by as much as the prediction was short. Pinned rewrites may get more."""
    settings, tried = program.settings, list[Program]()
    rewrite = settings.rewrite._replace(may_grow=True) if isinstance(settings.rewrite, Pinned) else settings.rewrite
    while True:
        compiled, fixed = _compiled_temporaries(program), program.usage.peak - _temporaries(program)
        program.excess = max(0, fixed + compiled - settings.capacity)
        # Where the compiler's excess hardly follows the plan's peak, it lies in something that no rewrite shrinks.
        is_stuck = any(3 * abs(its.excess - program.excess) < its.usage.peak - program.usage.peak for its in tried[-1:])
        tried.append(program)
        if not program.excess or is_stuck or not program.solution.fits or len(tried) > _MOST_TIGHTENINGS:
            break
        cap = fixed + 0.95 * _temporaries(program) * (settings.capacity - fixed) / compiled
        tighter = dataclasses.replace(task, limits=task.limits._replace(memory=cap, is_hard=True))
        program = Program(settings, fitted(tighter, rewrite))
        if program.usage.peak >= tried[-1].usage.peak:
            break
        check_collectives(program.solution.program, settings.strict)
    return min(tried, key=lambda its: its.excess)


def _compiled_temporaries(program: Program) -> int:
    def stored(spec: Spec, value: Value) -> jax.ShapeDtypeStruct:
        kind = None if value.memory == DEVICE else "pinned_host"
        sharding = jax.NamedSharding(program.mesh, spec.partition, memory_kind=kind)
        return jax.ShapeDtypeStruct(spec.stored_shape(value.shape, program.graph.grid), value.dtype, sharding=sharding)

    shapes = (stored(spec, node.outs[0]) for spec, node in zip(program.inputs, program.graph.inputs, strict=True))
    return program.run.temporaries(*shapes)  # type: ignore[attr-defined]


def _does_not_fit(program: Program) -> str:
    rewrites, capacity = bool(program.settings.rewrite), program.capacity
    peak = capacity + program.excess if program.excess else program.usage.peak
    held = obstacles(program.solution, rewrites)
    lines = "".join(f"\n  {size:,} bytes for {what}" + f": {why}" * bool(why) for size, what, why in held)
    if program.excess:
        lines += (
            f"\n  {peak - program.usage.peak:,.0f} bytes more that the compiler holds, and the plan did not foresee"
        )
    return (
        f"spmdize(memory={capacity:,.0f}): no plan fits. The nearest needs {peak:,.0f} bytes of memory on each "
        f"device{' when it is compiled' * bool(program.excess)}, {peak / capacity:.2f} times the cap. Shard or "
        f"donate the arguments, {'allow rewrites, ' * (not rewrites)}or take more devices.{lines}"
    )
