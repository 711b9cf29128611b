"""Plain programs that hold far more than they must, none of them a transformer.

Each returns a function, its weights, its data, and the share of its temporaries that rewrites by hand would leave.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from tests.helpers import normal


def integers(high, *shape):
    return np.random.default_rng(high).integers(high, size=shape, dtype="i")


def pairwise_energy():
    def energy(scale, x):
        apart = x[:, None] - x[None]
        return (1 / jnp.sqrt((scale * apart**2).sum(-1) + 0.1)).sum()

    return jax.value_and_grad(energy, (0, 1)), np.ones(3, "f"), [normal(502, 3)], 0.15


def kernel_regression_with_no_gradient():
    def predict(known, x):
        near = jax.nn.softmax(-jnp.square(x[:, None] - known["x"]).sum(-1))
        return near @ known["y"]

    return predict, {"x": normal(1000, 4), "y": normal(1000, 2)}, [normal(1006, 4)], 0.15


def clipped_gradients_of_each_example():
    def loss(w, x):
        return jnp.square(jnp.tanh(x @ w[0]) @ w[1] - x).sum()

    def step(w, x):
        grads = jax.vmap(jax.grad(loss), (None, 0))(w, x)
        norms = jnp.sqrt(sum(jnp.square(g).sum((1, 2)) for g in grads))
        return [(g / jnp.maximum(norms, 1)[:, None, None]).mean(0) for g in grads]

    return step, [normal(32, 64) / 8, normal(64, 32) / 8], [normal(256, 32)], 0.15


def lstm():
    def loss(w, x):
        def cell(state, x):
            i, f, o, g = jnp.split(jnp.concatenate([x, state[0]], -1) @ w, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

        zeros = jnp.zeros((len(x), 64))
        return lax.scan(cell, (zeros, zeros), x.swapaxes(0, 1))[0][0].sum()

    return jax.grad(loss), normal(68, 256) / 8, [normal(2, 301, 4)], 0.3


def convolutions_with_batch_statistics():
    def loss(w, x):
        for kernel in w:
            y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            x = x + jax.nn.gelu((y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2)) + 1e-3))
        return jnp.square(x).mean()

    return jax.value_and_grad(loss), [normal(3, 3, 8, 8, seed=i) / 8 for i in range(10)], [normal(8, 24, 24, 8)], 0.6


def messages_on_a_graph():
    def loss(w, senders, receivers):
        def layer(h, w):
            messages = jax.nn.silu(jnp.concatenate([h[senders], h[receivers]], -1) @ w["up"]) @ w["down"]
            return h + jax.ops.segment_sum(messages, receivers, len(h)) / 64, None

        return jnp.square(lax.scan(layer, w["nodes"], w["layers"])[0]).mean()

    w = {"nodes": normal(64, 8), "layers": {"up": normal(3, 16, 64) / 4, "down": normal(3, 64, 8) / 8}}
    return jax.value_and_grad(loss), w, [integers(64, 4000), integers(63, 4000)], 0.15


def rays_with_random_samples():
    def loss(w, rays):
        depths = jnp.linspace(0, 1, 32) + jax.random.uniform(jax.random.key(0), (len(rays), 32)) / 32
        out = jax.nn.relu(jnp.sin((rays[:, None] * depths[..., None]) @ w[0]) @ w[1]) @ w[2]
        density = jax.nn.softplus(out[..., 0])
        return jnp.square(((jnp.exp(-density.cumsum(1)) * density)[..., None] * out[..., 1:]).sum(1) - rays).mean()

    return jax.value_and_grad(loss), [normal(3, 32), normal(32, 32) / 6, normal(32, 4) / 6], [normal(300, 3)], 0.15


def sinkhorn():
    def loss(y, x):
        cost = jnp.square(x[:, None] - y).sum(-1)

        def trip(f, _):
            g = -jax.nn.logsumexp(f[:, None] - cost, 0)
            return -jax.nn.logsumexp(g - cost, 1), None

        return jnp.sin(lax.scan(trip, jnp.zeros(len(x)), length=20)[0]).sum()

    return jax.grad(loss), normal(128, 2), [normal(256, 2)], 0.25


def contrastive_loss():
    def loss(w, x, y):
        logits = (x @ w[0]) @ (y @ w[1]).T
        return -sum(jnp.diag(jax.nn.log_softmax(logits, dim)).mean() for dim in (0, 1))

    return jax.value_and_grad(loss), [normal(4, 4) / 2, normal(3, 4) / 2], [normal(1002, 4), normal(1002, 3)], 0.3


def two_rows_and_a_large_vocabulary():
    def loss(w, x, y):
        logits = (jnp.tanh(x @ w[0]) @ w[1]) @ w[2]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    w = [normal(8, 8), normal(8, 2) / 3, normal(2, 20011)]
    return jax.value_and_grad(loss), w, [normal(2, 31, 8), integers(20011, 2, 31)], 0.3


def a_checkpoint_that_is_not_enough():
    def loss(w, x):
        layer = jax.checkpoint(lambda x, w: (x + jax.nn.gelu(x @ w) @ w.T, None))
        return jnp.square(lax.scan(layer, x, w)[0]).mean()

    return jax.value_and_grad(loss), normal(3, 8, 256) / 32, [normal(1024, 8)], 0.2


CASES = [
    pairwise_energy,
    kernel_regression_with_no_gradient,
    clipped_gradients_of_each_example,
    lstm,
    convolutions_with_batch_statistics,
    messages_on_a_graph,
    rays_with_random_samples,
    sinkhorn,
    contrastive_loss,
    two_rows_and_a_large_vocabulary,
    a_checkpoint_that_is_not_enough,
]
