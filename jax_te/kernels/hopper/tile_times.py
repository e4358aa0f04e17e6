"""Written by `python -m benchmarks.tiles` on an NVIDIA H100 80GB HBM3.

For each kind of main loop and each tiling: the microseconds that a tile takes besides its steps, and those of a step.
"""

from typing import Any

TILE_TIMES: dict[str, dict[Any, tuple[float, float]]] = {
    "fast": {
        (256, 128, "a"): (1.31, 0.827),
        (128, 256, "a"): (1.6, 0.831),
        (128, 192, "b"): (1.17, 0.604),
        (128, 128, "a"): (0.23, 0.46),
        (128, 128, None): (0.51, 0.501),
        (128, 64, None): (0.19, 0.397),
    },
    "split": {
        (256, 128, "a"): (1.17, 0.878),
        (128, 192, "b"): (1.18, 0.634),
        (128, 128, "a"): (0.7, 0.518),
        (128, 128, None): (0.74, 0.511),
        (128, 64, None): (0.28, 0.379),
    },
    "blocks": {
        (256, 128, "a"): (2.12, 0.84),
        (128, 128, "a"): (0.97, 0.49),
        (128, 128, None): (0.85, 0.514),
        (128, 64, None): (-0.05, 0.43),
    },
    "narrow blocks": {
        (256, 128, "a"): (1.91, 1.045),
        (128, 128, "a"): (0.79, 0.666),
        (128, 128, None): (0.92, 0.607),
        (128, 64, None): (0.16, 0.41),
    },
}
