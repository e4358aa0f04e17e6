"""A test that is renamed does not drop out of a run unnoticed."""

from pathlib import Path

import pytest

from tests.selection import MARKED

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("marker", MARKED)
def test_each_entry_names_a_test(marker):
    for entry in MARKED[marker]:
        path, _, test = entry.partition("::")
        assert (ROOT / path).exists(), entry
        if test:
            assert f"def {test.partition('[')[0]}" in (ROOT / path).read_text(), entry
