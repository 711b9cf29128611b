"""Causal ring attention in local code, on a sequence that does not divide the mesh.

Run `python -m examples.ring_attention`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdist
from examples.common import eight_devices, train
from jdist import Shard

AXES = {"dp": 2, "sp": 4}
BATCH, LENGTH, WIDTH = 4, 30, 16
PLACEMENTS = [Shard(0), Shard(1)]


def ring_attention(q, k, v):
    """Keys and values go round the ring, while each device keeps a running softmax for its own queries."""
    shape, size = q.shape, lax.axis_size("sp")
    q, k, v = jdist.to_local((q, k, v), PLACEMENTS, fill=0)
    mine = theirs = jdist.local_indices(shape, PLACEMENTS)[1]
    top, total, out = -1e30, 0.0, 0.0
    for hop in range(size):
        if hop:
            k, v, theirs = lax.ppermute((k, v, theirs), "sp", [(i, (i + 1) % size) for i in range(size)])
        # Padding comes after every real position, so the causal mask hides it too.
        scores = jnp.where(theirs <= mine[:, None], q @ k.mT / shape[-1] ** 0.5, -jnp.inf)
        new_top = lax.stop_gradient(jnp.maximum(top, scores.max(-1, keepdims=True)))
        weights, decay, top = jnp.exp(scores - new_top), jnp.exp(top - new_top), new_top
        total, out = total * decay + weights.sum(-1, keepdims=True), out * decay + weights @ v
    return jdist.from_local(out / total, PLACEMENTS, shape=shape)


def plain_attention(q, k, v):
    return jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), q @ k.mT / q.shape[-1] ** 0.5, -jnp.inf)) @ v


def loss(params, x, y, attention=ring_attention):
    return jnp.mean((attention(x @ params["q"], x @ params["k"], x @ params["v"]) - y) ** 2)


def one_device_loss(params, x, y):
    return loss(params, x, y, plain_attention)


def arguments(mesh):
    normal = np.random.default_rng(0).normal
    params, x = {name: normal(0, 0.3, (WIDTH, WIDTH)) for name in "qkv"}, normal(size=(BATCH, LENGTH, WIDTH))
    return jdist.distribute((params, x, x), mesh, ({}, PLACEMENTS, PLACEMENTS))


if __name__ == "__main__":
    train(loss, *arguments(eight_devices(**AXES)))
