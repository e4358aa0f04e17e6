"""Written by `python -m benchmarks.tiles` on an NVIDIA H100 80GB HBM3.

For each kind of main loop and each tiling: the microseconds that a tile takes besides its steps, and those of a step.
"""

from typing import Any

TILE_TIMES: dict[str, dict[Any, tuple[float, float]]] = {
    "fast": {
        (256, 128, "a"): (1.62, 0.786),
        (128, 256, "a"): (1.4, 0.812),
        (128, 192, "b"): (1.24, 0.604),
        (128, 128, "a"): (0.33, 0.454),
        (128, 128, None): (0.58, 0.491),
        (128, 64, None): (0.18, 0.399),
    },
    "split": {
        (256, 128, "a"): (1.33, 0.86),
        (128, 192, "b"): (0.96, 0.654),
        (128, 128, "a"): (0.66, 0.519),
        (128, 128, None): (0.57, 0.523),
        (128, 64, None): (0.27, 0.384),
    },
    "blocks": {
        (256, 128, "a"): (0.46, 1.023),
        (128, 128, "a"): (0.5, 0.57),
        (128, 128, None): (0.83, 0.542),
        (128, 64, None): (0.16, 0.41),
    },
    "narrow blocks": {
        (256, 128, "a"): (1.14, 1.163),
        (128, 128, "a"): (0.34, 0.742),
        (128, 128, None): (0.47, 0.72),
        (128, 64, None): (0.43, 0.418),
    },
}
