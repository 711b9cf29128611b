"""Chains of pads, slices, rolls and windows are right on blocks, and receive their halo and no more."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh

import jdist
from jdist._ir import stencils
from jdist._rewrite.steps import Tile
from tests.audit import free_halos
from tests.helpers import S0, S1, check, hostile, make_mesh, normal, quick
from tests.test_rewrites import forcing

MODES = "constant", "edge", "reflect", "symmetric", "wrap"
ROW = 256 * 4


def taps(mode):
    def stencil(u):
        p = jnp.pad(u, ((2, 2), (0, 0)), mode)
        return sum(weight * p[i : i + len(u)] for i, weight in enumerate([1.0, -8.0, 3.0, 8.0, -2.0]))

    return stencil


def box(u):
    p, (n, m) = jnp.pad(u, 1, "wrap"), u.shape
    return sum((1 + i + 2 * j) * p[i : i + n, j : j + m] for i in range(3) for j in range(3))


def fluxes(u):
    p = jnp.pad(u, ((1, 1), (0, 0)), "edge")
    flux = jnp.maximum(p[1:], p[:-1]) * jnp.diff(p, axis=0)
    return u + jnp.diff(flux, axis=0)


def ghost_cells(u):
    p = jnp.zeros((len(u) + 2, u.shape[1])).at[1:-1].set(u)
    p = p.at[0].set(-p[1]).at[-1].set(p[-2])
    return p[2:] + 2 * p[:-2]


def walls(u):
    p = jnp.concatenate([1 - u[:1], u, 2 * u[-1:] - u[-2:-1]])
    return p[2:] - p[:-2]


def blurred(u):
    kernel = jnp.array([1.0, 2.0, 4.0])
    p = jax.scipy.signal.convolve2d(jnp.pad(u, 1, "reflect"), kernel[None], "valid")
    return jax.scipy.signal.convolve2d(p, kernel[:, None], "valid")


def pooled(u):
    return lax.reduce_window(jnp.pad(u, ((2, 2), (0, 0)), "edge"), -jnp.inf, lax.max, (5, 1), (1, 1), "VALID")


# The rows that a device lacks; and those that it receives for the value and the gradient together.
STENCILS = {
    **{mode: (taps(mode), 4, 8) for mode in MODES},
    "rolls": (lambda u: sum(shift * jnp.roll(u, shift, 0) for shift in (-2, -1, 1, 2)), 4, 8),
    "diagonals": (lambda u: sum(i * jnp.roll(u, (i, j), (0, 1)) for i in (-1, 1) for j in (-1, 1)), 2, 4),
    "box": (box, 2, 4),
    "fluxes": (fluxes, 2, 6),
    "ghost cells": (ghost_cells, 2, 4),
    "walls": (walls, 2, 4),
    "blurred": (blurred, 2, 4),
    "pooled": (pooled, 4, 16),
}


def and_gradient(fn):
    def both(*args):
        out, pull = jax.vjp(fn, *args)
        return out, *pull(jnp.sin(out))

    return both


def received(fn, *shapes, devices=64):
    mesh = AbstractMesh((devices,), ("x",))
    args = [jdist.distribute(jax.ShapeDtypeStruct(shape, "f"), mesh, [S0]) for shape in shapes]
    with free_halos():
        return jdist.explain(jdist.spmdize(fn, out_placements=[S0]), *args).bytes


def is_right(fn, mesh, placements, *arrays):
    with free_halos():
        actual = jdist.spmdize(fn, out_placements=placements)(*(hostile(x, mesh, placements) for x in arrays))
    check(actual, jax.jit(fn)(*arrays), tol=2e-4)


@pytest.mark.parametrize("case", STENCILS.values(), ids=STENCILS)
def test_a_stencil_receives_its_halo(case):
    fn, forward, both = case
    # Padding the columns first makes a row two longer.
    assert received(fn, (8192, 256)) <= forward * (ROW + 8)
    assert received(and_gradient(fn), (8192, 256)) <= both * (ROW + 8)


def test_a_stencil_in_a_loop_receives_its_halo_on_each_trip():
    def evolved(u):
        return lax.scan(lambda u, _: (box(u), None), u, length=5)[0]

    assert received(and_gradient(evolved), (8192, 256)) <= 5 * 4 * (ROW + 8)


@pytest.mark.parametrize("case", quick(STENCILS, "wrap", "fluxes", "blurred"))
def test_a_stencil_has_its_value_and_gradient(case):
    is_right(and_gradient(case[0]), make_mesh(x=4, y=2), [S0, S1], normal(22, 9))


@pytest.mark.parametrize("groups", [1, 4])
def test_a_convolution_of_a_padded_signal(groups):
    def layer(x, w):
        p = jnp.pad(x, ((3, 0), (0, 0)), "reflect")[None]
        return lax.conv_general_dilated(p, w, (1,), "VALID", None, None, ("NWC", "WIO", "NWC"), groups)[0]

    def both(x):
        return and_gradient(layer)(x, jnp.sin(jnp.arange(256.0 // groups)).reshape(4, -1, 8))

    for placements in ([S0, S1], [S1, S0]):
        is_right(lambda x: (*both(x)[:2], x + both(x)[2].sum()), make_mesh(x=4, y=2), placements, normal(30, 8))
    assert received(lambda x: both(x)[:2], (8192, 8)) <= 2 * 3 * 32


def recurrence(x):
    def combine(first, second):
        return first[0] * second[0], second[0] * first[1] + second[1]

    return lax.associative_scan(combine, (jnp.cos(x), x))[1]


@pytest.mark.integration
@pytest.mark.parametrize("length", [1000, 8192, 10007])
def test_a_prefix_scan_receives_two_rows_at_each_level(length):
    levels = math.floor(math.log2(length))
    assert received(functools.partial(lax.associative_scan, jnp.logaddexp), (length, 256)) <= 2 * levels * ROW
    assert received(recurrence, (length, 256), devices=8) <= 4 * levels * ROW


@pytest.mark.integration
def test_a_prefix_scan_has_its_value_and_gradient():
    is_right(and_gradient(recurrence), make_mesh(x=4), [S0], normal(27, 2))


def random_chain(seed):
    """A function of an array of at least 12 by 12, which gives one of the same shape."""

    def chain(u):
        rng = np.random.default_rng(seed)

        def fitted(x, shape):
            x = jnp.pad(x, [(max(0, n - m), 0) for n, m in zip(shape, x.shape, strict=True)], MODES[rng.integers(5)])
            return lax.slice(
                x, low := [rng.integers(m - n + 1) for n, m in zip(shape, x.shape, strict=True)], np.add(low, shape)
            )

        def small(least=0, count=2):
            return rng.integers(least, 3, count).tolist()

        ops = [
            lambda x: jnp.pad(x, [small(), small()], MODES[rng.integers(5)]),
            lambda x: jnp.pad(x, [small(), small()], MODES[rng.integers(5)]),
            lambda x: lax.pad(x, 0.5, [(*small(-1), rng.integers(5) // 4), (*small(-1), 0)]),
            lambda x: x[small()[0] : len(x) - small()[0] : 1 + rng.integers(5) // 4],
            lambda x: jnp.roll(x, small(-2), (0, 1)),
            lambda x: jnp.flip(x, rng.integers(2)),
            lambda x: x + 2 * fitted(values[rng.integers(len(values))], x.shape),
            lambda x: x * jnp.cos(fitted(values[rng.integers(len(values))], x.shape)),
            lambda x: x + jnp.arange(len(x))[:, None] / 8,
            lambda x: x.at[0].set(x[-1]).at[:, 1:3].add(x[:, -2:]),
            lambda x: jnp.concatenate([x[-2:] * 2, x, x[1:2]]),
            lambda x: lax.reduce_window(x, 0.0, lax.add, small(1), small(1), "SAME"),
            lambda x: lax.reduce_window(x, -jnp.inf, lax.max, small(1), (1 + rng.integers(3), 1), "SAME"),
            lambda x: lax.conv(x[None, None], normal(1, 1, *small(1)), small(1), "SAME")[0, 0],
        ]
        values = [u]
        for _ in range(rng.integers(2, 6)):
            x = values[-1] if min(values[-1].shape) > 4 else u
            values.append(ops[rng.integers(len(ops))](x))
        return fitted(values[-1], u.shape) - fitted(values[-1], u.shape) / 2

    return chain


@pytest.mark.integration
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.slow)], ids=str)
def test_random_chains(seeds, monkeypatch):
    monkeypatch.setattr(stencils, "_GAIN", math.inf)
    meshes = [((4, 2), [S0, S1]), ((2, 3), [S0, S1]), ((2, 4), [S0, S0]), ((3, 2), [S1, S0])]
    for seed, (sizes, placements) in zip(seeds, itertools.cycle(meshes)):
        print(seed)
        shape = np.random.default_rng(seed).integers(12, 33, 2).tolist()
        is_right(and_gradient(random_chain(seed)), make_mesh(x=sizes[0], y=sizes[1]), placements, normal(*shape))


def convolved(w, x):
    padded = jnp.pad(jnp.exp(x), ((0, 0), (1, 1), (2, 0)), "reflect")[:, None]
    return lax.conv(padded, w[None, None, :3, :3], (1, 1), "VALID")[:, 0]


@pytest.mark.integration
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 30), marks=pytest.mark.slow)], ids=str)
def test_a_stencil_runs_on_tiles_of_its_batch(seeds, monkeypatch):
    monkeypatch.setattr(stencils, "_GAIN", math.inf)
    mesh, shape, tiled = make_mesh(x=2, y=3), (14, 13, 12), set()
    for seed in seeds:
        print(seed)
        model = convolved if seed % 3 == 0 else lambda w, x, seed=seed: jax.vmap(random_chain(seed))(x * w)
        fn = jax.value_and_grad(lambda w, x, model=model: jnp.sin(model(w, jnp.tanh(x))).sum(), (0, 1))
        w, x = normal(*shape[1:]) / 4, normal(*shape)
        args = w, hostile(x, mesh, [S0, S1])
        with forcing(lambda ops, seed=seed: [Tile("tanh 0", 0, 2 + seed % 2, 2)]), free_halos():
            step = jdist.spmdize(fn)
            check(step(*args), jax.jit(fn)(w, x), tol=1e-3)
            nodes = jdist.explain(step, *args)._program.graph.nodes
        tiled |= {bool(node.params["stencil"].sizes) for node in nodes if node.name == "stencil"}
    assert tiled == {True}
