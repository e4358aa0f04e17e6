import pytest

from tests.differential import Case, check


@pytest.mark.parametrize("seed", range(8))
def test_a_nest_of_transformations_changes_no_result(seed):
    check(Case.draw(seed))
