"""Where a step's time goes on the GPU, from a profiler trace."""

import tempfile
from collections import defaultdict
from pathlib import Path

import jax

CLASSES = {
    "attention": ("sdpa", "fmha", "flash", "cudnn"),
    "products": ("nvjet", "gemm", "cutlass", "xmma", "fp8_product"),
    "quantize and norm": ("mosaic", "cast_transpose", "transformer_engine"),
}


def trace_kernels(step, wait, calls=3):
    """`(name, microseconds)` for each kernel of one step, in order; the fastest of a few calls."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(calls):
                wait(step())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        lines = [
            line for plane in profile.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name
        ]
        events = sorted(
            (event.start_ns, event.name, event.duration_ns / 1e3) for line in lines for event in line.events
        )
    count = len(events) // calls
    steps = [[event[1:] for event in events[call * count : (call + 1) * count]] for call in range(calls)]
    return min(steps, key=lambda kernels: sum(time for _, time in kernels))


def by_class(kernels):
    """Milliseconds and kernel counts for each class of kernel."""
    totals = defaultdict(lambda: [0.0, 0])
    for name, microseconds in kernels:
        kind = next((kind for kind, marks in CLASSES.items() if any(mark in name for mark in marks)), "other")
        totals[kind][0] += microseconds / 1e3
        totals[kind][1] += 1
    return {kind: (round(time, 3), count) for kind, (time, count) in totals.items()}
