"""Time and memory of `jax-te convert` and `jax-te export`, beside a plain copy of the same file. For Linux.

Usage: python benchmarks/conversion.py [--sizes GB ...] [--repeats N] [--folder PATH] [--json FILE]
Each contender runs as a process of its own, in turn, and ends with its output synced to disk. The folder needs room
for three times the largest size.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import jax_te as te
from torch_shim.checkpoints import convert
from torch_shim.checkpoints.checkpoint import Checkpoint
from torch_shim.formats.tensors import Tensor
from torch_shim.te import recipes
from torch_shim.te.extra_state import ExtraState

SHAPE = (12288, 4096)  # 0.1 GB in bfloat16
COMMAND = [sys.executable, "-m", "torch_shim"]


def make_checkpoint(path: Path, gigabytes: float) -> None:
    """Linear layers with random weights and a full history each."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal(SHAPE, np.float32).astype(ml_dtypes.bfloat16)
    fields, _ = recipes.to_fields(te.DelayedScaling())
    state = ExtraState("linear", fields, np.full((1, 5), 2, np.float32), rng.random((1, 1024, 5), np.float32))
    entries = {}
    for layer in range(max(round(gigabytes * 1e9 / values.nbytes), 1)):
        entries |= {f"layers.{layer}.weight": Tensor.of(values), f"layers.{layer}._extra_state": state}
    convert.write_file(Checkpoint("made up", entries), path, keep_fp8=False, overwrite=False, progress=False)


def measure(command: list) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and the peak in GB of resident memory that no file backs."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while not (finished := os.wait4(process.pid, os.WNOHANG))[0]:
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))))
        time.sleep(0.01)
    process.returncode = os.waitstatus_to_exitcode(finished[1])
    if process.returncode:
        raise SystemExit(f"{command} failed.")
    return time.perf_counter() - start, finished[2].ru_utime + finished[2].ru_stime, peak * 1024 / 1e9


def run(folder: Path, gigabytes: float, suffix: str, repeats: int) -> dict:
    source, converted, copy = folder / f"source{suffix}", folder / "converted", folder / f"copy{suffix}"
    make_checkpoint(source, gigabytes)
    contenders = {
        "--help": [*COMMAND, "--help"],
        "inspect": [*COMMAND, "inspect", source],
        "copy": ["dd", f"if={source}", f"of={copy}", "bs=16M", "conv=fsync", "status=none"],
        "convert": [*COMMAND, "convert", "--quiet", source, converted],
        "export": [*COMMAND, "export", "--quiet", converted, copy],
        "import Orbax": [sys.executable, "-c", "import orbax.checkpoint"],  # only convert pays for this
    }
    samples: dict[str, list] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, command in contenders.items():
            samples[name].append(measure(command))
            copy.unlink(missing_ok=True)
        shutil.rmtree(converted)
    size = source.stat().st_size
    for name, runs in samples.items():
        wall, cpu, peak = zip(*runs, strict=True)
        figures = (f"{figure:.2f}" for figure in (statistics.median(wall), statistics.median(cpu), max(peak)))
        print(f"| {size / 1e9:.1f} GB {suffix} | {name} | {' | '.join(figures)} |", flush=True)
    source.unlink()
    fields = ("seconds", "cpu_seconds", "peak_gb")
    named = {name: [dict(zip(fields, sample, strict=True)) for sample in runs] for name, runs in samples.items()}
    return {"suffix": suffix, "bytes": size, "samples": named}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=float, nargs="+", default=[0.4, 4], help="in GB")
    parser.add_argument("--suffixes", nargs="+", default=[".pt", ".safetensors"])
    parser.add_argument("--repeats", type=int, default=3, help="times are medians, and memory is the maximum")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    parser.add_argument("--json", type=Path, help="a file for every sample")
    args = parser.parse_args()
    print(f"The largest tensor has {np.prod(SHAPE) * 2 / 1e9:.2f} GB. Load average: {os.getloadavg()[0]:.1f}.")
    print("| File | Run | Seconds | CPU seconds | Peak GB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        results = [run(Path(folder), size, suffix, args.repeats) for suffix in args.suffixes for size in args.sizes]
    if args.json:
        machine = {"cores": len(os.sched_getaffinity(0)), "python": platform.python_version()}
        machine |= {name: importlib.metadata.version(name) for name in ("jax", "orbax-checkpoint")}
        args.json.write_text(json.dumps({"machine": machine, "results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
