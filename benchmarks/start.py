"""Seconds from a new process to its first training step, with no XLA flag. Run: python -m benchmarks.start LAYERS"""

import argparse
import dataclasses
import json
import time
from functools import partial

from benchmarks.workloads import MODELS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=int, help="the depth; all else is as in qwen3-0.6b")
    parser.add_argument("--alternate", action="store_true", help="give every other layer a sliding window")
    options = parser.parse_args()
    shape = dataclasses.replace(MODELS["qwen3-0.6b"], layers=options.layers, batch=2)
    windows = tuple(512 if options.alternate and layer % 2 else None for layer in range(shape.layers))
    start, seconds = time.perf_counter(), {}

    def note(name, result=None):
        jax.block_until_ready(result)
        seconds[name] = round(time.perf_counter() - start, 1)

    import jax

    import jax_te as te
    from benchmarks import decoder

    note("imported")
    create = partial(decoder.create, shape, decoder.Settings(), te.adamw(1e-4), sliding_window=windows)
    state = jax.jit(create)(jax.random.key(0))
    tokens = jax.random.randint(jax.random.key(1), (shape.batch, shape.seq + 1), 0, shape.vocab)
    note("created", state)
    note("stepped", jax.jit(decoder.train_step, donate_argnums=0)(state, tokens))
    print(json.dumps({"device": jax.devices()[0].device_kind, **vars(options), "seconds": seconds}))


if __name__ == "__main__":
    main()
