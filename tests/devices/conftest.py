from tests.layers.conftest import quick_compiles  # noqa: F401
