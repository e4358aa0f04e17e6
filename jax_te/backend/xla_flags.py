"""What XLA has been told, where our kernels have to follow it."""

import os
import re

_DETERMINISM = re.compile(r"--(xla_gpu_deterministic_ops|xla_gpu_exclude_nondeterministic_ops)(?:=(\S*))?(?!\S)")


def wants_determinism() -> bool:
    """Whether `XLA_FLAGS` asks for results that repeat bit for bit. A trace cannot see the options of its `jit`."""
    last_values = dict(_DETERMINISM.findall(os.environ.get("XLA_FLAGS", "")))
    return any(value.strip("\"'").lower() in ("", "true", "1") for value in last_values.values())
