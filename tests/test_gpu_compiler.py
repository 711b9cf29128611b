"""Programs through the real GPU compiler, which `make test-gpu-compiler` installs. Nothing is run."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas
from jax.sharding import PartitionSpec as Spec

import jdist
from jdist._compiler.gpus import _GPUS
from jdist._compiler.hlo import Module
from jdist._compiler.schedule import ON_HOST
from tests.compiler_programs import PROGRAMS, layers, shaped
from tests.helpers import S0, S1, R
from tests.test_prices import in_a_row, padded, rolled

pytestmark = pytest.mark.gpu_compiler

H100 = jdist.Hardware.named("h100")
# The bytes that the compiler gives each call of cuBLAS or cuDNN. `explain` leaves them out.
WORKSPACE = 4 << 20


@pytest.fixture(autouse=True)
def _default_precision():
    with jax.default_matmul_precision(None):
        yield


def node(chip="h100"):
    return jdist.gpu_mesh(chip, (2, 4), ("x", "y"))


def block(x, w):
    return x + jnp.tanh(x @ w[0]) @ w[1]


def scanned(layer, x, weights):
    return lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0]


def gradient(model, **options):
    return jdist.spmdize(jax.grad(lambda w, *args: model(w, *args).astype("float32").var()), **options)


def stacked(mesh, count, placements):
    shapes = (count, 1024, 4096), (count, 4096, 1024)
    return [shaped(mesh, shape, its, "bfloat16") for shape, its in zip(shapes, placements, strict=True)]


def tensor_parallel(mesh):
    def layer(x, w):
        hidden = jdist.redistribute(jdist.redistribute(x, [S0, R]) @ w[0], [S0, S1])
        return x + jdist.redistribute(jnp.tanh(hidden) @ w[1], [S0, S0])

    weights = [shaped(mesh, (4, 8192, 8192), Spec(None, *axes), "bfloat16") for axes in ("xy", "yx")]
    step = gradient(lambda w, x: scanned(jax.checkpoint(layer), x, w))
    return step, [weights, shaped(mesh, (1 << 15, 8192), [S0, S0], "bfloat16")]


def unrolled(mesh):
    def model(weights, x):
        return functools.reduce(jax.checkpoint(block), weights, x)

    weights = [[shaped(mesh, (4096, 4096), [S0, S0], "bfloat16")] * 2] * 6
    step = gradient(model, out_placements=[S0, S0])
    return step, [weights, shaped(mesh, (1 << 15, 4096), [S0, S0], "bfloat16")]


def gelu(mesh):
    """The compiler keeps each tanh for the backward pass."""
    step = gradient(lambda weights, x: functools.reduce(lambda x, w: jax.nn.gelu(x @ w[0]) @ w[1], weights, x))
    weights = [[shaped(mesh, shape, [R, R], "bfloat16") for shape in ((128, 4096), (4096, 128))]] * 6
    return step, [weights, shaped(mesh, (1 << 18, 128), [S0, S0], "bfloat16")]


def pipeline(mesh):
    step = gradient(lambda w, x: jdist.pipeline(block, x, w, axis="y", micro_batches=8))
    return step, [stacked(mesh, 8, [[R, S0]] * 2), shaped(mesh, (1 << 15, 1024), [S0, R], "bfloat16")]


def experts(mesh):
    def expert(w, tokens, sizes):
        return lax.ragged_dot(jnp.tanh(lax.ragged_dot(tokens, w[0], sizes)), w[1], sizes)

    step = gradient(lambda w, x, choices: jdist.experts(expert, w, x, choices, axis="y"))
    tokens = shaped(mesh, (1 << 15, 1024), [S0, S0], "bfloat16"), shaped(mesh, (1 << 15, 2), [S0, S0], "int32")
    return step, [stacked(mesh, 8, [[R, S0]] * 2), *tokens]


def kernel(mesh):
    def double(x, out):
        out[...] = 2 * x[...]

    def doubled(x):
        tile = pallas.BlockSpec((8, 128), lambda i, j: (i, j))
        grid = x.shape[0] // 8, x.shape[1] // 128
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(double, like, grid=grid, in_specs=[tile], out_specs=tile)(x)

    return jdist.with_rule(doubled, "b _ -> b _"), [shaped(mesh, (4096, 4096), [S0, S1])]


def capped(model, args, share, **chip):
    """The gradient, with this share of the temporaries that it takes as it is written."""
    step = functools.partial(gradient, model, hardware=H100.replace(**{"host_memory": 0} | chip))
    memory = jdist.explain(step(rewrite=False), *args).memory
    return step(memory=memory.peak - (1 - share) * memory.temporaries), args


def deep(mesh, **chip):
    args = [stacked(mesh, 16, [[S1, S1]] * 2), shaped(mesh, (1 << 17, 1024), [S0, S0], "bfloat16")]
    return capped(lambda w, x: scanned(block, x, w), args, 0.4, **chip)


def wide(mesh):
    args = [shaped(mesh, (512, 1 << 15), [R, R], "bfloat16"), shaped(mesh, (1 << 17, 512), [S0, S0], "bfloat16")]
    return capped(lambda w, x: jax.nn.logsumexp((x @ w).astype("float32"), -1), args, 0.3)


def long(mesh):
    def model(w, x):
        return lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=256)[0]

    return capped(model, [shaped(mesh, (256, 256), [R, R]), shaped(mesh, (1 << 15, 256), [S0, S0])], 0.1)


def parked(mesh):
    """These devices drop the memory kind of an argument, so the state goes to the host within the program."""

    def step(weights, state, x):
        state, x = lax.optimization_barrier((jax.device_put(state, jax.memory.Space.Host), x))
        grads = jax.grad(lambda ws: functools.reduce(lambda x, w: jnp.tanh(x @ w), ws, x).sum())(weights)
        scale, updated = lax.rsqrt(sum(jnp.square(grad).sum() for grad in grads)), []
        for w, grad, moments in zip(weights, grads, state, strict=True):
            mean, squares = jax.device_put(moments, jax.memory.Space.Device)
            mean, squares = 0.9 * mean + scale * grad, 0.99 * squares + jnp.square(scale * grad)
            updated.append((w - mean * lax.rsqrt(squares), jax.device_put((mean, squares), jax.memory.Space.Host)))
        return updated

    w = shaped(mesh, (4096, 4096), [S0, S0])
    return jdist.spmdize(step, donate_argnums=0), [[w] * 12, [(w, w)] * 12, shaped(mesh, (1 << 15, 4096), [S0, S0])]


def compiled(program, chip="h100"):
    fn, args = program(node(chip))
    return jdist.explain_compiled(fn, *args)


def assert_as_explained(report, share=0.12, slack=0):
    predicted = report.predicted
    assert report.fits
    # A ragged exchange is compiled for its largest load, and a grouped product for whole tiles.
    assert report.bytes == pytest.approx(predicted.bytes, rel=0.06), report
    assert report.flops == pytest.approx(predicted.flops, rel=0.07), report
    assert report.peak == pytest.approx(predicted.memory.peak, rel=share, abs=slack), report


@pytest.mark.parametrize("program", [*PROGRAMS.values(), kernel], ids=[*PROGRAMS, "kernel"])
def test_a_small_program_compiles_as_explained(program):
    assert_as_explained(compiled(program), slack=2 * WORKSPACE)


@pytest.mark.parametrize("program", [tensor_parallel, unrolled, gelu, pipeline, experts], ids=lambda its: its.__name__)
def test_a_gradient_compiles_as_explained(program):
    report = compiled(program)
    assert_as_explained(report)
    assert report.exposed_seconds < 1.25 * report.predicted.exposed_seconds


@pytest.mark.parametrize("sweep", [rolled, padded])
def test_the_gradient_of_unrolled_sweeps_holds_a_field_for_each(sweep):
    report = compiled(lambda mesh: (gradient(in_a_row(sweep, 8)), [shaped(mesh, (64, 2048, 2048), [S0, S0])]))
    assert_as_explained(report, share=0.25)
    assert report.seconds == pytest.approx(report.predicted.seconds, rel=0.3)


@pytest.mark.parametrize(
    ("kind", "program"),
    [
        ("recompute", deep),
        ("offload", functools.partial(deep, host_memory=1e12, host_bandwidth=1e12)),
        ("tile", wide),
        ("nest", long),
    ],
)
def test_the_compiler_keeps_a_rewrite(kind, program):
    report = compiled(program)
    assert kind in [rewrite.kind for rewrite in report.predicted.rewrites]
    assert report.peak <= report.predicted.memory.capacity
    # The compiler copies the carries of nested loops, which `explain` takes to be updated in place.
    assert_as_explained(report, 0.2 if kind == "nest" else 0.12)


def test_state_comes_from_the_host_a_few_arrays_at_a_time():
    on_host = [0]
    for op in Module(compiled(parked).executable.as_text()).computations["ENTRY"]:
        has_arrived = op.opcode == "copy-done" and ON_HOST in op.type
        leaves = op.opcode == "copy-start" and ON_HOST in op.operands[0].type
        on_host.append(on_host[-1] + has_arrived - leaves)
    assert on_host[-1] == 24
    assert 24 - 8 <= min(on_host[on_host.index(24) :]) < 24


def test_collectives_overlap_on_an_a100_and_under_the_user_s_jit_if_given_the_options():
    fn, args = layers(node("a100"))
    report = jdist.explain_compiled(fn, *args)
    assert report.blocking_bytes < 0.2 * report.bytes, report
    step = jdist.spmdize(fn)
    bare = jdist.explain_compiled(jax.jit(step), *args)
    given = jdist.explain_compiled(jax.jit(step, compiler_options=report.predicted.compiler_options), *args)
    assert given.seconds == pytest.approx(report.seconds, rel=0.01)
    assert given.seconds < bare.seconds


def test_tune_confirms_its_plan_with_the_compiler(tmp_path):
    def step(w, x):
        return jax.grad(lambda w: functools.reduce(lambda x, w: jnp.tanh(x @ w), w, x).var())(w)

    shapes = [jax.ShapeDtypeStruct((256, 256), "f")] * 6, jax.ShapeDtypeStruct((1 << 13, 256), "f")
    devices = list(jdist.gpu_mesh("h100", (2,), ("x",)).devices)
    # It is predicted to fit as it is written, but the prediction leaves out the workspace.
    chip = H100.replace(memory=1.01 * jdist.tune(step, *shapes, devices=2, hardware=H100).report.memory.peak)
    unchecked = jdist.tune(step, *shapes, devices=devices, hardware=chip, rewrite=False)
    assert not jdist.explain_compiled(unchecked.step, *unchecked.distribute(*shapes)).fits
    best = jdist.tune(step, *shapes, devices=devices, hardware=chip)
    assert jdist.explain_compiled(best.step, *best.distribute(*shapes)).fits
    # So is one that was made with no compiler, once it meets one.
    jdist.tune(step, *shapes, devices=2, hardware=chip).save(tmp_path / "plan.json")
    loaded = jdist.load_plan(tmp_path / "plan.json", step, *shapes, devices=devices)
    assert jdist.explain_compiled(loaded.step, *loaded.distribute(*shapes)).fits


@pytest.mark.parametrize("chip", _GPUS)
def test_each_gpu_compiles_a_product_and_is_recognised(chip):
    mesh = jdist.gpu_mesh(chip, (16,), ("x",))
    x = shaped(mesh, (256, 256), [S0], "bfloat16")
    report = jdist.explain_compiled(lambda x: jdist.redistribute(x.T @ x, [R]), x)
    assert (report.predicted.hardware.name, report.fits, report.flops) == (chip, True, report.predicted.flops)
