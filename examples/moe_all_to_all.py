"""A top-2 mixture of experts. Each device routes its own tokens, and an all-to-all takes them to their experts.

Run `python -m examples.moe_all_to_all`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdist
from examples.common import eight_devices, train
from jdist import Shard

AXES = {"dp": 2, "ep": 4}
EXPERTS, WIDTH, HIDDEN, TOKENS = 8, 16, 32, 128
TOKEN_PLACEMENTS, EXPERT_PLACEMENTS = [Shard(0), Shard(0)], {"ep": Shard(0)}


def route(router, x):
    """For each token, its two experts and their weights."""
    scores, chosen = lax.top_k(x @ router, 2)
    return chosen, jax.nn.softmax(scores)


def experts(up, down, x):
    """`x` has a row of tokens for each expert."""
    return jax.nn.gelu(x @ up) @ down


def local_layer(router, up, down, x):
    chosen, weights = route(router, x)
    # Each expert has room for all of this device's tokens, so none is ever dropped.
    place = jnp.arange(len(x))[:, None]
    outgoing = jnp.zeros((EXPERTS, *x.shape), x.dtype).at[chosen, place].add(x[:, None])
    incoming = lax.all_to_all(outgoing, "ep", 0, 1, tiled=True)
    answers = lax.all_to_all(experts(up, down, incoming), "ep", 1, 0, tiled=True)
    return (answers[chosen, place] * weights[..., None]).sum(1)


def loss(params, x, y):
    layer = jdist.local_map(local_layer, TOKEN_PLACEMENTS, ({}, EXPERT_PLACEMENTS, EXPERT_PLACEMENTS, TOKEN_PLACEMENTS))
    return jnp.mean((layer(params["router"], params["up"], params["down"], x) - y) ** 2)


def one_device_loss(params, x, y):
    chosen, weights = route(params["router"], x)
    answers = experts(params["up"], params["down"], x[None])[chosen, jnp.arange(len(x))[:, None]]
    return jnp.mean(((answers * weights[..., None]).sum(1) - y) ** 2)


def arguments(mesh):
    normal = np.random.default_rng(0).normal
    router, x = normal(size=(WIDTH, EXPERTS)), normal(size=(TOKENS, WIDTH))
    params = {
        "router": router,
        "up": normal(0, 0.3, (EXPERTS, WIDTH, HIDDEN)),
        "down": normal(0, 0.3, (EXPERTS, HIDDEN, WIDTH)),
    }
    placements = {"router": {}, "up": EXPERT_PLACEMENTS, "down": EXPERT_PLACEMENTS}
    return jdist.distribute((params, x, np.sin(x)), mesh, (placements, TOKEN_PLACEMENTS, TOKEN_PLACEMENTS))


if __name__ == "__main__":
    train(loss, *arguments(eight_devices(**AXES)))
