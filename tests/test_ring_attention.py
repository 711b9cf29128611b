"""`ring_attention` has the value and gradient of `jax.nn.dot_product_attention`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as Spec

import jdist
from tests.helpers import check, check_with_gradient, make_mesh, normal, quick
from tests.test_attention import written_out

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
# Like most flash kernels, it passes no gradient through its second result.
KERNEL = functools.partial(jax.nn.dot_product_attention, return_residual=True)


def capped(q, k, v, scale, is_causal, cap=20):
    scores = cap * jnp.tanh(jnp.einsum("bthd,bshd->bths", q, k.repeat(2, 2)) * scale / cap)
    scores = jnp.where(jnp.tri(q.shape[1], k.shape[1], dtype=bool)[:, None] | (not is_causal), scores, -jnp.inf)
    return jnp.einsum("bths,bshd->bthd", jax.nn.softmax(scores), v.repeat(2, 2)), jax.nn.logsumexp(scores, -1)


def sealed(kernel):
    """Like a flash kernel's, its gradient ignores the denominator."""

    def call(q, k, v, **options):
        fn = jax.custom_vjp(lambda *qkv: kernel(*qkv, **options))
        fn.defvjp(
            lambda *qkv: (fn(*qkv), qkv), lambda qkv, g: jax.vjp(lambda *x: kernel(*x, **options)[0], *qkv)[1](g[0])
        )
        return fn(q, k, v)

    return call


def with_a_sink(q, k, v, **options):
    out, log = KERNEL(q, k, v, **options)
    return out * jax.nn.sigmoid(log)[..., None], jnp.logaddexp(log, 0)


def dense_backward(q, k, v, out, log, d_out, **options):
    def linear(q, k, v):
        own, log_own = capped(q, k, v, **options, cap=1e4)
        return (jnp.exp(log_own - log)[..., None] * (own - out) * d_out).sum()

    return jax.grad(linear, (0, 1, 2))(q, k, v)


def arrays(queries, keys):
    return normal(2, queries, 4, 8), normal(2, keys, 2, 8), normal(2, keys, 2, 8, seed=1)


def agrees(sizes, queries, keys, is_causal, **options):
    ours = functools.partial(jdist.ring_attention, axis="sp", is_causal=is_causal, scale=0.5, **options)
    theirs = functools.partial(jax.nn.dot_product_attention, is_causal=is_causal, scale=0.5)
    spec = Spec("dp" if "dp" in sizes else None, "sp", "tp" if "tp" in sizes else None)
    check_with_gradient(ours, theirs, make_mesh(**sizes), arrays(queries, keys), spec, (0, 1, 2))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("sizes", "queries", "keys", "is_causal"),
    [
        ({"sp": 4, "tp": 2}, 16, 16, True),
        slow({"dp": 2, "sp": 4}, 7, 5, False),
        slow({"sp": 3}, 13, 13, True),
        slow({"sp": 8}, 30, 9, True),
        slow({"sp": 2, "tp": 4}, 6, 11, True),
        slow({"sp": 1, "dp": 2}, 5, 5, True),
        slow({"dp": 2, "sp": 2, "tp": 2}, 8, 12, False),
    ],
    ids=str,
)
def test_value_and_gradient(sizes, queries, keys, is_causal):
    agrees(sizes, queries, keys, is_causal)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("keys", "is_causal", "backward"),
    [slow(8, True, None), (7, False, None), slow(8, False, dense_backward), slow(5, True, None)],
)
def test_it_wraps_a_kernel(keys, is_causal, backward):
    agrees({"sp": 2}, 8, keys, is_causal, kernel=KERNEL, kernel_backward=backward)


KERNELS = {
    "capped": (capped, True),
    "sealed": (sealed(KERNEL), True),
    "sealed and capped": (sealed(capped), False),
    "window": (functools.partial(KERNEL, local_window_size=14), False),
    "sink": (with_a_sink, False),
}


@pytest.mark.integration
@pytest.mark.parametrize("is_causal", [True, slow(False)])
@pytest.mark.parametrize("case", quick(KERNELS, "capped", "window"))
def test_any_kernel_gives_what_it_does_on_one_device(case, is_causal, caplog):
    (kernel, has_a_ring), (q, k, v), options = case, arrays(16, 16), {"scale": 0.5, "is_causal": is_causal}
    ours = functools.partial(jdist.ring_attention, axis="sp", kernel=kernel, **options)
    args = (9 * q, k, v)
    check_with_gradient(ours, lambda *x: kernel(*x, **options)[0], make_mesh(sp=4), args, Spec(None, "sp"), (0, 1, 2))
    assert ("whole sequence" not in caplog.text) == has_a_ring
    check(ours(*args), kernel(*args, **options)[0])


@pytest.mark.integration
@pytest.mark.parametrize(("window", "has_a_ring"), [(None, True), ((3000, 0), False)])
def test_a_window_that_only_a_long_sequence_shows(window, has_a_ring):
    args = jdist.distribute([jax.ShapeDtypeStruct((1, 4096, 1, 8), "f")] * 3, make_mesh(sp=4), Spec(None, "sp"))
    kernel = functools.partial(KERNEL, local_window_size=window)
    report = jdist.explain(lambda *x: jdist.ring_attention(*x, axis="sp", is_causal=True, kernel=kernel), *args)
    assert ({c.kind for c in report.collectives} == {"permute"}) == has_a_ring


@pytest.mark.integration
def test_a_denominator_is_taken_before_it_is_cast_to_bfloat16(caplog):
    qkv = [(normal(1, 64, 2, 32, seed=i) + shift).astype(jnp.bfloat16) for i, shift in enumerate((3, 3, 0))]
    want = jax.nn.dot_product_attention(*(x.astype("f") for x in qkv))
    got = jdist.ring_attention(*jdist.distribute(qkv, make_mesh(sp=4), Spec(None, "sp")), axis="sp", kernel=KERNEL)
    assert np.linalg.norm(jdist.compose(got) - want) < 2 * np.linalg.norm(KERNEL(*qkv)[0] - want)
    assert not caplog.text


@pytest.mark.integration
@pytest.mark.parametrize("window", [(7, 2), slow(None)])
def test_the_options_of_attention_and_narrow_values(window):
    (q, k, v), ids = arrays(13, 13), np.arange(26).reshape(2, 13) // 9
    options = {"local_window_size": window, "is_causal": not window, "segment_ids": ids, "soft_cap": 2.0}
    ours, theirs = (
        functools.partial(jdist.ring_attention, axis="sp", **options),
        functools.partial(written_out, **options),
    )
    check_with_gradient(ours, theirs, make_mesh(sp=3), (q, k, v[..., :3]), Spec(None, "sp"), (0, 1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.parametrize(("length", "is_causal"), [(8, False), (16, True), (11, True)])
def test_keys_that_are_kept(devices, length, is_causal):
    agrees({"sp": devices}, length, length, is_causal, keep_keys=True)


@pytest.mark.integration
def test_a_causal_mask_halves_the_work_and_only_permutes():
    devices, length, heads, width = 16, 1 << 15, 32, 128
    shapes = [jax.ShapeDtypeStruct((4, length, n, width), "float32") for n in (heads, 8, 8)]
    args = jdist.distribute(shapes, AbstractMesh((4, devices, 2), ("dp", "sp", "tp")), Spec("dp", "sp", "tp"))
    queries, keys = (4 * length // devices * n // 2 * width for n in (heads, 8))

    def report(is_causal, transform=lambda f: f):
        return jdist.explain(transform(functools.partial(jdist.ring_attention, axis="sp", is_causal=is_causal)), *args)

    full, causal = report(False), report(True)
    assert full.flops == pytest.approx(4 * length**2 * heads * width / (2 * devices))
    assert causal.flops / full.flops == pytest.approx((length + 1) / (2 * length))
    assert (full.bytes, causal.bytes) == (2 * (devices - 1) * keys, 2 * (devices - 1) * keys + queries + keys)
    trained = report(False, lambda f: lambda *xs: jax.vjp(f, *xs)[1](xs[0]))
    kept = report(False, lambda f: lambda *xs: jax.vjp(functools.partial(f, keep_keys=True), *xs)[1](xs[0]))
    assert kept.bytes == 2 * full.bytes < trained.bytes <= 3 * full.bytes
    assert {(c.kind, c.axes) for r in (full, causal, trained) for c in r.collectives} == {("permute", ("sp",))}


def test_on_one_device_and_without_a_batch():
    q, k, v = (x[0].astype(jnp.bfloat16) for x in arrays(6, 6))
    expected = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    check(jdist.ring_attention(q, k, v, axis="sp", is_causal=True), expected, tol=2e-2)
    got = jdist.ring_attention(*jdist.distribute((q, k, v), make_mesh(sp=3), Spec("sp")), axis="sp", is_causal=True)
    assert got.dtype == jnp.bfloat16
    np.testing.assert_allclose(jdist.compose(got).astype("f"), expected.astype("f"), atol=2e-2)


def test_what_is_refused(mesh):
    q, k, v = jdist.distribute(arrays(8, 8), mesh, Spec(None, "tp"))
    with pytest.raises(ValueError, match="no axis 'sp'"):
        jdist.ring_attention(q, k, v, axis="sp")
    with pytest.raises(ValueError, match="a divisor of the heads"):
        jdist.ring_attention(k, q, q, axis="tp")
    with pytest.raises(ValueError, match=r"returned one array.*return_residual"):
        jdist.ring_attention(q, k, v, axis="tp", kernel=jax.nn.dot_product_attention)
