"""A cached eager call, against one JAX op on the same sharded array: `python -m benchmarks.eager`."""

import jax
import numpy as np

import jdist
from benchmarks.common import print_table, time_ratio
from benchmarks.strategies import make_mesh
from jdist import Partial, Shard


def main():
    placements = [Shard(0), Shard(1)]
    x = jdist.distribute(np.ones((64, 64), "f"), make_mesh({"dp": 2, "tp": 4}), placements)
    plain, block = x.array, jdist.to_local(x) * 2
    calls = {
        "`x + x`": lambda: x + x,
        "`x * 2.0`": lambda: x * 2.0,
        "`to_local(x)`": lambda: jdist.to_local(x),
        "`block + block`": lambda: block + block,
        "`from_local(block)`, as it was": lambda: jdist.from_local(block, placements),
        "`from_local(block)`, on other dims": lambda: jdist.from_local(block, placements[::-1]),
        "`from_local(block)`, as terms": lambda: jdist.from_local(block, [Partial(), Partial()]),
    }
    rows = [
        (name, time_ratio(call, (lambda: plain * 2.0) if "2.0" in name else (lambda: plain + plain), 2001))
        for name, call in calls.items()
    ]
    print_table((f"Call, on JAX {jax.__version__}", "Time / one JAX op"), rows)


if __name__ == "__main__":
    main()
