"""The unannotated GPT step moves the textbook bytes, under every way of placing it."""

import math

import jax
import numpy as np
import pytest

import jdist
from benchmarks import strategies, traffic
from jdist._cli import gpt
from tests.helpers import S0, S1, check, compiled, make_mesh
from tests.test_eager import no_compiles

pytestmark = pytest.mark.integration

SIZES = gpt.Sizes(vocabulary=96, width=32, heads=8, layers=1, length=16, batch=32)


def nbytes(tree):
    return sum(4 * math.prod(x.shape) for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", [*strategies.MESHES, "uneven"])
def test_step_is_right_and_moves_no_more_than_one_written_by_hand(name):
    strategy, step, args = {"uneven": "fsdp_tp"}.get(name, name), gpt.step, strategies.inputs(SIZES)
    if name == "accumulate":
        step, args = strategies.accumulating_step, strategies.micro_batched(args)
    placed = strategies.distributed(strategy, args)
    arrays = jax.tree.map(lambda x: x.array, placed, is_leaf=lambda x: isinstance(x, jdist.DTensor))
    specs = jax.tree.map(lambda x: x.sharding.spec, arrays)
    by_hand = jax.jit(strategies.by_hand(placed[2].mesh, specs[0], specs[2])).lower(*arrays).compile()
    if name == "uneven":
        args = strategies.inputs(SIZES._replace(vocabulary=93, batch=31))
        placed = strategies.distributed(strategy, args)
    ours = jax.jit(jdist.spmdize(step)).lower(*placed).compile()
    _, state, loss = out = ours(*placed)
    check((state, loss), jax.jit(step)(*args)[1:])
    if name != "uneven":
        check(by_hand(*arrays)[1:], jdist.compose((state, loss)))
    assert jax.tree.structure(out[:2]) == jax.tree.structure(placed[:2])
    assert traffic.received(ours) <= 1.01 * traffic.received(by_hand)
    assert abs(jdist.explain(step, *placed).bytes - traffic.received(ours)) <= 8


def test_zero_shards_the_optimizer_at_no_extra_bytes():
    mesh, (params, state, tokens) = make_mesh(dp=8), strategies.inputs(SIZES)
    placed = jdist.distribute((params, state, tokens), mesh, ({}, jdist.fsdp(state, mesh, "dp", min_size=8), [S0]))
    out = jdist.spmdize(gpt.step)(*placed)
    check(out[1:], jax.jit(gpt.step)(params, state, tokens)[1:])
    assert jax.tree.structure(out[:2]) == jax.tree.structure(placed[:2])
    report = jdist.explain(gpt.step, *placed)
    assert report.bytes <= 1.01 * 2 * 7 / 8 * nbytes(params)
    assert sum(c.bytes for c in report.collectives if c.kind == "all_reduce") < 100


@pytest.mark.parametrize("width", [32, 512])
def test_sequence_parallelism_moves_no_more_than_tensor_parallelism(width):
    def layer(p, x):
        x = jdist.annotate(x + gpt.attend(p, gpt.normalize(p["norm1"], x)) + p["mix"]["bias"], [S1])
        return jdist.annotate(x + gpt.feed_forward(p, gpt.normalize(p["norm2"], x)) + p["contract"]["bias"], [S1])

    sizes = SIZES._replace(width=width, layers=2)
    placed = strategies.distributed("tp", strategies.shapes(sizes))
    step = strategies.step_with(lambda layers, x: gpt.each_layer(layers, x, layer))
    activation = 4 * sizes.batch * sizes.length * sizes.width
    assert jdist.explain(step, *placed).bytes <= 1.02 * (4 * sizes.layers + 2) * 2 * 7 / 8 * activation


@pytest.mark.parametrize("width", [128, 256])
@pytest.mark.parametrize("loop", ["checkpoint", "scan, checkpoint"])
def test_fsdp_holds_one_layer_at_a_time(loop, width):
    def temporaries(layers):
        placed = strategies.distributed(
            "fsdp", strategies.shapes(gpt.Sizes(64, width, 4, layers, 16, 64), "scan" in loop)
        )
        step = jax.jit(jdist.spmdize(strategies.step_with(strategies.LAYER_LOOPS[loop])), donate_argnums=(0, 1))
        return step.lower(*placed).compile().memory_analysis().temp_size_in_bytes

    # Each further layer adds its share of the gradients and its saved input, and not its gathered weights.
    assert temporaries(5) - temporaries(2) < 3 * 0.5 * (12 * width * width * 4)


@pytest.mark.parametrize("name", ["dp", "fsdp", "fsdp_tp"])
def test_grad_outside_moves_no_more(name):
    params, _, tokens = strategies.distributed(name, strategies.inputs(SIZES))
    outside, inside = (
        sum(size for _, size in compiled(grad, params, tokens))
        for grad in (jax.grad(jdist.spmdize(gpt.loss)), jdist.grad(gpt.loss))
    )
    assert outside <= inside


def test_parameters_are_born_sharded():
    mesh, key = make_mesh(dp=8), jax.random.key(0)
    sizes = SIZES._replace(vocabulary=1001)
    init = jdist.spmdize(
        lambda key: gpt.init(key, sizes), mesh=mesh, out_placements=jdist.fsdp(strategies.shapes(sizes)[0], mesh, "dp")
    )
    check(init(key), gpt.init(key, sizes))
    report = jdist.explain(init, key)
    assert not report.collectives
    assert "1001,32" not in str(report.jaxpr)


@pytest.mark.parametrize("donates", [False, True])
def test_second_step_compiles_nothing(donates):
    *placed, tokens = strategies.distributed("fsdp_tp", strategies.inputs(SIZES._replace(vocabulary=93)))
    step = jax.jit(jdist.spmdize(gpt.step), donate_argnums=(0, 1)) if donates else jdist.spmdize(gpt.step)
    *first, _ = step(*placed, tokens)
    with no_compiles():
        assert np.isfinite(step(*first, tokens)[2].item())
    assert all(x.is_deleted() for x in jax.tree.leaves(placed)) == donates
