"""A mixture of experts with a different expert on each sub-mesh, each tensor parallel there.

Run `python -m examples.moe_submeshes`.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jdist
from examples.common import eight_devices, train
from jdist import Partial, Replicate, Shard

AXES = {"ep": 2, "tp": 4}
WIDTH, HIDDEN, TOKENS = 16, 32, 64


def smooth_expert(up, down, x):
    return jax.nn.gelu(x @ up) @ down


def wavy_expert(up, down, x):
    return x + jnp.sin(x @ up) @ down


EXPERTS = [smooth_expert, wavy_expert]


def loss(params, x, y):
    gates = jax.nn.softmax(x @ params["router"])
    ups, downs, xs = (jdist.to_submeshes(array, "ep") for array in (params["up"], params["down"], x))
    gates = jdist.to_submeshes(gates, "ep", {"ep": Shard(1)})
    parts = [
        gate * expert(up[0], down[0], x)
        for expert, gate, up, down, x in zip(EXPERTS, gates, ups, downs, xs, strict=True)
    ]
    return jnp.mean((jdist.from_submeshes(parts, jdist.current_mesh(), [Partial(), Replicate()]) - y) ** 2)


def one_device_loss(params, x, y):
    gates = jax.nn.softmax(x @ params["router"])
    parts = [gates[:, i, None] * expert(params["up"][i], params["down"][i], x) for i, expert in enumerate(EXPERTS)]
    return jnp.mean((sum(parts) - y) ** 2)


def arguments(mesh):
    normal = np.random.default_rng(0).normal
    router, x = normal(size=(WIDTH, 2)), normal(size=(TOKENS, WIDTH))
    params = {"router": router, "up": normal(0, 0.3, (2, WIDTH, HIDDEN)), "down": normal(0, 0.3, (2, HIDDEN, WIDTH))}
    placements = {"router": {}, "up": [Shard(0), Shard(2)], "down": [Shard(0), Shard(1)]}
    return jdist.distribute((params, x, np.cos(x)), mesh, (placements, {}, {}))


if __name__ == "__main__":
    train(loss, *arguments(eight_devices(**AXES)))
