"""Draw the figures of compare.py. Run: python -m benchmarks.chart PICTURE RESULTS.json [MORE.json ...]"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

SHOWN = {
    "JAX BF16": "0.6",
    "Flax FP8 delayed": "tab:purple",
    "TE PyTorch delayed": "tab:green",
    "TE JAX delayed": "tab:green",
    "jax-te delayed": "tab:blue",
    "TE JAX delayed, fast": "darkseagreen",
    "jax-te delayed, fast": "lightskyblue",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    options = parser.parse_args()
    reports = [json.loads(path.read_text()) for path in options.results]
    results = {name: times for report in reports for name, times in report["workloads"].items()}
    workloads = [name for name in ("linear", "mlp", "layer") if name in results]
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, workload in zip(
        figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], workloads, strict=True
    ):
        times = {name: results[workload][name]["ms"] for name in reversed(SHOWN) if name in results[workload]}
        bars = axes.barh(list(times), times.values(), color=[SHOWN[name] for name in times])
        axes.bar_label(bars, fmt="%.2f", padding=2)
        axes.set(title=workload, xlabel="ms", xlim=(0, 1.2 * max(times.values())))
    figure.suptitle(f"Forward plus backward on one {reports[0]['device']}")
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
