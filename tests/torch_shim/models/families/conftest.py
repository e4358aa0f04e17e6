import pytest

from tests.torch_shim.models.families.comparison import Comparison


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture
def compare(torch, transformers, tmp_path):
    return Comparison(torch, transformers, tmp_path)
