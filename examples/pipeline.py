"""A two-stage pipeline over micro-batches. Each stage runs on its own sub-mesh, data parallel there.

Run `python -m examples.pipeline`.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jdist
from examples.common import eight_devices, train
from jdist import Shard

AXES = {"stage": 2, "dp": 4}
WIDTH, MICRO_BATCHES, ROWS = 16, 4, 8


def first_stage(w, x):
    return jax.nn.gelu(x @ w)


def second_stage(w, hidden, y):
    return jnp.mean((hidden @ w - y) ** 2)


def loss(weights, xs, ys):
    (first,), (second,) = jdist.to_submeshes(weights, "stage")
    downstream = jdist.submeshes(jdist.current_mesh(), "stage")[1]
    total, in_flight = 0.0, None
    # At tick t the first stage works on micro-batch t, while the second works on the one before.
    for t in range(MICRO_BATCHES + 1):
        hidden = first_stage(first, xs[t]) if t < MICRO_BATCHES else None
        if in_flight is not None:
            total += second_stage(second, in_flight, ys[t - 1])
        in_flight = jdist.redistribute(hidden, [Shard(0)], mesh=downstream)
    return total / MICRO_BATCHES


def one_device_loss(weights, xs, ys):
    return second_stage(weights[1], first_stage(weights[0], xs), ys)


def arguments(mesh):
    normal = np.random.default_rng(0).normal
    weights, xs = normal(0, 0.3, (2, WIDTH, WIDTH)), normal(size=(MICRO_BATCHES, ROWS, WIDTH))
    return jdist.distribute((weights, xs, np.abs(xs)), mesh, ({"stage": Shard(0)}, {"dp": Shard(1)}, {"dp": Shard(1)}))


if __name__ == "__main__":
    train(loss, *arguments(eight_devices(**AXES)))
