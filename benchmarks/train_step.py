"""The GPT step under jdist, XLA's partitioner and a hand-written `shard_map`: `python -m benchmarks.train_step`."""

import time

import jax

import jdist
from benchmarks import strategies, traffic
from benchmarks.common import print_table, temporaries, time_ratio
from jdist._cli import gpt

NAMES = {
    "dp": "data parallel",
    "fsdp": "FSDP",
    "tp": "tensor parallel",
    "fsdp_tp": "FSDP × tensor",
    "accumulate": "data parallel, 4 micro-batches in a scan",
}


def build(fn, args, **options):
    jax.clear_caches()
    start = time.perf_counter()
    return jax.jit(fn, **options).lower(*args).compile(), time.perf_counter() - start


def measure(name):
    step, args = gpt.step, strategies.inputs(gpt.Sizes())
    if name == "accumulate":
        step, args = strategies.accumulating_step, strategies.micro_batched(args)
    placed = strategies.distributed(name, args)
    mesh, plain = (
        placed[2].mesh,
        jax.tree.map(lambda x: x.array, placed, is_leaf=lambda x: isinstance(x, jdist.DTensor)),
    )
    specs = jax.tree.map(lambda x: x.sharding.spec, plain)
    outs = {"out_shardings": (*jax.tree.map(lambda x: x.sharding, plain[:2]), jax.NamedSharding(mesh, jax.P()))}
    (xla, xla_seconds), (ours, our_seconds) = build(step, plain, **outs), build(jdist.spmdize(step), placed)
    hand, _ = build(strategies.by_hand(mesh, specs[0], specs[2]), plain, **outs)
    held = traffic.received(build(strategies.constrained_step(mesh), plain, **outs)[0]) if "fsdp" in name else ""
    moved = traffic.received(xla), held, traffic.received(hand), traffic.received(ours)
    speeds = [time_ratio(lambda: ours(*placed), lambda other=other: other(*plain)) for other in (hand, xla)]
    return moved, (*speeds, temporaries(ours) / temporaries(hand), our_seconds / xla_seconds)


def main():
    results = {label: measure(name) for name, label in NAMES.items()}
    header = "Strategy", "XLA's partitioner", "XLA, constraints added by hand", "Hand-written `shard_map`", "jdist"
    print_table(header, [(label, *moved) for label, (moved, _) in results.items()])
    header = (
        "Strategy",
        "Time / hand-written",
        "Time / XLA's",
        "Temporaries / hand-written",
        "Trace and compile / XLA's",
    )
    print_table(header, [(label, *ratios) for label, (_, ratios) in results.items()])


if __name__ == "__main__":
    main()
