"""Under a cap, a plain function is recomputed, tiled and offloaded. It fits, and has the value of one device."""

import collections
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as Spec

import jdist
from jdist._rewrite.steps import Nest, Offload, Recompute, Tile, applied
from jdist._runtime import planning
from tests import rewrite_cases
from tests.capped_programs import check_capped
from tests.helpers import check, make_mesh, normal
from tests.rewrite_cases import integers


def placed(weights, *data):
    mesh = make_mesh(x=2)
    return jdist.distribute(weights, mesh, Spec()), *(jdist.distribute(x, mesh, Spec("x")) for x in data)


def compiled_bytes(step, args):
    """Those of the arguments and results, and those of the temporaries."""
    found = step.lower(*args).compile().memory_analysis()
    fixed = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return fixed, found.temp_size_in_bytes


def check_relative(actual, expected, tol=1e-4):
    for a, b in zip(jax.tree.leaves(jdist.compose(actual, check=True)), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, "f"), np.asarray(b, "f")
        np.testing.assert_allclose(a, b, rtol=0, atol=tol * np.abs(b).max())


def forcing(choose):
    """Plans with the recipe that `choose` makes of the nodes by their labels, and with no search."""

    def forced(task, rewrite):
        recipe = tuple(choose({label: node for node, label in task.source.labels.items()}))
        return task.planned(recipe, applied(task.source, recipe))

    return mock.patch.object(planning, "fitted", forced)


@pytest.mark.integration
@pytest.mark.parametrize("case", rewrite_cases.CASES)
def test_a_plain_function_fits_when_it_is_compiled(case):
    fn, weights, data, share = case()
    args = placed(weights, *data)
    as_written = jdist.spmdize(fn, rewrite=False)
    fixed, temporaries = compiled_bytes(as_written, args)
    # Newer versions of XLA fuse the whole of one case.
    temporaries = temporaries or jdist.explain(as_written, *args).memory.temporaries
    step = jdist.spmdize(fn, memory=(cap := fixed + share * temporaries))
    check_relative(step(*args), jax.jit(fn)(weights, *data))
    assert sum(compiled_bytes(step, args)) <= cap
    assert all("rewrite_cases.py" in "".join(its.sources) for its in jdist.explain(step, *args).rewrites)


def masked_loss(w, x, y, keep):
    x = x * jax.random.bernoulli(jax.random.key(0), 0.8, x.shape)
    return (optax.softmax_cross_entropy_with_integer_labels(x @ w, y) * keep).sum() / keep.sum()


@pytest.mark.parametrize(("dim", "count", "lanes"), [(0, 4, 2), (1, 3, 1), (1, 4, 2)])
def test_a_loss_is_tiled_by_tokens_or_by_vocabulary(dim, count, lanes):
    fn = jax.value_and_grad(masked_loss)
    arrays = normal(4, 50), normal(22, 4), integers(50, 22), (np.arange(22) % 7 < 3).astype("f")
    with forcing(lambda ops: [Tile("dot_general 0", dim, count, lanes)]):
        step = jdist.spmdize(fn)
        check(step(*placed(*arrays)), jax.jit(fn)(*arrays))
        assert "11x50x" not in step.lower(*placed(*arrays)).as_text()


@pytest.mark.integration
def test_rows_that_the_devices_do_not_divide_are_tiled_where_they_are():
    fn = jax.value_and_grad(masked_loss)
    arrays = normal(4, 500), normal(203, 4), integers(500, 203), (np.arange(203) % 7 < 3).astype("f")
    step = jdist.spmdize(fn, memory=2e5)
    check(step(*placed(*arrays)), jax.jit(fn)(*arrays))
    report = jdist.explain(step, *placed(*arrays))
    assert "micro-batches" in report.rewrites[0].text
    assert report.bytes < 1.2 * arrays[0].nbytes


def layers(w, x):
    return jnp.square(lax.scan(lambda x, w: (jnp.sin(jnp.tanh(x @ w)), None), x, w)[0]).mean()


@pytest.mark.parametrize(
    "choose",
    [
        lambda ops: [Nest("scan 0", 3)],
        lambda ops: [Offload(frozenset({"tanh 0", "cos 0"}))],
        lambda ops: [Recompute(frozenset(ops)), Nest("scan 0", 2), Tile("tanh 0", 0, 3, 2)],
    ],
    ids=["nest", "offload", "all"],
)
def test_each_rewrite_of_a_scan_keeps_its_value_and_holds_less(choose):
    fn, arrays = jax.value_and_grad(layers), (normal(11, 4, 4), normal(64, 4))
    before = jdist.explain(jdist.spmdize(fn, rewrite=False), *placed(*arrays)).memory.peak
    with forcing(choose):
        step = jdist.spmdize(fn)
        check(step(*placed(*arrays)), jax.jit(fn)(*arrays), tol=1e-4)
        assert jdist.explain(step, *placed(*arrays)).memory.peak < before


def test_many_tiles_are_summed_in_float32():
    fn = jax.grad(lambda w, x: jnp.sin(x @ w).astype("f").sum())
    arrays = jnp.zeros((2, 8), "bfloat16"), jnp.ones((2048, 2), "bfloat16")
    with forcing(lambda ops: [Tile("dot_general 0", 0, 1024, 2)]):
        np.testing.assert_array_equal(jdist.compose(jdist.spmdize(fn)(*placed(*arrays))), np.full((2, 8), 2048))


@pytest.mark.integration
def test_an_effect_happens_once_and_on_the_whole_array():
    seen = []

    def loss(w, x):
        jax.debug.callback(lambda x: seen.append(x.shape), x := jnp.tanh(x))
        return jax.nn.logsumexp(x @ w, -1).mean()

    args = placed(normal(4, 1000), normal(256, 4))
    step = jdist.spmdize(jax.grad(loss), memory="300kB")
    jax.block_until_ready(step(*args))
    jax.effects_barrier()
    assert seen == [(256, 4)]
    assert [its.kind for its in jdist.explain(step, *args).rewrites] == ["tile"]


def test_the_error_says_what_no_rewrite_could_shrink():
    args = placed(normal(1000), normal(256))
    with pytest.raises(ValueError, match=r"no plan fits(.|\n)*test_rewrites.py.*sort needs the whole array"):
        jdist.spmdize(lambda w, x: jnp.sort((x[:, None] * w).ravel())[::1000], memory=1e5)(*args)
    with pytest.raises(ValueError, match="allow rewrites"):
        jdist.spmdize(lambda w, x: jax.nn.softmax(x[:, None] * w) @ w, memory=1e5, rewrite=False)(*args)


@pytest.mark.integration
def test_the_optimizer_s_state_is_made_trained_saved_and_loaded_on_the_host(tmp_path):
    optimizer, x = optax.adam(0.01), normal(4, 64)
    params = [normal(64, 64, seed=i) / 8 for i in range(8)]

    def step(params, state, x):
        grads = jax.grad(lambda ws: functools.reduce(lambda x, w: jnp.tanh(x @ w), ws, x).sum())(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    expected = params, optimizer.init(params)
    chip = jdist.Hardware.named("h100").replace(memory=2.9 * 8 * 64 * 64 * 4 / 2)
    best = jdist.tune(step, *expected, x, devices=jax.devices()[:2], hardware=chip, donate_argnums=(0, 1))
    assert "park" in [its.kind for its in best.report.rewrites]
    best.save(tmp_path / "plan.json")
    loaded = jdist.load_plan(tmp_path / "plan.json", step, *expected, x, devices=jax.devices()[:2])

    def kinds(tree):
        return [x.sharding.memory_kind for x in jax.tree.leaves(tree, lambda x: isinstance(x, jdist.DTensor))]

    state = best.init(lambda params: (params, optimizer.init(params)), params)
    assert "pinned_host" in (first := kinds(state))
    state = best.step(*state, best.distribute(x=x))
    jdist.save(tmp_path / "state", state)
    state = jdist.load(tmp_path / "state", loaded.distribute(*jax.eval_shape(lambda: expected)))
    assert kinds(state) == first == kinds(best.distribute(*expected))
    check(loaded.step(*state, loaded.distribute(x=x)), step(*step(*expected, x), x), tol=2e-4)


# In 400, one of several joined sums is dead code.
SEEDS = [*range(2, 25), 400, 778, 1269]


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:.*(mixes rows|all tokens at once)")
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.integration) for seed in SEEDS)])
def test_random_programs_keep_their_values(seed):
    check_capped(seed, collections.Counter())


def test_the_memory_of_dropout_on_cpu_is_foreseen():
    x, key = jdist.distribute(normal(4000, 32), make_mesh(x=4), Spec("x")), jax.random.key(0)
    dropout = jdist.spmdize(lambda x, key: x * jax.random.bernoulli(key, 0.9, x.shape))
    usage = dropout.lower(x, key).compile().memory_analysis()
    compiled = usage.argument_size_in_bytes + usage.output_size_in_bytes + usage.temp_size_in_bytes
    assert 0.85 < jdist.explain(dropout, x, key).memory.peak / compiled < 1.3
