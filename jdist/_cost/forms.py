"""The seconds of one op on one chip: a form for each kind of op, in the constants of `Hardware`.

`traffic` is the bytes that the op reads and writes. Sizes may be arrays, with an entry for each way to shard the op.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jdist._cost.hardware import Hardware

# Fitted to attention on A100, H100, H200 and B200, which agree on both. A kernel takes as long to start as this many
# products, and its gradient this much longer than its FLOPs, since it computes the scores again.
_KERNEL_LAUNCHES, _KERNEL_GRADIENT = 6, 1.35
# Fitted to products with small results on the same chips: a sum of this many terms takes as long as a launch.
_DEPTH = 1024
# Seconds of arithmetic. Single ops that take less were measured at the chip's full clock, and longer ones below it.
_BURST = 0.02


def under_load(chip: Hardware, flops: float) -> Hardware:
    """The chip as it runs a call with this many FLOPs of products: its limit on power lowers its clock."""
    in_burst = _BURST / max(_arithmetic(chip, flops, 1), _BURST)
    slower = in_burst + (1 - in_burst) / chip.sustained
    return chip if slower == 1 else chip.replace(efficiency=chip.efficiency / slower, sustained=1)


def highest_share(chip: Hardware) -> float:
    return chip.highest_share or chip.float32_share


def rate_share(chip: Hardware, left: Any, right: Any, precision: Any = None) -> float:
    """The rate of a product of these dtypes, as a multiple of that of 16-bit ones."""
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset) and precision != lax.DotAlgorithmPreset.DEFAULT:
        return _share_of_algorithm(chip, precision, left, right)
    size = max(np.dtype(x).itemsize // (2 if jnp.issubdtype(x, jnp.complexfloating) else 1) for x in (left, right))
    is_float = any(jnp.issubdtype(x, jnp.inexact) for x in (left, right))
    if size == 1:
        return chip.fp8_share if is_float else chip.int8_share
    if size == 8:
        return chip.float64_share or chip.float32_share / 2
    levels = precision if isinstance(precision, tuple) else (precision,)
    if not is_float or (size == 4 and lax.Precision.HIGHEST in levels):
        return highest_share(chip)
    # Where the default is one pass in bfloat16, as on a TPU, the next level makes three.
    passes = 3 if lax.Precision.HIGH in levels and chip.torus_dims else 1
    return 1 if size == 2 else chip.float32_share / passes


def _share_of_algorithm(chip: Hardware, algorithm: Any, left: Any, right: Any) -> float:
    if isinstance(algorithm, lax.DotAlgorithm):
        types = algorithm.lhs_precision_type, algorithm.rhs_precision_type
        return rate_share(chip, *types, lax.Precision.HIGHEST) / algorithm.num_primitive_operations
    # JAX gives the passes of a preset, and its use of TF32, only in its name: BF16_BF16_F32_X3.
    passes = int(algorithm.name.partition("_X")[2] or 1)
    if algorithm.name.startswith("TF32"):
        return chip.float32_share / passes
    if algorithm.name.startswith("BF16"):
        return 1 / passes
    types = (algorithm.supported_lhs_types or (left,))[0], (algorithm.supported_rhs_types or (right,))[0]
    return rate_share(chip, *types, lax.Precision.HIGHEST)


def _arithmetic(chip: Hardware, flops: Any, share: float) -> Any:
    return flops / (chip.flops * chip.efficiency * share)


def _memory(chip: Hardware, traffic: Any) -> Any:
    return traffic / (chip.memory_bandwidth * chip.memory_efficiency)


def loop_seconds(chip: Hardware, steps: Any, traffic: Any, launches: bool) -> Any:
    """Elementwise ops and reductions. One that is fused into another is not launched."""
    return chip.launch * launches + _memory(chip, traffic) + steps / (chip.flops * chip.vector_share)


def product_seconds(chip: Hardware, flops: Any, traffic: Any, share: float, depth: Any = 0) -> Any:
    """Arithmetic and traffic overlap, but not fully where they take about as long.

    `depth` is the terms of each sum. Even with units to spare, a long sum is split only so far.
    """
    summing = chip.launch * np.sqrt(depth / _DEPTH)
    return chip.launch + np.hypot(np.hypot(_arithmetic(chip, flops, share), _memory(chip, traffic)), summing)


def grouped_seconds(chip: Hardware, flops: Any, traffic: Any, share: float, rows: Any, groups: Any) -> Any:
    """A product of `rows` in all, each with the matrix of its group. Each group leaves half a tile empty."""
    padded = flops * (1 + (chip.tile - 1) / 2 * np.minimum(groups / rows, 1))
    return product_seconds(chip, padded, traffic, share * chip.kernel_share)


def convolution_seconds(
    chip: Hardware, flops: Any, traffic: Any, share: float, channels: tuple[Any, Any], taps: Any
) -> Any:
    """A product of the two kinds of `channels`, which are padded to a tile unless the vector units are then faster.

    `taps` is how often it fetches the channels of one pixel.
    """
    padding = np.maximum(chip.tile / channels[0], 1) * np.maximum(chip.tile / channels[1], 1)
    padded = flops * np.minimum(padding, max(share / highest_share(chip), 1))
    return np.hypot(product_seconds(chip, padded, traffic, share * chip.kernel_share), taps * chip.tap_latency)


def kernel_seconds(chip: Hardware, flops: Any, traffic: Any, share: float, is_gradient: bool) -> Any:
    """Fused attention, or a kernel of the user's."""
    arithmetic = _arithmetic(chip, flops * (_KERNEL_GRADIENT if is_gradient else 1), share)
    return _KERNEL_LAUNCHES * chip.launch + (arithmetic + _memory(chip, traffic)) / chip.kernel_share


def fft_flops(count: int, points: int, is_real: bool) -> float:
    """Of `count` transforms."""
    return (2.5 if is_real else 5) * count * points * math.log2(max(2, points))
