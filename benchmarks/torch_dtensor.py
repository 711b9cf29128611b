"""Eager calls beside PyTorch's DTensor on gloo, each on 2 CPU devices: `python -m benchmarks.torch_dtensor`.

It needs PyTorch, which runs as 2 processes that talk over the loopback address. jdist's devices share one process.
"""

import os
import socket
import tempfile

import numpy as np
import torch
import torch.distributed.tensor as dt

import jdist
from benchmarks.common import print_table, seconds
from benchmarks.strategies import make_mesh

WHOLE = np.ones((1024, 1024), "f")


def timings(x, shard, replicate, redistribute, wait):
    calls = {
        "`x + x`": lambda: x + x,
        "Shard(0) to Shard(1)": lambda: redistribute(x, [shard(1)]),
        "Shard(0) to Replicate": lambda: redistribute(x, [replicate()]),
    }
    return {
        name: float(np.median([seconds(lambda call=call: wait(call())) for _ in range(101)]))
        for name, call in calls.items()
    }


def pytorch_process(rank, folder, results):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    x = dt.distribute_tensor(torch.from_numpy(WHOLE), dt.init_device_mesh("cpu", (2,)), [dt.Shard(0)])
    found = timings(
        x, dt.Shard, dt.Replicate, lambda x, to: x.redistribute(placements=to), lambda y: y.to_local()[0, 0].item()
    )
    if rank == 0:
        results.put(found)
    torch.distributed.destroy_process_group()


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(pytorch_process, (folder, results), nprocs=2)
    theirs, x = results.get(), jdist.distribute(WHOLE, make_mesh({"x": 2}), [jdist.Shard(0)])
    ours = timings(x, jdist.Shard, jdist.Replicate, jdist.redistribute, lambda y: y)
    print_table(("Call", f"Time / PyTorch {torch.__version__}'s"), [(name, ours[name] / theirs[name]) for name in ours])


if __name__ == "__main__":
    main()
