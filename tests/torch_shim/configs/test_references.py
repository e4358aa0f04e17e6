"""References between a configuration's values."""

import pytest

import jax_te as te
from torch_shim import recipe_from_te

OmegaConf = pytest.importorskip("omegaconf").OmegaConf
pytestmark = pytest.mark.filterwarnings("error")

CURRENT = te.Float8CurrentScaling()


def with_recipe(kind, /, **others):
    return {"model": {"fp8": "hybrid", "fp8_recipe": kind}, **others}


@pytest.mark.parametrize(
    "settings",
    [
        with_recipe("${kind}", kind="tensorwise"),
        with_recipe("${..kinds[1]}", kinds=["delayed", "tensorwise"]),
        with_recipe("${a}${b}", a="tensor", b="${c}", c="wise"),
        with_recipe("${kinds.${gpu}}", gpu="h100", kinds={"h100": "tensorwise"}),
        with_recipe("${alias.h100}", alias="${kinds}", kinds={"h100": "tensorwise"}),
        with_recipe("tensorwise", out="${oc.env:OUT}/${now:%H}", steps="${multiply:2,3}", data="???", text="${"),
        {"on": "hybrid", "model": {"f": "${on}", "fp8": "${.f}", "fp8_recipe": "tensorwise"}},
        {"shared": {"fp8": "hybrid", "fp8_recipe": "tensorwise"}, "model": "${shared}"},
    ],
)
def test_references_are_resolved(settings):
    assert recipe_from_te(settings) == CURRENT


@pytest.mark.parametrize("wrap", [dict, OmegaConf.create])
@pytest.mark.parametrize(
    "settings",
    [
        with_recipe("${oc.env:KIND}"),
        with_recipe("${oc.env:KIND,delayed}"),
        with_recipe("${kind}", kind="${oc.env:KIND}"),
        with_recipe("${kinds.${oc.env:KIND}}", kinds={"tensorwise": "tensorwise"}),
        with_recipe("${${resolver}:KIND}", resolver="oc.env"),
        with_recipe("${missing}"),
        with_recipe("???"),
        with_recipe("${a}", a="${b}", b="${a}"),
        with_recipe("${v0}", **{f"v{i}": f"${{v{i + 1}}}${{v{i + 1}}}" for i in range(50)}, v50="x"),
        {"bf16": True, "fp8": "${oc.env:KIND}"},
        {"bf16": True, "precision": "${oc.env:KIND}"},
        {"bf16": True, "model": "${elsewhere}"},
        {"fp8_cfg": {"enabled": "${oc.env:KIND}", "fp8": "hybrid"}},
    ],
)
def test_what_only_the_run_knew_is_refused(settings, wrap, monkeypatch):
    monkeypatch.setenv("KIND", "tensorwise")
    with pytest.raises(ValueError, match="whose value is not in this configuration"):
        recipe_from_te(wrap(settings))


def test_a_section_of_omegaconfs_object_may_refer_to_the_rest():
    settings = OmegaConf.create(with_recipe("${kind}", kind="tensorwise"))
    assert recipe_from_te(settings) == recipe_from_te(settings.model) == CURRENT


def test_tes_fields_may_refer_to_each_other_but_not_to_this_process(monkeypatch):
    monkeypatch.setenv("MARGIN", "3")
    fields = {"class": "DelayedScaling", "margin": 2, "amax_history_len": "${margin}"}
    assert recipe_from_te(fields) == te.DelayedScaling(margin=2, amax_history_len=2)
    with pytest.raises(ValueError, match="margin"):
        recipe_from_te(OmegaConf.create(fields | {"margin": "${oc.env:MARGIN}"}))


def test_sections_that_multiply_each_other_are_stopped():
    doubling = {f"v{i}": [f"${{v{i + 1}}}"] * 2 for i in range(50)}
    with pytest.raises(ValueError, match="over the limit"):
        recipe_from_te(with_recipe("tensorwise", **doubling, v50=[1]))
