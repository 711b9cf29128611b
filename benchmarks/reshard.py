"""Bytes, memory and time of `redistribute`, beside XLA's own reshard and the bound: `python -m benchmarks.reshard`."""

import itertools
import random
from collections import defaultdict

import jax
import numpy as np
from scipy.stats import gmean

import jdist
from benchmarks import traffic
from benchmarks.common import print_table, temporaries, time_ratio
from benchmarks.strategies import make_mesh
from jdist import Replicate, Shard

WHOLE = np.arange(128**3, dtype="f").reshape(128, 128, 128)


def measure(mesh, src, dst, plan):
    x, target = jdist.distribute(WHOLE, mesh, src), jdist.distribute(WHOLE, mesh, dst).sharding
    ours = jax.jit(lambda x: jdist.redistribute(x, dst)).lower(x).compile()
    xla, plain = jax.jit(lambda x: x, out_shardings=target).lower(x.array).compile(), x.array
    moved = [traffic.received(c) / plan.bound_bytes for c in (ours, xla)]
    return (
        *moved,
        *(temporaries(c) / plan.block_bytes for c in (ours, xla)),
        time_ratio(lambda: ours(x), lambda: xla(plain), 9),
    )


def summary(name, results):
    ours, xla, our_memory, xla_memory, speed = np.array(results).T
    spread = [f"{gmean(column):.2f} ({column.max():.2f})" for column in (ours, xla, speed)]
    return name, len(results), *spread[:2], our_memory.max(), xla_memory.max(), spread[2]


def main():
    groups = defaultdict(list)
    for name, sizes, count in (("2×4, all", {"a": 2, "b": 4}, None), ("2×2×2, a sample", dict.fromkeys("abc", 2), 100)):
        mesh = make_mesh(sizes)
        pairs = list(
            itertools.permutations(itertools.product([Replicate(), *map(Shard, range(3))], repeat=len(sizes)), 2)
        )
        for src, dst in random.Random(0).sample(pairs, count) if count else pairs:
            plan = jdist.plan(WHOLE.shape, WHOLE.dtype, mesh, src, dst)
            if plan.bound_bytes:
                result = measure(mesh, src, dst, plan)
                kinds = " and ".join(sorted({c.kind for c in plan.collectives}))
                for group in (name, f"by {kinds}", *["where XLA moves twice the bound"] * (result[1] >= 2)):
                    groups[group].append(result)
    header = "Pairs", "Count", "Bytes / bound", "XLA's", "Temporaries, in blocks", "XLA's", "Time / XLA's"
    print_table(header, [summary(name, groups[name]) for name in sorted(groups)])


if __name__ == "__main__":
    main()
