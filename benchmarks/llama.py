"""A decoder and its AdamW step, written for one device, with the usual FSDP and tensor-parallel placements.

By default it is a Llama. `Model` also describes the GPTs and the mixtures of experts of `published.py`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jdist


@dataclasses.dataclass(frozen=True)
class Model:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocab: int
    head: int = 128
    activation: Callable = jax.nn.silu
    gated: bool = True
    tied: bool = False  # Whether the logits use the embeddings.
    rotary: bool = True
    experts: int = 0  # If there are any, `hidden` is that of one, and the `Parallelism` needs a `mixture`.
    top_k: int = 1
    shared_expert: bool = False  # Whether every token also goes through one more.
    latent: tuple[int, int, int] | None = (
        None  # For latent attention: the ranks of queries and keys, and a value's width.
    )
    # What each layer keeps for its backward pass, beside its input: a policy for `jax.checkpoint`.
    saves: Callable | None = None


LLAMA3_8B = Model(32, 4096, 14336, 32, 8, 128256)
LLAMA3_70B = Model(80, 8192, 28672, 64, 8, 128256)

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))


def _weights(model):
    """For each weight, the names of its dims."""
    layers = {"attention_norm": "l g", "mlp_norm": "l g", "q": "l d h e", "k": "l d kv e", "v": "l d kv e"}
    layers |= {"out": "l h e d", "up": "l d f", "down": "l f d"} | ({"gate": "l d f"} if model.gated else {})
    if model.experts:
        layers |= {"router": "l g r", "gate": "l x d f", "up": "l x d f", "down": "l x f d"}
    if model.shared_expert:
        layers |= {"shared_gate": "l d f", "shared_up": "l d f", "shared_down": "l f d"}
    if model.latent:
        layers |= {"to_q": "l d cq", "to_kv": "l d ckv", "q": "l cq h e", "k": "l ckv kv e"}
        layers |= {"v": "l ckv kv ev", "out": "l h ev d"}
    return {"embed": "v d", "norm": "g", "layers": layers} | ({} if model.tied else {"unembed": "d v"})


def shapes(model, batch, length):
    """The arguments of `step`: float32 parameters with the layers stacked, AdamW's state, and tokens."""
    sizes = {"l": model.layers, "d": model.width, "g": model.width, "f": model.hidden, "v": model.vocab}
    sizes |= {"h": model.heads, "kv": model.kv_heads, "e": model.head, "x": model.experts, "r": model.experts}
    sizes |= dict(zip(("cq", "ckv", "ev"), model.latent or (), strict=False))
    params = jax.tree.map(lambda dims: jax.ShapeDtypeStruct([sizes[d] for d in dims.split()], "f"), _weights(model))
    return params, jax.eval_shape(OPTIMIZER.init, params), jax.ShapeDtypeStruct((batch, length + 1), "int32")


def specs(model, fsdp="fsdp", tp="tp"):
    """For the parameters. FSDP shards the width, and tensor parallelism the heads, hidden units and vocabulary."""
    axes = {"d": fsdp, "h": tp, "kv": tp, "f": tp, "v": tp, "x": "ep"}
    return jax.tree.map(lambda dims: P(*map(axes.get, dims.split())), _weights(model))


def placed(model, batch, length, fsdp, tp):
    """The arguments of `step`, as shapes on an abstract mesh."""
    mesh, (params, state, tokens) = AbstractMesh((fsdp, tp), ("fsdp", "tp")), shapes(model, batch, length)
    params = jdist.distribute(params, mesh, specs(model))
    state = jdist.distribute(state, mesh, jdist.placements_like(state, params))
    return params, state, jdist.distribute(tokens, mesh, P("fsdp"))


def weight_flops(model, batch, length):
    """Of the products with weights, forward and backward, with nothing recomputed."""
    weights = jax.tree.leaves(shapes(model, batch, length)[0]["layers"])
    return 6 * batch * length * (sum(w.size for w in weights if w.ndim > 2) + model.vocab * model.width)


def causal_flops(q, k, v):
    """Of a fused kernel's two products, in which the tiles above the diagonal are skipped."""
    return 2 * math.prod(q) * k[1]


def _attend(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


# It stands for a fused kernel, which saves only its operands and never writes the scores to memory.
attention = jdist.with_rule(
    jax.checkpoint(_attend), "b q h e, b k h e, b k h e -> b q h e", flops=causal_flops, shard="h"
)


def norm(x, gain):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * gain


def rotate(x, first_position=0):
    half = x.shape[-1] // 2
    angles = jnp.outer(first_position + jnp.arange(x.shape[1]), 1e4 ** (-jnp.arange(half) / half))[:, None]
    cos, sin, first, second = (
        jnp.cos(angles).astype(x.dtype),
        jnp.sin(angles).astype(x.dtype),
        x[..., :half],
        x[..., half:],
    )
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)


class Parallelism:
    """The places where a hand-written strategy steps in. This one leaves all to the planner."""

    def residual(self, x):
        return x

    def multiply(self, x, w, dims):
        return jnp.tensordot(x, w, dims)

    def expand(self, x, *weights):
        """The products of the residual stream with weights whose first dim is the width."""
        return [self.multiply(x, w, 1) for w in weights]

    def contract(self, x, w):
        """The product that leads back to the residual stream."""
        return self.multiply(x, w, w.ndim - 1)

    def logits(self, x, w):
        return self.expand(x, w)[0]

    def attend(self, q, k, v):
        return attention(q, k, v)

    def checkpoint(self, layer, saves):
        return jax.checkpoint(layer, policy=saves)

    def stack(self, layer, x, layers):
        return jax.lax.scan(lambda x, weights: (layer(x, weights), None), x, layers)[0]

    def over_tokens(self, mean, x, targets):
        return mean(x, targets)

    def value_and_grad(self, loss, params, tokens):
        return jax.value_and_grad(loss)(params, tokens)


def layer(model, parallel, x, weights):
    """For policies of remat, `x` is named "input", and each product with a weight has that weight's name."""
    x = checkpoint_name(x, "input")
    w = jax.tree.map(lambda weight: weight.astype(x.dtype), weights)

    def expand(x, *names):
        names = [name for name in names if name in w]
        return list(map(checkpoint_name, parallel.expand(x, *(w[name] for name in names)), names))

    def add(x, y, name):
        return parallel.residual(x + checkpoint_name(parallel.contract(y, w[name]), name))

    normed = norm(x, w["attention_norm"])
    if model.latent:
        for_q, for_kv = expand(normed, "to_q", "to_kv")
        q, k, v = *expand(for_q, "q"), *expand(for_kv, "k", "v")
    else:
        q, k, v = expand(normed, "q", "k", "v")
    q, k = (rotate(q), rotate(k)) if model.rotary else (q, k)
    x = add(x, parallel.attend(q, k, v), "out")
    if model.experts:
        return parallel.residual(x + parallel.mixture(model, norm(x, w["mlp_norm"]), w))
    first, *rest = expand(norm(x, w["mlp_norm"]), "gate", "up")
    return add(x, math.prod(rest, start=model.activation(first)), "down")


def loss(model, parallel, params, tokens, dtype=jnp.bfloat16):
    embed = params["embed"].astype(dtype)
    one_layer = parallel.checkpoint(functools.partial(layer, model, parallel), model.saves)
    x = parallel.stack(one_layer, parallel.residual(embed[tokens[:, :-1]]), params["layers"])
    unembed = embed.T if model.tied else params["unembed"].astype(x.dtype)

    def cross_entropy(x, targets):
        logits = parallel.logits(norm(x, params["norm"].astype(x.dtype)), unembed).astype(jnp.float32)
        is_next = jnp.arange(model.vocab) == targets[..., None]
        return (jax.nn.logsumexp(logits, -1) - jnp.where(is_next, logits, 0).sum(-1)).mean()

    return parallel.over_tokens(cross_entropy, x, tokens[:, 1:])


def training_step(model, parallel=None, dtype=jnp.bfloat16):
    """`step(params, state, tokens)`, which gives the new parameters and state, and the loss."""
    parallel = parallel or Parallelism()

    def step(params, state, tokens):
        value, grads = parallel.value_and_grad(functools.partial(loss, model, parallel, dtype=dtype), params, tokens)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step
