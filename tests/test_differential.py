import pytest

import jax_te as te
from tests.differential import Case, check


@pytest.mark.parametrize("seed", range(8))
def test_a_nest_of_transformations_changes_no_result(seed):
    check(Case.draw(seed))


@pytest.mark.parametrize(
    ("layer", "recipe", "nest"),
    [
        ("batched dot_general", te.Float8BlockScaling(), ("vmap", "jit", "chain")),
        ("GroupedLinear", te.Float8CurrentScaling(override_linear_precision=(True, False, True)), ("vmap", "vmap")),
    ],
    ids=["residuals keep their batch axes", "ragged products in high precision"],
)
def test_rare_nests_under_vmap(layer, recipe, nest):
    check(Case(0, layer, recipe, nest, "float32", trains_input=True, trained_share=1, fp8_weights=False))
