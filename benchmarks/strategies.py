"""The GPT step under each way of placing it, and the same step as an expert would write it for one device's blocks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jdist
from jdist import Shard
from jdist._cli import gpt

MESHES = {"dp": {"dp": 8}, "fsdp": {"dp": 8}, "tp": {"tp": 8}, "fsdp_tp": {"dp": 2, "tp": 4}, "accumulate": {"dp": 8}}
MICRO_BATCHES = 4


def make_mesh(sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def placements(params, mesh, fsdp):
    """Tensor parallel along `tp`, if the mesh has it; with `fsdp`, the width of each matrix is split along `dp`."""
    split = gpt.tensor_parallel(params, "tp") if "tp" in mesh.axis_names else jax.tree.map(lambda _: None, params)

    def one(path, _, given):
        name = jax.tree_util.keystr(path)
        if not fsdp or "bias" in name or "norm" in name:
            return given or {}
        leading = -3 if any(word in name for word in ("query", "key", "value")) else -2 if "expand" in name else -1
        return {**(given or {}), "dp": Shard(leading)}

    return jax.tree.map_with_path(one, params, split)


def inputs(sizes):
    params = jax.jit(gpt.init, static_argnums=1)(jax.random.key(0), sizes)
    tokens = np.random.default_rng(0).integers(sizes.vocabulary, size=(sizes.batch, sizes.length + 1), dtype=np.int32)
    return params, gpt.optimizer.init(params), tokens


def distributed(name, args, mesh=None):
    """The arguments of the step, placed for the strategy `name`."""
    mesh, (params, state, tokens) = mesh or make_mesh(MESHES[name]), args
    params = jdist.distribute(params, mesh, placements(params, mesh, "fsdp" in name))
    batch = {"dp": Shard(-2)} if "dp" in mesh.axis_names else {}
    return params, *jdist.distribute((state, tokens), mesh, (jdist.placements_like(state, params), batch))


def accumulating_step(params, state, tokens):
    def add(total, micro_batch):
        return jax.tree.map(jnp.add, total, jax.value_and_grad(gpt.loss)(params, micro_batch)), None

    total = lax.scan(add, jax.tree.map(jnp.zeros_like, (0.0, params)), tokens)[0]
    return gpt.update(params, state, *jax.tree.map(lambda x: x / len(tokens), total))


def micro_batched(args):
    return *args[:2], args[2].reshape(MICRO_BATCHES, -1, args[2].shape[-1])


def constrained_step(mesh):
    """For XLA's partitioner: the plain model, with the activations held to a split of the batch."""

    def hold(x):
        return lax.with_sharding_constraint(x, NamedSharding(mesh, P("dp" if "dp" in mesh.axis_names else None)))

    def layer(p, x):
        x = hold(x + gpt.attend(p, hold(gpt.normalize(p["norm1"], x))) + p["mix"]["bias"])
        return hold(x + gpt.feed_forward(p, hold(gpt.normalize(p["norm2"], x))) + p["contract"]["bias"])

    loss = functools.partial(gpt.loss, run_layers=lambda layers, x: gpt.each_layer(layers, hold(x), layer))
    return lambda params, state, tokens: gpt.update(params, state, *jax.value_and_grad(loss)(params, tokens))


def by_hand(mesh, specs, token_spec):
    """Megatron's layers and vocabulary-parallel loss, with each weight gathered once: the textbook bytes."""
    dp, tp = (tuple(a for a in mesh.axis_names if a == name) for name in ("dp", "tp"))

    def whole_along_dp(weight, spec):
        if "dp" in spec:
            return lax.all_gather(weight, "dp", axis=tuple(spec).index("dp"), tiled=True)
        return lax.pcast(weight, dp, to="varying")

    def add_up(x):
        return lax.psum(x, tp) if tp else x

    def entering(p, x):
        return lax.pcast(gpt.normalize(p, x), tp, to="varying")

    def loss(params, tokens):
        table = params["tokens"]
        rows = tokens - len(table) * lax.axis_index(tp) if tp else tokens
        held = (rows >= 0) & (rows < len(table))
        x = add_up(jnp.where(held[:, :-1, None], table[rows[:, :-1]], 0)) + params["positions"]
        for p in params["layers"]:
            x = x + add_up(gpt.attend(p, entering(p["norm1"], x))) + p["mix"]["bias"]
            x = x + add_up(gpt.feed_forward(p, entering(p["norm2"], x))) + p["contract"]["bias"]
        logits = entering(params["norm"], x) @ table.T
        top = lax.stop_gradient(logits).max(-1, keepdims=True)
        logits -= lax.pmax(top, tp) if tp else top
        right = jnp.where(held[:, 1:], jnp.take_along_axis(logits, rows[:, 1:, None], -1, mode="clip")[..., 0], 0)
        return (jnp.log(add_up(jnp.exp(logits).sum(-1))) - add_up(right)).mean()

    def total(params, tokens):
        params = jax.tree.map(whole_along_dp, params, specs)
        if tokens.ndim == 2:
            return lax.pmean(loss(params, tokens), dp) if dp else loss(params, tokens)
        return lax.pmean(lax.map(jax.checkpoint(functools.partial(loss, params)), tokens).mean(), dp)

    both = jax.shard_map(jax.value_and_grad(total), mesh=mesh, in_specs=(specs, token_spec), out_specs=(P(), specs))
    return lambda params, state, tokens: gpt.update(params, state, *both(params, tokens))


def stacked(params):
    """With the layers' weights stacked, for a scan."""
    return {**params, "layers": jax.tree.map(lambda *xs: jnp.stack(xs), *params["layers"])}


LAYER_LOOPS = {
    "plain": gpt.each_layer,
    "checkpoint": functools.partial(gpt.each_layer, layer=jax.checkpoint(gpt.layer)),
    "scan": lambda layers, x: lax.scan(lambda x, p: (gpt.layer(p, x), None), x, layers)[0],
    "scan, checkpoint": lambda layers, x: lax.scan(jax.checkpoint(lambda x, p: (gpt.layer(p, x), None)), x, layers)[0],
}


def step_with(run_layers):
    def step(params, state, tokens):
        return gpt.update(params, state, *jax.value_and_grad(gpt.loss)(params, tokens, run_layers))

    return step


def shapes(sizes, stack=False):
    def make():
        params = gpt.init(jax.random.key(0), sizes)
        params = stacked(params) if stack else params
        return params, gpt.optimizer.init(params), jnp.zeros((sizes.batch, sizes.length + 1), np.int32)

    return jax.eval_shape(make)
