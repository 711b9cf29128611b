"""What DTensors, plans and reports show."""

from xml.etree import ElementTree

import jax
import pytest
from jax.sharding import AbstractMesh

import jdist
from jdist import Partial
from tests.helpers import S0, S1, P, R, make_mesh, normal


def labels(svg):
    return [node.text for node in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_devices_are_named_by_id():
    x = jdist.distribute(normal(3, 2), make_mesh(a=2, b=2, devices=[5, 1, 7, 2]), [S0, Partial("max")])
    assert labels(x._repr_html_())[1:-1] == ["max(5 | 1)", "[0:2, :]", "max(7 | 2)", "[2:3, :]"]


@pytest.mark.parametrize("placements", [[S0, S1], [S0, S0], [P, S1], [R, R], [P, P]])
def test_large_meshes_stay_small(placements):
    x = jdist.distribute(jax.ShapeDtypeStruct((1000, 1000), "f"), AbstractMesh((64, 64), ("a", "b")), placements)
    lines = str(jdist.visualize(x)).splitlines()
    assert len(lines) <= 52
    assert max(map(len, lines)) <= 170
    assert any("4095" in label for label in labels(jdist.visualize(x).svg()))


def test_users_text_stays_text():
    mesh = make_mesh(**{"<b>&": 2})
    x = jdist.distribute(normal(4), mesh, [S0])
    for shown in (x, jdist.plan((4,), "f", mesh, [S0], [R]), jdist.explain(lambda x: x.sum(), x)):
        html = shown._repr_html_()
        assert "<b>&" in "".join(ElementTree.fromstring(html.replace("<br>", "")).itertext())


def test_repr_fetches_nothing(mesh):
    x = jdist.distribute(normal(8, 16), mesh, [S0, P])
    jax.tree.leaves(x)[0].delete()
    assert repr(x) == "DTensor(f32[8@dp, 16] partial(tp) on (dp=2, tp=4))"
    assert "0 + 1 + 2 + 3" in str(jdist.visualize(x))
