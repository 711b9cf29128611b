"""The FLOPs and the memory traffic of one op of a compiled program, with all that is fused into it."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from jdist._compiler.hlo import HloOp, integers
from jdist._cost.forms import fft_flops

_SLICES = ("slice", "dynamic-slice", "gather")
_IN_PLACE = {"dynamic-update-slice": 1, "scatter": -1}  # Which operand is written into the first.


def flops(op: HloOp) -> int:
    """Of a product, a convolution or an FFT, XLA's own or a library's. A kernel of the user's does not tell its own."""
    if lengths := re.search(r"fft_length=\{([^}]*)", op.attributes):
        sizes = integers(lengths[1])
        return round(fft_flops(math.prod(op.shape[: -len(sizes)]), math.prod(sizes), "RFFT" in op.attributes))
    if summed := re.search(r'lhs_contracting_dim(?:s=\{|ensions":\[)([^]}]*)', op.attributes):
        return 2 * math.prod(op.shape) * math.prod(op.operands[0].shape[dim] for dim in integers(summed[1]))
    if not (labels := re.search(r"dim_labels=\w+_(\w+)->(\w+)", op.attributes)):
        return 0
    # cuDNN's gradients keep the labels of the forward pass, whose operands they permute.
    kernel, image = op.operands[1], op
    if "convBackwardInput" in op.attributes:
        image = op.operands[0]
    elif "convBackwardFilter" in op.attributes:
        kernel, image = op, op.operands[1]
    return 2 * math.prod(image.shape) * math.prod(kernel.shape) // max(kernel.shape[labels[1].index("o")], 1)


def traffic(op: HloOp, fused: Sequence[HloOp]) -> float:
    """The bytes that it reads and writes. Of an array that it slices or updates, only that part counts."""
    fused, readers = fused or [op], defaultdict(list)
    for inner in fused:
        for operand in set(inner.operands):
            readers[operand].append(inner)

    def share_read(x: HloOp) -> float:
        return min(1.0, sum(share_read_by(reader, x) for reader in readers[x])) if readers[x] else 1.0

    def share_read_by(reader: HloOp, x: HloOp) -> float:
        if reader.opcode in ("bitcast", "convert"):
            return share_read(reader)
        if x is not reader.operands[0]:
            return 1.0
        return 0.0 if reader.opcode in _IN_PLACE else reader.bytes / max(x.bytes, 1) if reader.opcode in _SLICES else 1

    given = set(op.operands) if fused[0] is op else [x for x in fused if x.opcode == "parameter"]
    untouched = sum(x.bytes - x.operands[_IN_PLACE[x.opcode]].bytes for x in fused if x.opcode in _IN_PLACE)
    return sum(x.bytes * share_read(x) for x in given) + max(fused[-1].bytes - untouched, 0)
