"""Checkpoints restore to any mesh, refuse what does not fit, and survive a killed save."""

import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdist
from benchmarks import strategies
from jdist._cli import gpt
from jdist.testing import assert_close
from tests.helpers import ROOT, S0, S1, P, R, check, clean_env, hostile, make_mesh, normal


def sample():
    """What `tests/data/checkpoint-v1` holds. Neither may ever change."""
    return {
        "uneven": np.arange(35, dtype="f").reshape(7, 5),
        "owed": [np.arange(6, dtype=jnp.bfloat16)],
        "keys": jax.random.split(jax.random.key(7), 3),
        "count": np.int32(12),
        "empty": np.zeros((0, 3), "f"),
        "name": "run",
        "rate": 0.25,
    }


def placed_sample(mesh, cut):
    return jdist.distribute(
        sample(),
        mesh,
        jdist.by_path(sample(), {"uneven": cut, "owed": [P, *cut[1:]][: len(cut)], "keys": [S0] * len(cut)}),
    )


def test_version_1_still_opens():
    assert_close(
        jdist.load(ROOT / "tests/data/checkpoint-v1", placed_sample(make_mesh(x=3), [S1])), sample(), rtol=0, atol=0
    )


@pytest.mark.parametrize(("sizes", "cut"), [({"x": 3}, [S1]), ({"x": 1}, [R]), ({"a": 4, "b": 2}, [S0, S0])])
def test_restores_to_other_meshes_and_padding(any_mesh, tmp_path, sizes, cut):
    jdist.save(
        tmp_path / "c", {**placed_sample(any_mesh, [S1, S0]), "uneven": hostile(sample()["uneven"], any_mesh, [S1, S0])}
    )
    like = placed_sample(make_mesh(**sizes), cut)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if hasattr(x, "shape") else None if x is None else type(x)(),
        like,
    )
    out = jdist.load(tmp_path / "c", shapes)
    assert jax.tree.structure(out) == jax.tree.structure(like)
    assert_close(out, sample(), rtol=0, atol=0)
    assert not np.isnan(jax.tree.leaves(out["uneven"])[0]).any()


def test_plain_arrays_and_host_memory(mesh, tmp_path):
    jdist.save(tmp_path / "c", sample())
    assert_close(jdist.load(tmp_path / "c", sample()), sample())
    x = jdist.distribute(normal(5, 3), mesh, [S0, S0], memory_kind="pinned_host")
    jdist.save(tmp_path / "d", x)
    assert jdist.load(tmp_path / "d", x).sharding == x.sharding
    check(jdist.load(tmp_path / "d", normal(5, 3)), normal(5, 3))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"a": {"w": normal(6)}}, r"like\['a'\]\['w'\]: it is float32\[6\], but .* holds float32\[5\]"),
        ({"a": {"w": np.zeros(5, "i")}}, r"like\['a'\]\['w'\]: it is int32"),
        ({"a": {"v": normal(5)}}, r"like\['a'\]\['v'\]: the checkpoint .* has no such leaf"),
        ({"a": {}}, r"lacks \['a'\]\['w'\]"),
    ],
)
def test_what_does_not_fit_is_refused(mesh, tmp_path, like, message):
    jdist.save(tmp_path / "c", jdist.distribute({"a": {"w": normal(5)}}, mesh, [R, S0]))
    with pytest.raises(ValueError, match=message):
        jdist.load(tmp_path / "c", jdist.distribute(like, mesh, [R, S0]))


def test_nothing_is_overwritten_unasked(tmp_path):
    jdist.save(tmp_path / "c", normal(3))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        jdist.save(tmp_path / "c", normal(3, seed=1))
    check(jdist.load(tmp_path / "c", normal(3)), normal(3))
    jdist.save(tmp_path / "c", normal(3, seed=1), overwrite=True)
    check(jdist.load(tmp_path / "c", normal(3)), normal(3, seed=1))
    (tmp_path / "mine" / "1").mkdir(parents=True)
    with pytest.raises(FileExistsError, match="not a jdist checkpoint"):
        jdist.save(tmp_path / "mine", normal(3), overwrite=True)
    assert (tmp_path / "mine" / "1").exists()
    with pytest.raises(FileNotFoundError, match="no such folder"):
        jdist.load(tmp_path / "none", normal(3))


def test_a_later_format_is_refused(tmp_path):
    shutil.copytree(ROOT / "tests/data/checkpoint-v1", tmp_path / "c")
    index = tmp_path / "c/0/index/metadata"
    index.write_text(json.dumps({**json.loads(index.read_text()), "version": 99}))
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        jdist.load(tmp_path / "c", sample())


def test_a_killed_save_leaves_the_last_checkpoint_whole(tmp_path):
    jdist.save(tmp_path / "c", np.zeros(4, "f"))
    script = """
import os, sys, threading, time, pathlib, numpy as np, jdist
def kill_once_writing():
    while not list(pathlib.Path(sys.argv[1]).glob("1*/arrays*/*")):
        time.sleep(0.001)
    os.kill(os.getpid(), 9)
threading.Thread(target=kill_once_writing, daemon=True).start()
jdist.save(sys.argv[1], np.random.default_rng(0).random(1 << 24, "f"), overwrite=True)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "c"], env=clean_env(), timeout=120).returncode == -9
    check(jdist.load(tmp_path / "c", normal(4)), np.zeros(4, "f"))
    jdist.save(tmp_path / "c", normal(4), overwrite=True)
    check(jdist.load(tmp_path / "c", normal(4)), normal(4))


def test_without_orbax(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ImportError, match="`checkpoint` extra"):
        jdist.save(tmp_path / "c", normal(3))


def test_training_resumes_on_another_mesh(tmp_path):
    args, step = strategies.inputs(gpt.Sizes(37, 16, 4, 1, 8, 6)), jdist.spmdize(gpt.step)

    def run(params, state, tokens):
        losses = []
        for _ in range(3):
            params, state, loss = step(params, state, tokens)
            losses.append(loss)
        return (params, state), np.array(losses)

    *start, tokens = strategies.distributed("fsdp_tp", args)
    middle, _ = run(*start, tokens)
    jdist.save(tmp_path / "c", middle)
    *like, other_tokens = strategies.distributed("fsdp", args, make_mesh(dp=3))
    check(run(*jdist.load(tmp_path / "c", tuple(like)), other_tokens)[1], run(*middle, tokens)[1])


def test_64_bit_host_values_are_kept(tmp_path):
    tree = {"tokens": np.int64(5_000_000_000), "times": np.array([1_700_000_000.5])}
    jdist.save(tmp_path / "c", tree)
    out = jdist.load(tmp_path / "c", tree)
    assert (out["tokens"].item(), out["times"].tolist()) == (5_000_000_000, [1_700_000_000.5])
