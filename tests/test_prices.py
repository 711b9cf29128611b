"""The price of each kind of op, against bounds that follow from a chip's data sheet."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh

import jdist

H100, ONE = jdist.Hardware.named("h100"), AbstractMesh((1,), ("x",))


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def seconds(fn, *args, chip=H100):
    return jdist.explain(jdist.spmdize(fn, mesh=ONE, hardware=chip), *args).seconds


@pytest.mark.parametrize(
    ("chip", "dtype", "precision", "slower"),
    [
        ("h100", "float8_e4m3fn", "default", 1 / 1.7),
        ("h100", "int8", "default", 1 / 1.7),
        ("a100", "float8_e4m3fn", "default", 1),
        ("h100", "float32", "default", 2),
        ("h100", "float32", "highest", 15),
        ("h100", "float32", "BF16_BF16_F32_X6", 6),
        ("h100", "float32", "TF32_TF32_F32_X3", 6),
        ("h100", "complex64", "default", 8),
        ("tpu-v5e", "int8", "default", 1 / 2),
        ("tpu-v5p", "float32", "default", 1),
        ("tpu-v5p", "float32", "high", 3),
        ("tpu-v5p", "float32", "highest", 6),
    ],
)
def test_a_product_has_the_rate_of_its_dtype_and_precision(chip, dtype, precision, slower):
    x, plain = array(2**14, 2**14, dtype=dtype), array(2**14, 2**14)
    chip = jdist.Hardware.named(chip).replace(sustained=1)
    found = seconds(functools.partial(jnp.dot, precision=precision), x, x, chip=chip)
    assert found == pytest.approx(slower * seconds(jnp.dot, plain, plain, chip=chip), rel=0.1)


@pytest.mark.parametrize(
    "widened",
    [
        lambda w, scales: w.astype(scales.dtype),
        lambda w, scales: w * scales,
        lambda w, scales: (w.astype("f") * scales).astype(scales.dtype).T,
    ],
)
def test_narrow_weights_are_read_once_and_never_written(widened):
    args = array(8, 2**15), array(2**15, 2**15, dtype="int8"), array(2**15)
    reading = 2**30 / (H100.memory_bandwidth * H100.memory_efficiency)
    assert reading <= seconds(lambda x, *w: x @ widened(*w), *args) <= 1.9 * reading


def test_an_elementwise_update_reads_and_writes_each_array_once():
    def update(p, m, g):
        m = 0.9 * m + g
        return p - 0.1 * m, m

    moving = 5 * 2**31 / (H100.memory_bandwidth * H100.memory_efficiency)
    assert seconds(update, *[array(2**30)] * 3) == pytest.approx(moving, rel=0.1)


def test_a_reshape_is_free_unless_it_must_copy_an_argument():
    x, w = array(2**16, 128), array(128, 4096)
    assert seconds(lambda x, w: jnp.sort(x @ w).ravel(), x, w) == seconds(lambda x, w: jnp.sort(x @ w), x, w)
    assert seconds(jnp.ravel, x) > 2 * 2**24 / H100.memory_bandwidth


def test_a_scan_of_decoding_layers_costs_what_they_do_unrolled():
    def layer(x, w):
        return x + jax.nn.silu(x @ w[0]) @ w[1], None

    x, w = array(8, 8192), (array(8192, 28672), array(28672, 8192))
    stacked = jax.tree.map(lambda w: array(20, *w.shape), w)
    unrolled = seconds(lambda x, ws: functools.reduce(lambda x, w: layer(x, w)[0], ws, x), x, [w] * 20)
    assert seconds(lambda x, ws: lax.scan(layer, x, ws)[0], x, stacked) == pytest.approx(unrolled, rel=0.02)

    def indexed(x, ws):
        return lax.fori_loop(0, 20, lambda i, x: layer(x, [w[i] for w in ws])[0], x)

    # The arithmetic on the index takes a few launches.
    assert seconds(indexed, x, stacked) == pytest.approx(unrolled, rel=0.06)


def test_a_long_call_runs_below_the_rate_of_a_short_one():
    def products(count):
        return seconds(lambda x: lax.scan(lambda y, _: (y @ x, None), x, length=count)[0], array(8192, 8192)) / count

    assert products(8) == pytest.approx(products(2))
    assert products(2) / products(4096) == pytest.approx(H100.sustained, rel=0.03)


def test_a_convolution_with_few_channels_is_slower_than_its_flops():
    def convolution(images, channels):
        fn = functools.partial(lax.conv, window_strides=(1, 1), padding="SAME")
        return seconds(fn, array(images, channels, 128, 128), array(channels, channels, 3, 3))

    assert convolution(1024, 8) > 8 * convolution(1, 256)


def test_attention_is_priced_as_a_kernel_that_skips_what_is_masked():
    q = array(2, 2**14, 32, 128)
    full, causal = (seconds(functools.partial(jdist.attention, is_causal=c), q, q, q) for c in (False, True))
    assert 0.5 < 4 * 2 * 32 * 2**28 * 128 / full / H100.flops < 0.7
    assert causal == pytest.approx(full / 2, rel=0.1)


def test_a_grouped_product_reads_the_matrix_of_every_group():
    args = array(256, 4096), array(128, 4096, 4096), array(128, dtype="int32")
    assert seconds(lax.ragged_dot, *args) >= 2**32 / H100.memory_bandwidth


def rolled(u):
    return jnp.tanh(u + 0.1 * sum(jnp.roll(u, shift, dim) for shift in (1, -1) for dim in (1, 2)))


def padded(u):
    p = jnp.pad(u, ((0, 0), (1, 1), (1, 1)))
    return jnp.tanh(p[:, 2:, 1:-1] + p[:, :-2, 1:-1] + p[:, 1:-1, 2:] + p[:, 1:-1, :-2])


def updated(u):
    return u.at[:, 1:-1, 1:-1].set((u[:, 2:, 1:-1] + u[:, :-2, 1:-1] + u[:, 1:-1, 2:] + u[:, 1:-1, :-2]) / 4)


def in_a_row(sweep, count):
    return lambda u: functools.reduce(lambda u, _: sweep(u), range(count), u)


def passes_over(fn, devices, *shape):
    """Its time, in readings of one device's block."""
    mesh = AbstractMesh((devices,), ("x",))
    x = jdist.distribute(array(devices, *shape, dtype="f"), mesh, [jdist.Shard(0)])
    reading = 4 * math.prod(shape) / (H100.memory_bandwidth * H100.memory_efficiency)
    return jdist.explain(jdist.spmdize(fn, hardware=H100), x).seconds / reading


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("sweep", [rolled, padded, updated])
def test_each_sweep_of_a_stencil_reads_and_writes_the_field(sweep, devices):
    assert 2 * 8 <= passes_over(in_a_row(sweep, 8), devices, 2**13, 2**13) <= 4.5 * 8


def test_a_prefix_scan_writes_each_of_its_levels():
    assert 5 <= passes_over(functools.partial(lax.associative_scan, jnp.add, axis=1), 2, 2**13, 2**13) <= 10
