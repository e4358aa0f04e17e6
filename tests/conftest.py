import importlib.util
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


def on_hopper():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


def pytest_runtest_setup(item):
    if (item.get_closest_marker("gpu") or item.get_closest_marker("te")) and not on_hopper():
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("te") and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    if (marker := item.get_closest_marker("devices")) and jax.device_count() < marker.args[0]:
        pytest.skip(f"needs {marker.args[0]} devices")
