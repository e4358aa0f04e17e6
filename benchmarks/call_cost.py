"""What the way of calling costs a step that the host bounds. Run: python -m benchmarks.call_cost [--layers 4]

It times forward plus backward of GPT-2-small layers under delayed scaling: captured, captured without packing the FP8
state, and under `jax.jit` on lists of arrays.
"""

import argparse
from functools import partial
from unittest import mock

import jax

from benchmarks import ours
from benchmarks.workloads import SMALL, clock, prepare
from jax_te.backend import packing


def captured_without_packing(recipe):
    with mock.patch.object(packing, "plan", return_value={}):
        return ours.small_on_a_module(recipe)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4, help="`small` has 12")
    parser.add_argument("--rounds", type=int, default=31, help="turns of ten calls each")
    options = parser.parse_args()
    SMALL["layers"] = options.layers
    recipe = ours.RECIPES["delayed"]
    builders = {
        "captured": partial(ours.small_on_a_module, recipe),
        "captured, without packing": partial(captured_without_packing, recipe),
        "jax.jit on arrays": partial(ours.small, recipe, packed=False),
    }
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__, flush=True)
    for name, times in clock(prepare(builders), options.rounds).items():
        print(f"{name:28}{times['ms']:7.3f} ms ({times['least']:.3f}..{times['most']:.3f})")


if __name__ == "__main__":
    main()
