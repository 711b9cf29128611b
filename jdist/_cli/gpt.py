"""A small GPT with tied embeddings, written for one device. Only `tensor_parallel` knows of meshes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jdist

Params = dict[str, Any]


class Sizes(NamedTuple):
    vocabulary: int = 512
    width: int = 128
    heads: int = 8
    layers: int = 2
    length: int = 64
    batch: int = 32


def init(key: Array, sizes: Sizes) -> Params:
    width, per_head = sizes.width, (sizes.heads, sizes.width // sizes.heads)
    keys = iter(jax.random.split(key, 2 + 6 * sizes.layers))

    def matrix(*shape: int) -> Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    def affine(fan_in: tuple[int, ...], fan_out: tuple[int, ...]) -> Params:
        return {"weight": matrix(*fan_in, *fan_out), "bias": jnp.zeros(fan_out)}

    def norm() -> Params:
        return {"gain": jnp.ones(width), "bias": jnp.zeros(width)}

    def layer() -> Params:
        attention = {name: affine((width,), per_head) for name in ("query", "key", "value")}
        mlp = {"expand": affine((width,), (4 * width,)), "contract": affine((4 * width,), (width,))}
        return {"norm1": norm(), **attention, "mix": affine(per_head, (width,)), "norm2": norm(), **mlp}

    embeddings = {"tokens": matrix(sizes.vocabulary, width), "positions": matrix(sizes.length, width)}
    return {**embeddings, "layers": [layer() for _ in range(sizes.layers)], "norm": norm()}


def normalize(p: Params, x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return p["gain"] * centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5) + p["bias"]


def attend(p: Params, x: Array) -> Array:
    """Causal attention, without the bias of its last projection."""
    q, k, v = (jnp.tensordot(x, p[name]["weight"], 1) + p[name]["bias"] for name in ("query", "key", "value"))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf)
    return jnp.tensordot(jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v), p["mix"]["weight"], 2)


def feed_forward(p: Params, x: Array) -> Array:
    """Without the bias of its last projection."""
    return jax.nn.gelu(x @ p["expand"]["weight"] + p["expand"]["bias"]) @ p["contract"]["weight"]


def layer(p: Params, x: Array) -> Array:
    x = x + attend(p, normalize(p["norm1"], x)) + p["mix"]["bias"]
    return x + feed_forward(p, normalize(p["norm2"], x)) + p["contract"]["bias"]


def each_layer(layers: list[Params], x: Array, layer: Callable[[Params, Array], Array] = layer) -> Array:
    for p in layers:
        x = layer(p, x)
    return x


def loss(params: Params, tokens: Array, run_layers: Callable[[Any, Array], Array] = each_layer) -> Array:
    x = run_layers(params["layers"], params["tokens"][tokens[:, :-1]] + params["positions"])
    logits = normalize(params["norm"], x) @ params["tokens"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3, weight_decay=0.01))


def update(params: Params, state: Any, value: Array, grads: Params) -> tuple[Any, Any, Array]:
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, value


def step(params: Params, state: Any, tokens: Array) -> tuple[Any, Any, Array]:
    return update(params, state, *jax.value_and_grad(loss)(params, tokens))


def tensor_parallel(params: Params, axis: str) -> Any:
    """Placements that split the vocabulary, the heads and the hidden units."""
    first, last, heads = ({axis: jdist.Shard(dim)} for dim in (0, -1, -2))
    patterns = {"tokens": first, "mix/weight": {axis: jdist.Shard(-3)}, "contract/weight": heads, "expand": last}
    return jdist.by_path(params, patterns | dict.fromkeys(("query", "key", "value"), heads))
