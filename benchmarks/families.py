"""Whole AdamW steps with experts, with latent attention and of Gemma 3. Run: python -m benchmarks.families [MODEL ...]

The rivals are TE PyTorch and transformers. Everyone keeps float32 master weights and moments, and has the head in
bfloat16. With --tiny it runs on a CPU, without TE.
"""

import argparse
import os
import re
from functools import partial
from pathlib import Path

from benchmarks.published import FULL, PUBLISHED, SLIDING
from benchmarks.steps import DEFAULT, our_step
from benchmarks.turns import report_turns
from benchmarks.workloads import Contender, FamilyShape, time_training

# From the smallest, because a process gives back the memory of its compiler only after its turn.
MODELS = {
    "gemma3-1b": FamilyShape(PUBLISHED["Gemma-3-1B"], batch=4, seq=4096),
    "deepseek-v2-lite-x5": FamilyShape(PUBLISHED["DeepSeek-V2-Lite"], batch=4, seq=4096).changed(num_hidden_layers=5),
    "qwen3-30b-a3b-x4": FamilyShape(PUBLISHED["Qwen3-30B-A3B"], batch=4, seq=4096).changed(num_hidden_layers=4),
}
# A layer of each kind is all that a rival has to compile.
ONE_OF_EACH_LAYER = {
    "gemma3_text": dict(num_hidden_layers=2, layer_types=[SLIDING, FULL]),
    "deepseek_v3": dict(num_hidden_layers=2),
    "qwen3_moe": dict(num_hidden_layers=1),
}
SMALLEST_VOCAB = 32768  # for which TE's loss compiles the same kernels as for any larger one
TINY = dict(
    vocab_size=64, hidden_size=32, intermediate_size=32, moe_intermediate_size=16, num_hidden_layers=2, head_dim=16,
    kv_lora_rank=16, qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=16, num_experts=8, n_routed_experts=8,
)  # fmt: skip


def tiny(shape):
    smaller = {name: size for name, size in TINY.items() if name in shape.config}
    return FamilyShape({**shape.config, **smaller}, batch=2, seq=16)


def rival_step(shape, lock, library, device="cuda", **options):
    """Compiles now, on a model small enough to share the card, and returns what makes the contender."""
    from benchmarks import torch_families

    if library == "te":
        from benchmarks.te_families import Model
    else:
        Model = torch_families.TransformersModel

    if device == "cuda":
        small = shape.changed(vocab_size=SMALLEST_VOCAB, **ONE_OF_EACH_LAYER[shape.config["model_type"]])
        torch_families.compile_kernels(partial(Model, small, device, **options), small)

    def start():
        step = torch_families.training_step(Model(shape, device, **options), shape, device)
        float(step()), float(step())
        return Contender(step, float, {"peak_gib": torch_families.peak_gib(device)})

    return start


def builders(shape, device):
    has_experts = "moe_intermediate_size" in shape.config
    recipe = "Float8BlockScaling" if has_experts else "DelayedScaling"
    rival = partial(rival_step, shape, device=device)
    found = {
        DEFAULT: partial(our_step, shape, recipe=recipe, options={}),
        "transformers": partial(rival, library="transformers", attention="sdpa"),
    }
    if device == "cuda" and has_experts:
        found["TE PyTorch"] = partial(rival, library="te", recipe=recipe)
        found["TE PyTorch in BF16"] = partial(rival, library="te", recipe=None)
    if device == "cuda" and "sliding_window" in shape.config:  # which the other way takes as a mask array
        found["transformers, flex"] = partial(rival, library="transformers", attention="flex_attention")
    return found


def workload(options, model):
    """The shape and the device."""
    return (tiny(MODELS[model]), "cpu") if options.tiny else (MODELS[model], "cuda")


def prepare(options, model, name, lock):
    shape, device = workload(options, model)
    start = builders(shape, device)[name](lock)

    def measure():
        contender = start()
        result = time_training(contender, shape, calls=10)
        if name == DEFAULT and re.search(options.profile, f"{model} {name}"):
            from benchmarks.kernel_times import trace_kernels

            result["kernels"] = trace_kernels(contender.step, contender.wait, calls=1)
        return result

    return measure


def as_line(model, name, result):
    figures = "{ms:7.1f} ms {tokens_per_second:8,} tokens/s {peak_gib:5.1f} GiB loss {loss:.2f}"
    return f"{model:21}{name:20} {figures.format(**result)}"


def print_ratios(report):
    for model, results in report.items():
        rivals = {name: result["ms"] for name, result in results.items() if name != DEFAULT}
        if rivals and DEFAULT in results:
            fastest = min(rivals, key=rivals.get)
            print(f"{model}: {rivals[fastest] / results[DEFAULT]['ms']:.2f}x the fastest rival, {fastest}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="|".join(MODELS))
    parser.add_argument("--only", default="", metavar="REGEX", help='which "MODEL CONTENDER" to time')
    parser.add_argument("--profile", default="^$", metavar="REGEX", help="those of ours whose kernels to time as well")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs, on a CPU")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown models {sorted(unknown)}; choose from {list(MODELS)}")
    entries = [(model, name) for model in options.models for name in builders(*workload(options, model))]
    entries = [entry for entry in entries if re.search(options.only, " ".join(entry))]
    entries.sort(key=lambda entry: entry[1] != DEFAULT)  # first, so that they give their memory back
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    report = report_turns(partial(prepare, options), entries, as_line, options.json)
    if not options.tiny:  # whose times mean nothing
        print_ratios(report)


if __name__ == "__main__":
    main()
