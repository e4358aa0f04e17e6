"""Time each tiling of the Hopper product, and rewrite their table. Run: python -m benchmarks.tiles"""

import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import Contender, clock, prepare
from jax_te.backend import devices
from jax_te.kernels.hopper import matmul, tile_times
from jax_te.kernels.hopper.tiling import TILE_K, Tiling
from jax_te.quantization.tensor import QuantizedTensor

ANY_LOOP = [(256, 128, "a"), (128, 128, "a"), (128, 128, None), (128, 64, None)]
# A second accumulator leaves registers for at most 192 columns, and a block of a weight spans 128.
CANDIDATES = {
    "fast": [ANY_LOOP[0], (128, 256, "a"), (128, 192, "b"), *ANY_LOOP[1:]],
    "split": [ANY_LOOP[0], (128, 192, "b"), *ANY_LOOP[1:]],
    "blocks": ANY_LOOP,
    "narrow blocks": ANY_LOOP,
}
STEPS = (8, 48)
HEADER = '''"""Written by `python -m benchmarks.tiles` on an {device}.

For each kind of main loop and each tiling: the microseconds that a tile takes besides its steps, and those of a step.
"""

from typing import Any

TILE_TIMES: dict[str, dict[Any, tuple[float, float]]] = {{
'''


def operand(rows, depth, block):
    values = (64 * np.random.default_rng(0).normal(size=(509, depth))).astype(jnp.float8_e4m3fn)
    scales = np.ones((-(-rows // block[0]), depth // block[1]) if block else (), np.float32)
    return jax.device_put(QuantizedTensor(np.resize(values, (rows, depth)), scales, block))


def contender(loop, tiling, steps):
    """A product of about half a millisecond, in which every multiprocessor takes the same number of tiles."""
    workers = devices.multiprocessors() // tiling.cluster_size
    across = max(size for size in range(1, 23) if workers % size == 0)
    turns = (768 // steps) * (256 * 128) // (tiling.rows * tiling.columns)
    blocks = {"blocks": ((1, 128), (128, 128)), "narrow blocks": ((1, 128), (1, 128))}.get(loop, (None, None))
    sizes = workers // across * turns * tiling.span[0], across * tiling.span[1]
    a, b = (operand(size, steps * TILE_K, block) for size, block in zip(sizes, blocks, strict=True))
    step = partial(matmul.matmul, a, b, None, None, dtype=jnp.dtype("bfloat16"), split=loop != "fast", tiling=tiling)
    return Contender(step, jax.block_until_ready, {"turns": turns})


def measure(loop):
    keys = [(shape, steps) for shape in CANDIDATES[loop] for steps in STEPS]
    contenders = prepare({key: partial(contender, loop, Tiling(*key[0]), key[1]) for key in keys})
    times, table = clock(contenders, rounds=9), {}
    for shape in CANDIDATES[loop]:
        of_a_tile = [1e3 * times[shape, steps]["ms"] / contenders[shape, steps].facts["turns"] for steps in STEPS]
        per_step, per_tile = np.polyfit(STEPS, of_a_tile, 1)
        table[shape] = round(float(per_tile), 2), round(float(per_step), 3)
    return table


def write(tables):
    text = HEADER.format(device=jax.devices()[0].device_kind)
    for loop, table in tables.items():
        text += f"    {loop!r}: {{\n" + "".join(f"        {k}: {v},\n" for k, v in table.items()) + "    },\n"
    Path(tile_times.__file__).write_text(text.replace("'", '"') + "}\n")


if __name__ == "__main__":
    if devices.compute_capability() != devices.HOPPER:
        sys.exit("This benchmark needs a Hopper GPU, and JAX finds none.")
    write({loop: measure(loop) for loop in CANDIDATES})
