"""A plain scan whose stacks are sharded by layer runs in stages, and the other rewrites see it as a plain scan."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as Spec

import jdist
from jdist._fit.precedents import Precedents
from tests.helpers import check, check_with_gradient, make_mesh, normal
from tests.test_pipeline import layer, shapes

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
H100 = jdist.Hardware.named("h100")
# On this chip even tiny arrays are worth micro-batches, and are not worth moving.
SLUGGISH = jdist.Hardware("sluggish", 1e10, 1e9, 1e12, 1e6, latency=1e-9)


def scanned(layers, x, layer=layer):
    return lax.scan(lambda x, p: (layer(x, p), None), x, layers)[0]


def piped(layers, x):
    return jdist.pipeline(layer, x, layers, axis="pp", micro_batches=16)


def gradient(run):
    return jax.grad(lambda layers, x: jnp.square(run(layers, x)).mean())


def decode(layers, cache, x):
    def one(x, at):
        x = layer(x + at[1].mean(1), at[0])
        return x, at[1].at[:, 3].set(x)

    return lax.scan(one, x, (layers, cache))


def wide(count):
    return {"up": normal(count, 8, 64) / 4, "down": normal(count, 64, 8) / 8}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("sizes", "by_layer", "count", "rows"),
    [({"dp": 2, "pp": 4}, "pp", 7, 10), slow({"dp": 2, "pp": 2, "tp": 2}, ("tp", "pp"), 8, 14)],
    ids=["one axis", "two axes against the mesh's order"],
)
def test_training_in_stages_follows_one_device(sizes, by_layer, count, rows):
    optimizer = optax.adam(1e-2)

    def loss(layers, x):
        def one(x, p):
            kept = jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), p[1]), 0.9, x.shape)
            return layer(x * kept, p[0]), (x**2).mean()

        y, sizes = lax.scan(one, x, (layers, jnp.arange(count)))
        return jnp.square(y - jnp.sin(x)).mean() + 0.01 * sizes.sum()

    def step(layers, state, x):
        value, grads = jax.value_and_grad(loss)(layers, x)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(layers, updates), state, value

    mesh, layers, x = make_mesh(**sizes), wide(count), normal(rows, 8)
    placed, batch = jdist.distribute((layers, x), mesh, (Spec(by_layer), Spec("dp")))
    ours, theirs = (placed, jdist.spmdize(optimizer.init)(placed)), (layers, optimizer.init(layers))
    staged, plain, losses = jdist.spmdize(step, hardware=SLUGGISH), jax.jit(step), []
    (schedule,) = jdist.explain(staged, *ours, batch).pipelines
    assert (schedule.axis, schedule.stages, schedule.micro_batches > 1) == (by_layer, 4, True)
    for _ in range(4):
        (*ours, value), (*theirs, wanted) = staged(*ours, batch), plain(*theirs, x)
        check(value, wanted, tol=1e-4)
        losses.append(wanted)
    check(ours[0], theirs[0], tol=1e-3)
    assert losses[-1] < losses[0]


def test_a_cache_stays_with_its_layers_from_token_to_token():
    def generate(layers, cache, x):
        return lax.fori_loop(0, 2, lambda _, state: decode(layers, state[1], state[0]), (x, cache))

    arrays = wide(8), normal(8, 4, 20, 8), normal(4, 8)
    args = jdist.distribute(arrays, make_mesh(pp=4), (Spec("pp"), Spec("pp"), Spec()))
    ours = jdist.spmdize(generate, hardware=SLUGGISH)
    x, cache = ours(*args)
    check((x, cache), generate(*arrays), tol=1e-4)
    assert cache.placements == args[1].placements
    assert max(np.prod(c.shape) for c in jdist.explain(ours, *args).collectives) <= arrays[2].size


def test_a_map_runs_on_all_blocks_at_once():
    def mapped(x, w):
        return lax.scan(lambda total, rows: (total + (rows @ w).sum(), jnp.sort(rows @ w, None)), 0.0, x)

    mesh, arrays, specs = make_mesh(dp=4), (normal(7, 3, 5), normal(5, 5)), (Spec("dp"), Spec())
    ours = jdist.spmdize(mapped, hardware=SLUGGISH)
    args = jdist.distribute(arrays, mesh, specs)
    check(ours(*args), mapped(*arrays), tol=1e-4)
    report = jdist.explain(ours, *args)
    assert ([(c.kind, c.shape) for c in report.collectives], report.pipelines) == ([("all_reduce", ())], ())


@pytest.mark.parametrize("run", ["pipeline", slow("scan")])
def test_a_micro_batch_runs_a_stencil(run):
    def smoothed(x, p):
        wide = jnp.pad(x, ((0, 0), (1, 1), (0, 0)), "reflect")
        return layer(wide[:, :-2] - wide[:, 2:] * jnp.arange(len(x))[:, None, None] / 8, p)

    def staged(layers, x):
        return jdist.pipeline(smoothed, x, layers, axis="pp", micro_batches=3)

    model = functools.partial(scanned, layer=smoothed)
    mesh, arrays, specs = make_mesh(pp=2, sp=2), (wide(2), normal(6, 16, 8)), (Spec("pp"), Spec(None, "sp"))
    ours = jdist.spmdize(staged if run == "pipeline" else model, hardware=SLUGGISH)
    (schedule,) = jdist.explain(ours, *jdist.distribute(arrays, mesh, specs)).pipelines
    assert schedule.micro_batches > 1
    check_with_gradient(ours, model, mesh, arrays, specs, (0, 1))


@pytest.mark.slow
def test_a_layer_that_mixes_rows_still_leaves_its_weights():
    model = functools.partial(scanned, layer=lambda x, p: layer(x - x.mean(0) - x.mean(1, keepdims=True), p))
    mesh, arrays, specs = make_mesh(pp=4), (wide(4), normal(6, 8)), (Spec("pp"), Spec())
    ours = jdist.spmdize(model, hardware=SLUGGISH)
    (schedule,) = jdist.explain(ours, *jdist.distribute(arrays, mesh, specs)).pipelines
    assert schedule.micro_batches == 1
    assert "test_stages.py" in schedule.reason
    check_with_gradient(model, model, mesh, arrays, specs, (0, 1))


@pytest.mark.slow
def test_a_gradient_that_is_taken_outside_runs_in_stages(monkeypatch):
    arrays, seen, planned = (wide(4), normal(8, 8)), [], jdist._runtime.function.planned
    monkeypatch.setattr("jdist._runtime.function.planned", lambda *args: seen.append(planned(*args)) or seen[-1])
    args = jdist.distribute(arrays, make_mesh(pp=4), (Spec("pp"), Spec()))
    ours = jdist.spmdize(lambda *args: jnp.square(scanned(*args)).mean(), hardware=SLUGGISH)
    check(jax.grad(ours)(*args), gradient(scanned)(*arrays), tol=1e-4)
    assert [len(program.fitted.recipe[0].ops) for program in seen] == [1, 2]


def at_size(run, **options):
    args = jdist.distribute(shapes(32, 2**17, 4096), AbstractMesh((4, 8), ("pp", "dp")), (Spec("pp"), Spec("dp")))
    return jdist.explain(jdist.spmdize(gradient(run), hardware=H100.replace(network_bandwidth=3e9), **options), *args)


@pytest.mark.integration
def test_at_size_it_is_no_slower_than_a_pipeline_by_hand():
    report = at_size(scanned)
    assert report.seconds <= 1.01 * at_size(piped).seconds
    assert sum(c.bytes for c in report.collectives if "pp" in c.axes) <= 6 * 2**17 * 4096 * 2 / 8
    assert [rewrite.kind for rewrite in report.rewrites] == ["stage", "recompute"]
    assert not at_size(scanned, rewrite=False).pipelines


def test_stages_are_not_taken_where_they_are_slower():
    args = jdist.distribute(shapes(8, 2**20, 512), AbstractMesh((8,), ("dp",)), Spec("dp"))
    assert not jdist.explain(jdist.spmdize(gradient(scanned), hardware=H100), *args).pipelines


@pytest.mark.integration
@pytest.mark.parametrize("run", [scanned, slow(piped)])
def test_a_pipeline_recomputes_to_fit(run):
    cap = 0.6 * at_size(run).memory.peak
    report = at_size(run, memory=cap)
    assert report.memory.peak <= cap
    assert report.pipelines[0].micro_batches > 1
    assert {rewrite.kind for rewrite in report.rewrites} - {"stage"}


def descent(run):
    return lambda layers, x: jax.tree.map(jnp.subtract, layers, gradient(run)(layers, x))


@pytest.mark.integration
def test_tune_finds_stages_that_run_and_are_saved(tmp_path):
    step, arrays = descent(scanned), (wide(16), normal(64, 8))
    chip = SLUGGISH.replace(flops=1e9)
    best = jdist.tune(step, *arrays, devices=jax.devices()[:4], hardware=chip)
    assert best.report.pipelines[0].micro_batches > 1
    best.save(tmp_path / "plan.json")
    loaded = jdist.load_plan(tmp_path / "plan.json", step, *arrays, devices=jax.devices()[:4])
    assert loaded.report.pipelines == best.report.pipelines
    check(loaded.step(*loaded.distribute(*arrays)), step(*arrays), tol=1e-4)


@pytest.mark.parametrize(("bandwidth", "is_staged"), [(2e10, True), (4e11, False)])
def test_tune_takes_stages_only_where_the_network_is_slow(bandwidth, is_staged):
    chip = H100.replace(node_size=1, network_bandwidth=bandwidth)
    best = jdist.tune(descent(scanned), *shapes(8, 2**14, 4096), devices=2, hardware=chip)
    assert bool(best.report.pipelines) == is_staged
    assert bool(re.search(r"2 stages on pp.* saves .*\b\d\d\.\d% of the time", str(best))) == is_staged


@pytest.mark.integration
def test_stacks_that_are_free_follow_one_that_is_placed_by_layer():
    layers, x = shapes(8, 2**14, 4096)
    layers["up"] = jdist.distribute(layers["up"], AbstractMesh((4,), ("pp",)), Spec("pp"))
    best = jdist.tune(
        descent(scanned), layers, x, devices=4, hardware=H100.replace(node_size=1, network_bandwidth=1e10)
    )
    assert best.specs[0]["down"][0] == best.report.pipelines[0].axis == "pp"


@pytest.mark.slow
def test_layouts_that_are_kept_from_mesh_to_mesh_lose_little(monkeypatch):
    chip, kept, settled = H100.replace(network_bandwidth=1.5e9), [], Precedents.settled

    def seconds():
        return jdist.tune(descent(piped), *shapes(16, 2**15, 8192), devices=64, hardware=chip).report.seconds

    exact = seconds()
    monkeypatch.setattr("jdist._solve.solver._MOST_ENTRIES", 0)
    monkeypatch.setattr(Precedents, "settled", lambda *args: kept.append(settled(*args)) or kept[-1])
    assert seconds() <= 1.05 * exact
    assert not kept[0]
    assert all(kept[1:])
    assert len(kept) > 1
