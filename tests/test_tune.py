"""`tune` finds plans of every kind, they run, and its options reach them."""

import json
import xml.etree.ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdist
from benchmarks import llama, models
from jdist._cli.main import main
from tests.helpers import ROOT, S0, S1, R, check, normal

STEP, SHAPES = models.mlp(batch=4096, width=64, hidden=256, layers=1)
ARRAYS = jax.tree.map(lambda x: normal(*x.shape) / 8, SHAPES)


@pytest.fixture(scope="module")
def best():
    return jdist.tune(STEP, *SHAPES, devices=jax.devices(), donate_argnums=0)


def test_the_plan_runs_and_feeds_back_into_itself(best):
    (params,), x = best.init(lambda: (jax.tree.map(jnp.asarray, ARRAYS[0]),)), best.distribute(*ARRAYS)[1]
    before = [w.placements for w in params[0]]
    params, loss = best.step(params, x)
    check((params, loss), jax.jit(STEP)(*ARRAYS), tol=1e-4)
    assert [w.placements for w in params[0]] == before == list(best.placements[0][0])
    assert x.local_shape == (512, 64)
    assert x.sharding.spec == best.specs[1]
    assert all(best.report.seconds <= other.report.seconds for other in best.runners_up)


def test_one_argument_is_placed_by_its_name(best):
    assert (
        best.distribute(x=ARRAYS[1]).placements == best.distribute(None, ARRAYS[1])[1].placements == best.placements[1]
    )
    with pytest.raises(ValueError, match=r"given as params .* distribute\(x="):
        best.distribute(ARRAYS[1])
    with pytest.raises(TypeError, match=r"takes \(params, x\)"):
        best.distribute(batch=ARRAYS[1])


def test_a_plan_with_no_devices_does_not_run():
    plan = jdist.load_plan(ROOT / "tests/data/plan-v1.json", STEP, *SHAPES)
    with pytest.raises(ValueError, match="no devices"):
        plan.step(*plan.distribute(*SHAPES))


def test_init_skips_an_argument_that_is_none(best):
    skipped, x = best.init(lambda: (None, jnp.asarray(ARRAYS[1])))
    assert skipped is None
    check(x, ARRAYS[1], best.placements[1])


def test_it_prints_and_plots(best):
    assert "params/0/1" in repr(best)
    assert repr(best).count("(x=") == 2 + len(best.runners_up)
    circles = xml.etree.ElementTree.fromstring(best.svg()).findall("{*}circle")
    assert len(circles) == len(best.screened)


def test_names_stay_text():
    plan = jdist.tune(lambda w: w["<b>"] * 2, {"<b>": jax.ShapeDtypeStruct((8,), "f")}, devices=2)
    assert "<b>" in repr(plan)
    assert "w/&lt;b&gt;" in plan._repr_html_()


def local_shapes(plan, shapes):
    return jax.tree.map(
        lambda x: x.local_shape, plan.distribute(*shapes), is_leaf=lambda x: isinstance(x, jdist.DTensor)
    )


def test_huge_tables_are_sharded_and_never_gathered():
    step, shapes = models.recommender(batch=65536, rows=100_000_000, width=128, tables=2)
    plan = jdist.tune(step, *shapes, devices=16, hardware="tpu-v5p", donate_argnums=0)
    assert all(np.prod(shape) * 16 == 128e8 for shape in local_shapes(plan, shapes)[0]["tables"])
    assert plan.report.bytes < 1e9


def test_one_large_image_is_sharded_in_space():
    step, shapes = models.unet(batch=1, side=4096, channels=32)
    plan = jdist.tune(step, *shapes, devices=4, hardware="a100")
    assert np.prod(local_shapes(plan, shapes)[1][1:3]) == 4096**2 // 4
    assert plan.report.bytes < 1e8


def test_a_field_is_sharded_in_squares_and_comes_back_so():
    step, shapes = models.heat(8192)
    plan = jdist.tune(step, *shapes, devices=64)
    assert local_shapes(plan, shapes) == ((1024, 1024),)
    assert plan.report.jaxpr.out_avals[0].shape == (1024, 1024)


def symmetrized(x):
    for dim in range(x.ndim):
        x = (x + jnp.flip(x, dim)) / 2
    return x


@pytest.mark.integration
def test_a_state_vector_gets_an_axis_for_each_bit_of_the_device_number():
    state = jax.ShapeDtypeStruct((2,) * 10, "f")
    options = {"memory": 3.5 * state.size * 4 / 16, "donate_argnums": 0}
    plan = jdist.tune(symmetrized, state, devices=16, **options)
    assert tuple(plan.mesh.shape.values()) == (2, 2, 2, 2)
    assert plan.report.bytes == 4 * state.size * 4 / 16


@pytest.mark.integration
def test_less_memory_shards_the_weights():
    step, shapes = models.mlp(batch=8192, width=4096, hidden=4096, layers=3)
    roomy = jdist.tune(step, *shapes, devices=7, donate_argnums=0)
    tight = jdist.tune(step, *shapes, devices=7, donate_argnums=0, memory=0.8 * roomy.report.memory.peak)
    assert tight.report.memory.peak <= 0.8 * roomy.report.memory.peak
    assert tight.report.seconds >= roomy.report.seconds


def test_when_nothing_fits():
    step, shapes = models.heat(8192)
    with pytest.raises(ValueError, match=r"(?s)no plan fits.* over:\n.* for .*It would fit on (\d+) devices") as caught:
        jdist.tune(step, *shapes, devices=2, memory=1e8, donate_argnums=0)
    enough = int(str(caught.value).split("fit on ")[1].split()[0])
    assert jdist.tune(step, *shapes, devices=enough, memory=1e8, donate_argnums=0).report.memory.peak <= 1e8
    with pytest.raises(ValueError, match="no plan fits"):
        jdist.tune(step, *shapes, devices=enough // 2, memory=1e8, donate_argnums=0)


def test_placed_arguments_and_annotations_are_kept(mesh):
    w = jdist.distribute(ARRAYS[0], mesh, [R, S1])
    plan = jdist.tune(STEP, w, SHAPES[1], devices=8)
    assert (plan.mesh, plan.placements[0]) == (mesh, [((R, S1), (R, S1))])
    plan = jdist.tune(lambda x: jdist.annotate(jnp.sin(x), {"rows": S0}), SHAPES[1], devices=4)
    assert "rows" in plan.mesh.axis_names
    with pytest.raises(ValueError, match="already placed"):
        jdist.tune(STEP, w, SHAPES[1], devices=4)


@pytest.mark.slow
def test_it_sizes_the_axis_of_a_pipeline():
    def loss(layers, x):
        return jnp.square(jdist.pipeline(lambda x, w: jnp.tanh(x @ w), x, layers, axis="pp", micro_batches=32)).mean()

    def step(layers, x):
        return layers - jax.grad(loss)(layers, x)

    shapes = jax.ShapeDtypeStruct((64, 4096, 4096), "f"), jax.ShapeDtypeStruct((2048, 4096), "f")
    assert jdist.tune(step, *shapes, devices=4).mesh.shape["pp"] > 1


@pytest.mark.parametrize("devices", [0, -8, 8.0, "8", True, [1, 2], 2**20])
def test_bad_devices(devices):
    with pytest.raises((TypeError, ValueError), match="devices: "):
        jdist.tune(STEP, *SHAPES, devices=devices)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hardware", "devices", "batch"), [("tpu-v5p", 64, 64), ("h100", 64, 32), ("tpu-v5e", 256, 256)]
)
def test_no_textbook_plan_is_faster(hardware, devices, batch):
    step, shapes = llama.training_step(llama.LLAMA3_8B), llama.shapes(llama.LLAMA3_8B, batch, 2048)
    plan = jdist.tune(step, *shapes, devices=devices, hardware=hardware, donate_argnums=(0, 1))
    spmd = jdist.spmdize(step, hardware=hardware, donate_argnums=(0, 1))
    assert jdist.explain(spmd, *plan.distribute(*shapes)).seconds == pytest.approx(plan.report.seconds, rel=0.02)
    for tp in (1, 4, 8):
        textbook = jdist.explain(spmd, *llama.placed(llama.LLAMA3_8B, batch, 2048, devices // tp, tp))
        assert not textbook.memory.fits or plan.report.seconds <= 1.01 * textbook.seconds


def test_the_options_of_a_spmdized_function_are_kept_and_saved(tmp_path):
    def fn(w, x):
        return x.T @ (x @ w)

    shapes = jax.ShapeDtypeStruct((64, 64), "bfloat16"), jax.ShapeDtypeStruct((2**16, 64), "bfloat16")
    kept = jdist.tune(jdist.spmdize(fn, reduce_dtype="float32", memory="70GB"), *shapes, devices=4)
    given = jdist.tune(fn, *shapes, devices=4, reduce_dtype="float32", memory="70 GB")
    kept.save(tmp_path / "plan.json")
    narrow = jdist.tune(fn, *shapes, devices=4).report.bytes
    for plan in (kept, given, jdist.load_plan(tmp_path / "plan.json", fn, *shapes)):
        assert plan.report.bytes > narrow > 0
        assert plan.report.memory.capacity == 70e9


@pytest.mark.parametrize("target", ["benchmarks.models:heat", f"{ROOT}/benchmarks/models.py:heat"])
def test_the_command(target, tmp_path, capsys):
    options = ["--hardware", "TPU", "v5p", "--devices", "4", "--memory", "1", "GiB", "--donate", "0"]
    assert main(["tune", target, *options, "--save", str(tmp_path / "plan.json")]) == 0
    assert "predicted for 4 × tpu-v5p" in capsys.readouterr().out
    assert json.loads((tmp_path / "plan.json").read_text())["memory"] == 2**30


@pytest.mark.parametrize(
    "target", ["heat", "nowhere:heat", "benchmarks.models:cold", "benchmarks.models:_descending", "os:getcwd"]
)
def test_the_command_refuses_in_one_line(target, capsys):
    assert main(["tune", target, "--hardware", "h100", "--devices", "8"]) == 2
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.integration
def test_calibrated_hardware_can_be_planned_for_and_saved(tmp_path):
    chip = jdist.calibrate(jax.devices()[:2])
    jdist.tune(STEP, *SHAPES, devices=2, hardware=chip).save(tmp_path / "plan.json")
    assert jdist.load_plan(tmp_path / "plan.json", STEP, *SHAPES).hardware == chip


@pytest.mark.parametrize(("kept", "advised"), [(1 << 20, True), (1, False)])
def test_donation_is_advised_where_it_would_help(kept, advised):
    with pytest.raises(ValueError, match="no plan fits") as refusal:
        jdist.tune(lambda x: jnp.sort(x)[:kept], jax.ShapeDtypeStruct((1 << 20,), "f"), devices=1, memory=1e6)
    assert ("Donate the" in str(refusal.value)) == advised
