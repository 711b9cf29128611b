"""Every example in the README, the manual and the docstrings runs, and prints what it shows."""

import doctest
import importlib
import inspect
import pkgutil
import re
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdist
from jdist._cli.main import main
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [m.name for m in pkgutil.walk_packages(jdist.__path__, "jdist.") if m.name != "jdist.__main__"]
DOCSTRINGS = [t for name in MODULES for t in doctest.DocTestFinder().find(importlib.import_module(name)) if t.examples]


def assert_runs(test, folder):
    names = {"jax": jax, "jnp": jnp, "np": np, "jdist": jdist, "mesh": jax.make_mesh((2, 4), ("dp", "tp"))}
    test.globs = {
        **names,
        "folder": folder,
        **{name: getattr(jdist, name) for name in ("Shard", "Replicate", "Partial")},
    }
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed


@pytest.mark.parametrize("test", DOCSTRINGS, ids=lambda test: test.name)
def test_docstring(test, tmp_path):
    assert_runs(test, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, capsys):
    def blocks(language):
        return re.findall(rf"```{language}\n(.*?) *```", page.read_text(), re.DOTALL)

    assert_runs(doctest.DocTestParser().get_doctest("\n".join(blocks("pycon")), {}, page.name, str(page), 0), tmp_path)
    for code in blocks("python"):
        exec(inspect.cleandoc("\n" + code), {})
    for session in blocks("console"):
        command, output = session.split("\n", 1)
        assert main(shlex.split(command)[2:]) == 0
        assert capsys.readouterr().out == output
    for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_the_api_page_has_every_name_and_signature():
    page = (ROOT / "docs/api.md").read_text()
    for module, prefix in ((jdist, ""), (jdist.testing, "testing.")):
        for name in module.__all__:
            assert f"`{prefix}{name}" in page
            if inspect.isfunction(fn := getattr(module, name)):
                signature = inspect.signature(fn)
                bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
                assert f"`{prefix}{name}{inspect.Signature(bare)}`".replace("'", '"') in page
