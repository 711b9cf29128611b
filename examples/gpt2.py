"""GPT-2 from Hugging Face, tensor parallel on 8 devices: neither its 50,257 tokens nor its 12 heads divide them.

Install the `gpt2` extra, and run `python -m examples.gpt2 "A prompt"`. It generates, fine-tunes on Python's help
topics, and generates again.
"""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors import safe_open

import jdist
from examples.common import eight_devices
from jdist import Shard

MODEL = "distilbert/distilgpt2"
SPLITS = {"wte": 0, "query": -2, "key": -2, "value": -2, "mix/weight": 0, "expand": -1, "contract/weight": 0}


class OnDisk:
    """A tensor in a safetensors file, which `distribute` reads one block at a time.

    With `heads`, dim `at` is seen as two, heads and their width, and starts at `offset` in the file.
    """

    dtype = np.dtype("float32")

    def __init__(self, tensor, at=None, heads=1, width=None, offset=0):
        self.tensor, self.at, self.offset, self.shape = tensor, at, offset, tuple(tensor.get_shape())
        if at is not None:
            self.shape = (*self.shape[:at], heads, width // heads, *self.shape[at + 1 :])

    def __getitem__(self, box):
        shape = [edge.stop - edge.start for edge in box]
        if 0 in shape:
            return np.zeros(shape, self.dtype)
        if self.at is not None:
            heads, size = box[self.at], self.shape[self.at + 1]
            box = (
                *box[: self.at],
                slice(self.offset + heads.start * size, self.offset + heads.stop * size),
                *box[self.at + 2 :],
            )
        return self.tensor[box].reshape(shape)


def load(weights, config, mesh):
    heads, width = config["n_head"], config["n_embd"]
    with safe_open(weights, framework="numpy") as file:
        names = {name.removeprefix("transformer."): name for name in file.keys()}  # noqa: SIM118

        def tensor(name, *view):
            return OnDisk(file.get_slice(names[name]), *view)

        def pair(name):
            return {"weight": tensor(f"{name}.weight"), "bias": tensor(f"{name}.bias")}

        def layer(h):
            projections = {
                name: {
                    kind: tensor(f"{h}.attn.c_attn.{kind}", at, heads, width, i * width)
                    for kind, at in (("weight", 1), ("bias", 0))
                }
                for i, name in enumerate(("query", "key", "value"))
            }
            mix = {**pair(f"{h}.attn.c_proj"), "weight": tensor(f"{h}.attn.c_proj.weight", 0, heads, width)}
            rest = {"norm1": "ln_1", "norm2": "ln_2", "expand": "mlp.c_fc", "contract": "mlp.c_proj"}
            return {**projections, "mix": mix, **{ours: pair(f"{h}.{theirs}") for ours, theirs in rest.items()}}

        params = {"wte": tensor("wte.weight"), "wpe": tensor("wpe.weight"), "norm": pair("ln_f")}
        params["layers"] = [layer(f"h.{i}") for i in range(config["n_layer"])]
        return jdist.distribute(
            params, mesh, jdist.by_path(params, {path: {"tp": Shard(dim)} for path, dim in SPLITS.items()})
        )


def logits(params, tokens):
    def norm(p, x):
        return jax.nn.standardize(x, epsilon=1e-5, algorithm="stable") * p["weight"] + p["bias"]

    def affine(p, x, dims=1):
        return jnp.tensordot(x, p["weight"], dims) + p["bias"]

    x = params["wte"][tokens] + params["wpe"][: tokens.shape[1]]
    for p in params["layers"]:
        q, k, v = (affine(p[name], norm(p["norm1"], x)) for name in ("query", "key", "value"))
        x += affine(p["mix"], jax.nn.dot_product_attention(q, k, v, is_causal=True), 2)
        x += affine(p["contract"], jax.nn.gelu(affine(p["expand"], norm(p["norm2"], x))))
    return norm(params["norm"], x) @ params["wte"].T


@jdist.spmdize
def generate(params, prompt, count):
    """The prompt, and the `count` likeliest tokens after it, one at a time."""

    def extend(at, tokens):
        return tokens.at[:, at].set(logits(params, tokens)[:, at - 1].argmax(-1))

    return jax.lax.fori_loop(prompt.shape[1], prompt.shape[1] + count, extend, jnp.pad(prompt, ((0, 0), (0, count))))


optimizer = optax.adamw(5e-5)


def loss(params, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, tokens[:, :-1]), tokens[:, 1:]).mean()


@jdist.spmdize
def step(params, state, tokens):
    value, grads = jax.value_and_grad(loss)(params, tokens)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, value


def pretrained(mesh):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    weights, config, words = (
        hf_hub_download(MODEL, name) for name in ("model.safetensors", "config.json", "tokenizer.json")
    )
    return load(weights, json.loads(Path(config).read_text()), mesh), Tokenizer.from_file(words)


def main(prompt="The function returns"):
    params, tokenizer = pretrained(eight_devices(tp=8))
    start = np.int32([tokenizer.encode(prompt).ids])
    print("before:", tokenizer.decode(generate(params, start, 20).tolist()[0]), flush=True)
    text, state = np.int32(tokenizer.encode(" ".join(topics["function"].split())).ids), optimizer.init(params)
    batch = text[: 4 * 65].reshape(4, 65)
    for i in range(8):
        params, state, value = step(params, state, batch)
        print(f"step {i + 1}: loss {value:.3f}", flush=True)
    print("after:", tokenizer.decode(generate(params, start, 20).tolist()[0]))


if __name__ == "__main__":
    main(*sys.argv[1:2])
