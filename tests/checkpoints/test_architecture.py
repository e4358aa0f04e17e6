"""A run does not restore into a model that has its shapes but computes something else."""

import pytest
from flax import nnx

import jax_te.nnx as tenn
from tests.helpers import assert_same_bits
from tests.nnx.models.tiny import filled, tiny

EXPERTS = dict(num_layers=1, num_experts=2)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    tenn.save(folder, 1, tiny(**EXPERTS))
    return folder


@pytest.mark.parametrize(
    "change",
    [
        {"num_attention_heads": 4},
        {"rotary_base": 5e5},
        {"rope_scaling": tenn.RopeScaling("linear", 2.0)},
        {"activation": "geglu"},
        {"zero_centered_gamma": True},
        {"sliding_window": 4},
        {"top_k": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_architecture_is_refused(run, change):
    with pytest.raises(ValueError, match=f"model.{next(iter(change))} is .*, but was"):
        tenn.restore(run, tiny(**EXPERTS | change))


def test_what_leaves_the_logits_alone_may_change_and_so_may_what_is_named(run):
    model = tiny(**EXPERTS, remat=True, num_gqa_groups=2, max_positions=64, balancing_loss_weight=0.1, rotary_base=5e5)
    model.final_norm.scale.set_value(0 * model.final_norm.scale[...])
    assert tenn.restore(run, model, changed_settings=["rotary_base"]) == 1
    assert_same_bits(model.final_norm.scale[...], tiny(**EXPERTS).final_norm.scale[...])


def test_a_run_from_before_longrope_opens_and_its_scaling_is_still_checked(tmp_path, monkeypatch):
    def as_stored_then(scaling):
        return {name: value for name, value in vars(scaling).items() if not name.endswith("_factors")}

    def build(factor):
        return tiny(num_layers=1, rope_scaling=tenn.RopeScaling("llama3", factor, 64))

    with monkeypatch.context() as patch:
        patch.setattr("jax_te.nnx.architecture._for_json", as_stored_then)
        tenn.save(tmp_path, 1, build(8.0))
    assert tenn.restore(tmp_path, build(8.0)) == 1
    with pytest.raises(ValueError, match=r"model\.rope_scaling is"):
        tenn.restore(tmp_path, build(4.0))


def test_layers_in_a_model_of_ones_own_are_checked_too(tmp_path):
    def build(**options):
        options = dict(num_attention_heads=2, hidden_dropout=0, attention_dropout=0, recipe=None) | options
        return filled(lambda: nnx.Sequential(tenn.TransformerLayer(8, 8, **options, rngs=nnx.Rngs(0))))

    tenn.save(tmp_path, 1, build())
    for name, value in {"num_attention_heads": 4, "activation": "relu", "qk_norm_type": "L2Normalization"}.items():
        with pytest.raises(ValueError, match=rf"model\.layers\.0\..*{name} is"):
            tenn.restore(tmp_path, build(**{name: value}))
