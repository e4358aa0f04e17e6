"""What a settled step pays for being able to measure unset scales. Run: python -m benchmarks.unset_scales [MODEL ...]

The default step and that under `match_te=True` take many short turns in one process, on the same arrays.
"""

import argparse
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.steps import UNTUNED
from benchmarks.turns import start_workers, take_turns
from benchmarks.workloads import MODELS, Contender, clock


def lowered_step(shape, match_te):
    """A step on a flat list of arrays, which is the same under both recipes, and the function that makes that list."""
    import jax

    import jax_te as te
    from benchmarks import decoder

    settings = decoder.Settings(te.DelayedScaling(match_te=match_te))
    create = partial(decoder.create, shape, settings, te.adamw(1e-4))
    key = jax.random.key(0, impl="rbg")
    arrays, structure = jax.tree.flatten(jax.eval_shape(create, key))

    def step(arrays, tokens):
        state, loss = decoder.train_step(jax.tree.unflatten(structure, arrays), tokens)
        return jax.tree.leaves(state), loss

    lowered = jax.jit(step, donate_argnums=0).lower(arrays, shape.batches()[0])
    return lowered, partial(jax.jit(lambda key: jax.tree.leaves(create(key))).lower(key).compile(), key)


def prepare(model, lock):
    import jax.numpy as jnp

    shape = MODELS[model]
    with ThreadPoolExecutor() as pool:  # the first compiles while the second is traced
        lowered, create = lowered_step(shape, match_te=False)
        compiling = pool.submit(lowered.compile, UNTUNED)
        lowered, _ = lowered_step(shape, match_te=True)
        as_te = lowered.compile(UNTUNED)
        default = compiling.result()

    def measure():
        arrays = create()
        batches = itertools.cycle(list(map(jnp.asarray, shape.batches())))

        def run(step):
            nonlocal arrays
            arrays, loss = step(arrays, next(batches))
            return loss

        for _ in range(5):
            float(run(default))
        contenders = {
            "default": Contender(partial(run, default), float),
            "match_te": Contender(partial(run, as_te), float),
        }
        result = clock(contenders, rounds=11, calls=3)
        del arrays
        arrays = create()
        arrays[-1].block_until_ready()
        start = time.perf_counter()
        float(run(default))
        return result | {"first_step_ms": (time.perf_counter() - start) * 1e3}

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["llama-1b", "qwen3-0.6b"], metavar="|".join(MODELS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures")
    options = parser.parse_args()
    report = {}
    for (model,), result in take_turns(start_workers(prepare, [(model,) for model in options.models])):
        report[model] = result
        default, as_te = result["default"]["ms"], result["match_te"]["ms"]
        cost = f"{default:.1f} ms against {as_te:.1f}, {default / as_te - 1:+.2%}"
        print(f"{model:13}{cost}; with no scale set, {result['first_step_ms']:.1f} ms", flush=True)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
