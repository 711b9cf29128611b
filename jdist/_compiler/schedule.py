"""Replays a compiled program in the compiler's order, with the rates of `Hardware`, to estimate its time.

Kernels run one after another. Collectives queue for one stream and copies to or from the host for another, and each
runs beside just the kernels between its start and its done.
"""

import collections
import re
from collections.abc import Sequence

from jdist._compiler import kernels
from jdist._compiler.hlo import HloCollective, HloOp, Module
from jdist._cost import forms
from jdist._cost.hardware import Hardware
from jdist._cost.machine import Machine
from jdist._layout.grid import Grid

_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_NO_KERNEL |= {"partition-id", "replica-id", "add-dependency"}
_DTYPES = {"f64": "float64", "f32": "float32", "s8": "int8", "f8": "float8_e4m3fn"}
# How a layout names the host's memory.
ON_HOST = "S(5)"


class CompiledSchedule:
    """`nodes` has each device's node or slice.

    Attributes:
        seconds: of one call.
        flops: of its products and convolutions.
        busy: for each collective or host copy, the seconds for which it uses its link, over all trips.
        exposed: the part of those that the chip loses to it.
    """

    def __init__(self, module: Module, chip: Hardware, nodes: Sequence[int]) -> None:
        self._module, self._nodes = module, nodes
        self._sent = {sent.op: sent for sent in module.collectives()}
        self.flops = sum(kernels.flops(op) * trips for op, _, trips, _ in module.executed())
        self._chip = forms.under_load(chip, self.flops)
        self.busy, self.exposed = (
            collections.defaultdict[HloOp, float](float),
            collections.defaultdict[HloOp, float](float),
        )
        self.seconds = self._replay("ENTRY", 1)

    def _replay(self, computation: str, trips: int) -> float:
        now, free = 0.0, {False: 0.0, True: 0.0}
        flying: dict[HloOp, list[tuple[HloOp, float]]] = {}

        def wait(transfers: list[tuple[HloOp, float]]) -> float:
            until = now
            for transfer, end in transfers:
                self.exposed[transfer] += max(end - until, 0) * trips
                until = max(until, end)
            return until

        for op in self._module.computations[computation]:
            callees = self._module.callees(op)
            if op.opcode in ("while", "conditional", "call"):
                times = self._module.trips(op)
                now += times * sum(self._replay(callee, trips * times) for callee in callees)
            elif op.opcode.endswith("-done"):
                now = wait(flying.pop(op.operands[0], []))
            elif op.opcode not in _NO_KERNEL:
                fused = [inner for callee in callees for inner, *_ in self._module.executed(callee)]
                is_copy = any(ON_HOST in x.type for x in (op, *op.operands))
                transfers = self._transfers(op, fused, is_copy)
                if not transfers or any(map(kernels.flops, fused)):
                    now += self._kernel_seconds(op, fused)
                for transfer, seconds in transfers.items():
                    # A collective's kernel slows those beside it.
                    slowing = 0 if is_copy else (1 - self._chip.overlap) * seconds
                    free[is_copy], now = max(now, free[is_copy]) + seconds, now + slowing
                    self.busy[transfer] += seconds * trips
                    self.exposed[transfer] += slowing * trips
                    flying.setdefault(op, []).append((transfer, free[is_copy]))
                if not op.is_async and all(is_copy or self._sent[x].blocks for x in transfers):
                    now = wait(flying.pop(op, []))
        return now

    def _transfers(self, op: HloOp, fused: list[HloOp], is_copy: bool) -> dict[HloOp, float]:
        if not is_copy:
            return {x: self._collective_seconds(self._sent[x]) for x in (op, *fused) if x in self._sent}
        size = kernels.traffic(op, fused) / 2 if fused else min(op.bytes, op.operands[0].bytes if op.operands else 0)
        return {op: size / self._chip.host_bandwidth}

    def _collective_seconds(self, sent: HloCollective) -> float:
        near = sum(self._nodes[device] == self._nodes[sent.group[0]] for device in sent.group)
        grid = Grid(("far", "near"), (len(sent.group) // near, near))
        machine = Machine(grid, self._chip.replace(node_size=near))
        return machine.collective_seconds(sent.kind, grid.active, sent.bytes / sent.trips)

    def _kernel_seconds(self, op: HloOp, fused: list[HloOp]) -> float:
        traffic, products = kernels.traffic(op, fused), [x for x in (op, *fused) if kernels.flops(x)]
        if not products:
            return forms.loop_seconds(self._chip, 0, traffic, True)
        dtypes = [_dtype(x) for x in products[0].operands[:2]]
        share = forms.rate_share(self._chip, dtypes[0], dtypes[-1])
        return forms.product_seconds(self._chip, sum(map(kernels.flops, products)), traffic, share)


def _dtype(op: HloOp) -> str:
    """One that multiplies as fast as its own."""
    return _DTYPES.get(re.sub(r"[e\[].*", "", op.type), "bfloat16")
