"""One of two processes with 2 CPU devices each. `test_hosts.py` starts both: PORT INDEX SCENARIO FOLDER."""

import os
import sys

import jax
import numpy as np

port, process, scenario, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3], sys.argv[4]
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(
    coordinator_address=f"127.0.0.1:{port}",
    coordinator_bind_address=f"127.0.0.1:{port}",
    num_processes=2,
    process_id=process,
    local_device_ids=[0, 1],
    cluster_detection_method="deactivate",
    initialization_timeout=60,
    heartbeat_timeout_seconds=20,
    shutdown_timeout_seconds=20,
)

import pytest  # noqa: E402

import jdist  # noqa: E402
from benchmarks import strategies  # noqa: E402
from jdist._cli import gpt  # noqa: E402
from tests.helpers import S0, S1, P, R, check, make_mesh, normal  # noqa: E402

mesh, X = make_mesh(dp=2, tp=2, explicit=True), normal(7, 5)


def arrays():
    x = jdist.distribute(X, mesh, [S0, S1])
    assert [block.shape[0] for block in x.blocks()] == [4 - process] * 2
    check(jdist.from_blocks(x.blocks(), mesh, [S0, S1]), X)
    check(jdist.from_slabs(np.split(X, [4])[process], mesh, [S0, S1]), X, [S0, S1])
    check(jdist.from_slabs(X, mesh, [R, S0]), X)
    with pytest.raises(ValueError, match="processes gave different data"):
        jdist.from_slabs(X + process, mesh, [R, S0])
    for placements in ([S1, S0], [S0, S0], [R, R], [P, S1], [S1, S1]):
        x = jdist.redistribute(x, placements)
        check(x, X, placements)
    check(jdist.distribute_as(np.full((3, 3), np.nan), x), np.full((3, 3), np.nan, "f"))
    check(jax.grad(lambda x: jdist.from_local((jdist.to_local(x, fill=0) ** 2).sum(), [P, P]) + 0)(x), 2 * X)
    keys = jax.random.split(jax.random.key(0), 5)
    jdist.testing.assert_close(jdist.distribute(keys, mesh, [S0, S0]), keys)


def training():
    args = strategies.inputs(gpt.Sizes(37, 16, 4, 1, 8, 5))
    check(jdist.spmdize(gpt.step)(*strategies.distributed("fsdp_tp", args, mesh))[1:], jax.jit(gpt.step)(*args)[1:])


def submeshes():
    x = jdist.distribute(X, mesh, [S0, S1])

    def fn(x):
        first, second = jdist.to_submeshes(x, "dp")
        return jdist.from_submeshes([first * 2, second * second], mesh, [S0, S1])

    for mode in (lambda f: f, jax.jit, jdist.spmdize):
        check(mode(fn)(x), np.concatenate([X[:4] * 2, X[4:] ** 2]))
        check(mode(jax.grad(lambda x: fn(x).sum()))(x), np.concatenate([np.full((4, 5), 2, "f"), 2 * X[4:]]))
    first, second = jdist.to_submeshes(x, "dp")
    assert len(first.blocks()) == 2 * (process == 0)
    moved = jdist.redistribute(first, [S0], mesh=second.mesh)
    check(moved, X[:4], [S0])
    check(moved[:3] + second, X[:3] + X[4:])
    for placements in ([R, S0], [P, R]):
        check(jdist.from_submeshes(jdist.to_submeshes(x, "dp", placements), mesh, placements), X)


def checkpoints():
    x = jdist.distribute(X, mesh, [S0, S1])
    tree = {"x": x, "owed": jdist.redistribute(x, [P, R]), "part": jdist.to_submeshes(x, "dp")[1], "host": np.int32(3)}
    jdist.save(f"{folder}/c", tree)
    jdist.save(f"{folder}/c", tree, overwrite=True)
    other = jdist.distribute(X, make_mesh(x=4), [S0])
    like = {**tree, "x": other, "owed": other, "part": jdist.distribute(X[4:], jdist.submeshes(mesh, "dp")[0], [S0])}
    check(jdist.load(f"{folder}/c", like), {"x": X, "owed": X, "part": X[4:], "host": np.int32(3)})


def killed():
    x = jdist.distribute(X, mesh, [S0, S1])
    check(x.sum(), X.sum())
    print("ready", flush=True)
    if process == 1:
        os.kill(os.getpid(), 9)
    for _ in range(1000):
        float(x.sum())


for name in scenario.split(","):
    globals()[name]()
    print(f"{name} passed", flush=True)
