"""Time forward plus backward for us and our rivals, in turn, in one process. Run: python -m benchmarks.compare"""

import argparse
import gc
import json
import os
import re
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

import jax

from benchmarks import experts, jax_peers, kernel_times, ours, torch_peers
from benchmarks.workloads import WORKLOADS, clock, prepare


def builders(workload):
    if workload == "experts":
        return experts.builders()
    return ours.builders(workload) | torch_peers.builders(workload) | jax_peers.builders(workload)


def measure(workload, options):
    contenders = prepare({name: build for name, build in builders(workload).items() if re.search(options.only, name)})
    results = clock(contenders, options.rounds)
    for name, result in results.items():
        result |= contenders[name].facts
        if options.profile and re.search(options.profile, name):
            result["kernels"] = kernel_times.trace_kernels(contenders[name].step, contenders[name].wait)
            result["classes"] = kernel_times.by_class(result["kernels"])
    return results


def show(workload, results):
    for name, result in results.items():
        ratio = f"{results['JAX BF16']['ms'] / result['ms']:5.2f}x BF16" if "JAX BF16" in results else ""
        facts = {key: value for key, value in result.items() if key not in ("ms", "least", "most", "kernels")}
        spread = f"({result['least']:.3f}..{result['most']:.3f})"
        print(f"{workload:8}{name:32}{result['ms']:7.3f} ms {spread} {ratio} {facts or ''}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, metavar="|".join(WORKLOADS))
    parser.add_argument("--only", default="", metavar="REGEX", help="the contenders to time")
    parser.add_argument("--profile", metavar="REGEX", help="the contenders whose kernels to time as well")
    parser.add_argument("--rounds", type=int, default=15, help="turns of ten calls each")
    parser.add_argument("--triton", action="store_true", help="let XLA tune Triton's products for the rivals")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {WORKLOADS}")
    if jax.default_backend() != "gpu":
        sys.exit("This benchmark needs a GPU, and JAX finds none.")
    jax_peers.RIVAL_OPTIONS["xla_gpu_enable_triton_gemm"] = options.triton
    report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "workloads": {}}
    print(report["device"], "with JAX", report["jax"], flush=True)
    for workload in options.workloads:
        report["workloads"][workload] = measure(workload, options)
        show(workload, report["workloads"][workload])
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
