"""FSDP's temporaries at 2 and 20 layers, in whole layers of weights: `python -m benchmarks.memory`."""

import jax

import jdist
from benchmarks import strategies
from benchmarks.common import print_table, temporaries
from jdist._cli import gpt

SIZES = gpt.Sizes(width=256, length=16, batch=64)


def measure(loop, layers, devices):
    mesh = jax.make_mesh((devices,), ("dp",), devices=jax.devices()[:devices])
    args = strategies.distributed("fsdp", strategies.shapes(SIZES._replace(layers=layers), "scan" in loop), mesh)
    step = jax.jit(jdist.spmdize(strategies.step_with(strategies.LAYER_LOOPS[loop])), donate_argnums=(0, 1))
    return temporaries(step.lower(*args).compile()) / (12 * SIZES.width**2 * 4)


if __name__ == "__main__":
    header = "Layers run by", "2 layers, 8 devices", "20 layers, 8 devices", "20 layers, 2 devices"
    print_table(
        header, ((loop, *(measure(loop, *at) for at in ((2, 8), (20, 8), (20, 2)))) for loop in strategies.LAYER_LOOPS)
    )
