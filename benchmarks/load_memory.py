"""The host memory that `load_model` and `save_model` need. Run, on Linux: python -m benchmarks.load_memory [GB ...]

Each size is a Llama of random bfloat16 weights, loaded in that type by a process of its own. On a CPU the model itself
lies in host memory, so it is subtracted. That can hide an early peak, so the peak of NumPy's and Python's memory is
given too.
"""

import argparse
import functools
import json
import multiprocessing
import re
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

VOCABULARY = 32768


def write_llama(folder, gigabytes):
    """Returns the bytes of its largest tensor."""
    import jax_te.nnx as tenn
    from torch_shim.formats import safetensors_file
    from torch_shim.formats.tensors import DTYPES, Tensor
    from torch_shim.models.families import Spelling

    width = 1024 if gigabytes < 2 else 2048
    layers = max(round((gigabytes * 1e9 / 2 - 2 * VOCABULARY * width) / (16 * width**2)), 1)
    settings = dict(model_type="llama", vocab_size=VOCABULARY, hidden_size=width, intermediate_size=4 * width)
    settings |= dict(num_hidden_layers=layers, num_attention_heads=16)
    (folder / "config.json").write_text(json.dumps(settings))

    def values(shape):
        return np.random.default_rng(0).integers(0x3000, 0x3C00, shape, np.uint16).view(DTYPES["bfloat16"])

    layout = Spelling("llama").layout(tenn.LanguageModelConfig.from_hugging_face(settings))
    tensors = {
        key: Tensor.computed(place.shape, DTYPES["bfloat16"], functools.partial(values, place.shape))
        for key, place in layout.items()
    }
    safetensors_file.write(tensors, folder / "model.safetensors")
    return max(tensor.nbytes for tensor in tensors.values())


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(call):
    """The result, the bytes by which resident memory rose at its peak, and the seconds."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = resident("VmRSS"), time.perf_counter()
    result = call()
    return result, resident("VmHWM") - before, time.perf_counter() - began


def load_and_save(folder):
    import jax

    from torch_shim import load_model, save_model

    (jax.numpy.zeros(8) + 1).block_until_ready()  # starts the compiler
    model, loading, load_seconds = measured(lambda: load_model(folder, param_dtype="bfloat16"))
    size = sum(array.nbytes for array in jax.tree.leaves(model))
    _, saving, save_seconds = measured(lambda: save_model(model, folder / "saved"))
    model = None
    tracemalloc.start()
    load_model(folder, param_dtype="bfloat16")
    staged = tracemalloc.get_traced_memory()[1]
    return size, staged, loading - size * (jax.default_backend() == "cpu"), load_seconds, saving, save_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gigabytes", nargs="*", type=float, default=[0.5, 5])
    for gigabytes in parser.parse_args().gigabytes:
        with tempfile.TemporaryDirectory() as name, multiprocessing.get_context("spawn").Pool(1) as pool:
            largest = write_llama(Path(name), gigabytes)
            size, staged, loading, load_seconds, saving, save_seconds = pool.apply(load_and_save, (Path(name),))
        print(f"model {size / 1e9:.2f} GB, largest tensor {largest / 1e6:.0f} MB")
        print(f"  load, NumPy and Python: {staged / 1e6:.0f} MB at the peak, {staged / largest:.2f} of that tensor")
        for step, peak, seconds in (("load", loading, load_seconds), ("save", saving, save_seconds)):
            print(
                f"  {step}: {peak / 1e6:.0f} MB more at the peak, {peak / largest:.2f} of that tensor; {seconds:.1f} s"
            )


if __name__ == "__main__":
    main()
