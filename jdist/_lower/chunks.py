"""Runs a gather or a reduction of activations in chunks of rows, together with the products next to it.

Nothing else can hide the collectives of tensor parallelism in a forward pass, since all that follows needs them.

    h = gather x; y = h @ w; z = scatter y
becomes
    h0 = gather x0; h1 = gather x1; y0 = h0 @ w; z0 = scatter y0; y1 = h1 @ w; z1 = scatter y1; z = join z0 z1

The chunks are native collectives. NCCL spreads those over all links, which a ring of permutes would not.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jdist._ir.graph import DEVICE, Value
from jdist._lower.instructions import (
    After,
    Await,
    Block,
    BlockBody,
    BlockOp,
    Chunk,
    Instruction,
    JoinChunks,
    Region,
    Reshard,
    transfer_of,
)
from jdist._lower.overlap import cover, finished_late, is_heavy, started_early
from jdist._reshard.blocks import replaced
from jdist._reshard.planner import plan_reshard
from jdist._solve.assignment import Assignment

_COUNTS = (2, 4)
# A chunk has at least this many rows, which fill a tile of a product, and a stretch at most this many instructions.
_LEAST_ROWS, _LONGEST = 256, 64
# Chunks must save this share of the time that was exposed, and that be this many times a collective's latency.
_LEAST_GAIN, _LEAST_LATENCIES = 0.1, 8


class _Stretch(NamedTuple):
    """Instructions that can all run on a part of one dim. `dims` says which it is in the blocks that have it."""

    members: tuple[Instruction, ...]
    dims: Mapping[Block, int]


def in_chunks(body: BlockBody, weights: Collection[Value], assignment: Assignment) -> BlockBody:
    """Wherever that takes less time than the wait."""
    least = _LEAST_LATENCIES * assignment.machine.hardware.latency
    if not any(_is_candidate(i, weights, least) for i in body.instructions):
        return body
    exposed = {i: wait for i, wait in _waits(body) if wait > least and _is_candidate(i, weights, least)}
    instructions, at = list(body.instructions), 0
    last_reader = {block: i for i in instructions for block in i.ins} | dict.fromkeys(body.results)
    while exposed and at < len(instructions):
        ahead = instructions[at : at + _LONGEST]
        options = [
            (gain, stretch, chunked)
            for stretch in _stretches(ahead, exposed, assignment)
            for count in _COUNTS
            if (chunked := _chunked(stretch, count, last_reader, assignment))
            and (gain := _gain(stretch, chunked, count, exposed, assignment)) > 0
        ]
        if options:
            _, (members, _), chunked = max(options, key=lambda option: option[0])
            end = instructions.index(members[-1], at) + 1
            instructions[at:end] = [i for i in instructions[at:end] if i not in members] + chunked
            at = end - len(members) + len(chunked)
        else:
            at += 1
    return body._replace(instructions=tuple(instructions))


def _is_candidate(i: Instruction, weights: Collection[Value], least: float) -> bool:
    is_long = isinstance(i, Reshard) and i.transfer and i.transfer.can_overlap and i.transfer.seconds > least
    return bool(is_long) and i.ins[0].value not in weights


def _waits(body: BlockBody) -> Iterator[tuple[Instruction, float]]:
    """How long each transfer would be waited for, if it had its link to itself."""
    now, ends = 0.0, dict[Instruction, float]()
    for i in finished_late(started_early(body, True)).instructions:
        now += cover(i)
        if isinstance(i, Await):
            yield i.started, ends[i.started] - now
        elif i.transfer:
            ends[i] = now + i.transfer.seconds


def _stretches(
    ahead: Sequence[Instruction], exposed: Collection[Instruction], assignment: Assignment
) -> Iterator[_Stretch]:
    """Those that start at the first instruction, if it is an exposed gather or a product with a Partial result."""
    first = ahead[0]
    is_gather = first in exposed and not first.ins[0].layout.partial
    if not is_gather and not (isinstance(first, BlockOp) and first.flops and first.outs[0].layout.partial):
        return
    for dim in range(len(first.outs[0].shape)):
        members, dims, made, end = list[Instruction](), {first.outs[0]: dim}, set[Block](), 0
        for i in ahead:
            if i is not first and made.isdisjoint(i.ins):
                if isinstance(i, Region) or i.node.has_effects:
                    break
                continue
            found = _dims_of(i, dims, assignment)
            if not found or any(dims.get(block, its) != its for block, its in found.items()):
                break
            # An operand that an earlier member read whole cannot be chunked.
            if any(block in found and block not in dims for member in members for block in member.ins):
                break
            members.append(i)
            dims |= found
            made.update(i.outs)
            if is_heavy(i) or i in exposed:
                end = len(members)
            if i in exposed and i is not first:
                break
        kept = members[:end]
        if len(kept) > 1 and any(i in exposed for i in kept):
            yield _Stretch(tuple(kept), {block: dims[block] for i in kept for block in i.ins + i.outs if block in dims})


def _dims_of(i: Instruction, known: Mapping[Block, int], assignment: Assignment) -> dict[Block, int] | None:
    """Where its blocks have the dim that the `known` ones do. None if it cannot run on a part of that dim."""
    blocks, program = i.ins + i.outs, assignment.program
    if any(
        (block.shape and not block.slot) or block.value.memory != DEVICE or block.value in program.submeshes
        for block in blocks
    ):
        return None
    first = next(k for k, block in enumerate(blocks) if block in known)
    if isinstance(i, Reshard):
        return None if i.settled else dict.fromkeys(blocks, known[blocks[first]])
    if not isinstance(i, BlockOp) or i.transfer or i.node.has_effects or i.node.is_link:
        return None
    if i.node.traits.identity and len(blocks) == 2 and blocks[0].shape == blocks[1].shape:
        return dict.fromkeys(blocks, known[blocks[first]])
    if not (rule := i.node.primitive and program.constraints[i.node].rule):
        return None
    if rule.cost or rule.padding is not None or rule.groups:
        return None
    # These lower only to mend the terms of a Partial.
    binds = (rule.pointwise or i.name == "dot_general") and not any(block.layout.partial for block in i.ins)
    factors = rule.operands + rule.results
    factor = factors[first][known[blocks[first]]]
    if (rule.lower and not binds) or factor is None:
        return None
    found = {block: dims.index(factor) for block, dims in zip(blocks, factors, strict=True) if factor in dims}
    # A block that is two operands must have the dim in the same place in both, and one that lacks it is not chunked.
    agree = all(
        [d for d, its in enumerate(dims) if its == factor] == [found[block]] if block in found else block not in known
        for block, dims in zip(blocks, factors, strict=True)
    )
    return found if agree and all(out in found for out in i.outs) else None


def _chunked(
    stretch: _Stretch, count: int, last_reader: Mapping[Block, Instruction | None], assignment: Assignment
) -> list[Instruction]:
    """Nothing, if the dim does not divide. Each chunk has a part of every run that some device holds by itself."""
    (members, dims), machine = stretch, assignment.machine
    first, made = members[0], [block for i in members for block in i.outs]
    run = min(block.shape[dim] for block, dim in dims.items())
    ways = {block: machine.grid.size(block.layout.dims[dim]) for block, dim in dims.items()}
    if (
        not run
        or run % count
        or any(b.shape[d] % run or b.shape[d] * ways[b] != b.value.shape[d] for b, d in dims.items())
    ):
        return []
    rows = (math.prod(i.outs[0].shape[:-1]) for i in members if is_heavy(i))
    if min(rows, default=0) < count * _LEAST_ROWS:
        return []

    def copying(block: Block) -> float:
        return machine.hardware.launch + machine.memory_seconds(2 * block.nbytes)

    chunks = [
        {
            b: dataclasses.replace(b, shape=_shorter(b.shape, d, count), nbytes=b.nbytes // count)
            for b, d in dims.items()
        }
        for _ in range(count)
    ]
    common: dict[str, Any] = {"node": first.node, "scope": first.scope}
    steps: list[list[Instruction]] = []
    for index, chunk in enumerate(chunks):
        given = [block for block in dims if block not in made]
        chunk |= {block: dataclasses.replace(chunk[block], is_stored=True) for block in given}
        steps.append(
            [
                Chunk(
                    ins=(b,),
                    outs=(chunk[b],),
                    seconds=copying(chunk[b]),
                    dim=dims[b],
                    run=run,
                    count=count,
                    index=index,
                    **common,
                )
                for b in given
            ]
            + [_on_chunk(i, chunk, dims, count, assignment) for i in members]
        )
    if isinstance(first, Reshard):
        # Each gather starts when the one before it ends, beside that one's products.
        for before, step, chunk in zip(steps, steps[1:], chunks, strict=False):
            at = next(k for k, i in enumerate(step) if isinstance(i, Reshard))
            gather, held = step[at], dataclasses.replace(step[at].ins[0])
            fence = After(ins=(gather.ins[0], chunk[first.outs[0]]), outs=(held,), **common)
            ahead = [*step[:at], fence, dataclasses.replace(gather, ins=(held,))]
            del step[: at + 1]
            start = next((k + 1 for k, i in enumerate(before) if chunk[first.outs[0]] in i.outs), 0)
            before[start:start] = ahead
    joins = [
        JoinChunks(
            ins=tuple(chunk[b] for chunk in chunks),
            outs=(b,),
            seconds=copying(b) * b.is_stored,
            dim=dims[b],
            run=run,
            **common,
        )
        for b in made
        if b in last_reader and last_reader[b] not in members
    ]
    return [i for step in steps for i in step] + joins


def _shorter(shape: Sequence[int], dim: int, count: int) -> tuple[int, ...]:
    return replaced(shape, dim, shape[dim] // count)


def _on_chunk(
    i: Instruction, chunk: Mapping[Block, Block], dims: Mapping[Block, int], count: int, assignment: Assignment
) -> Instruction:
    machine = assignment.machine
    ins, outs = (tuple(chunk.get(block, block) for block in blocks) for blocks in (i.ins, i.outs))
    if isinstance(i, Reshard):
        old, wide = i.plan, next((dtype for _, dtype in i.plan.steps if dtype != i.plan.dtype), None)
        plan = plan_reshard(_shorter(old.shape, dims[i.ins[0]], count), old.dtype, machine, old.src, old.dst, wide)
        seconds, transfer = plan.seconds - plan.sending_seconds, transfer_of(plan.collectives, machine)
        return dataclasses.replace(i, ins=ins, outs=outs, plan=plan, seconds=seconds, transfer=transfer)
    assert isinstance(i, BlockOp)
    # Each chunk reads the other operands again.
    again = machine.memory_seconds(sum(block.nbytes for block in i.ins if block not in chunk))
    seconds = math.hypot(i.seconds / count, again) + machine.hardware.launch if i.seconds else 0
    return dataclasses.replace(i, ins=ins, outs=outs, seconds=seconds, flops=i.flops / count)


def _gain(
    stretch: _Stretch,
    chunked: Sequence[Instruction],
    count: int,
    exposed: Mapping[Instruction, float],
    assignment: Assignment,
) -> float:
    """The seconds that are saved beyond the least that is worth it. The first or last chunk of each stays exposed."""
    sent = sum(i.transfer.seconds for i in chunked if i.transfer)
    before, after = (sum(i.seconds for i in its) for its in (stretch.members, chunked))
    waited = sum(exposed.get(i, 0) for i in stretch.members)
    hidden = min(sent, sum(map(cover, stretch.members))) * (1 - 1 / count) * assignment.machine.hardware.overlap
    return (1 - _LEAST_GAIN) * waited - (sent - hidden) - (after - before)
