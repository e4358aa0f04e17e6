"""Layers as people configure them, against TE PyTorch and our own BF16. Run: python -m benchmarks.layers [NAME ...]"""

import argparse
import gc
import itertools
import json
import os
import re
import sys
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

import jax
import jax.numpy as jnp
from flax import nnx

import jax_te as te
import jax_te.nnx as tenn
from benchmarks import kernel_times, ours
from benchmarks.compare import show
from benchmarks.workloads import Contender, clock, prepare

NO_DROPOUT = dict(hidden_dropout=0.0, attention_dropout=0.0)
BATCH_FIRST = NO_DROPOUT | dict(attn_input_format="bshd")
LLAMA = BATCH_FIRST | dict(normalization="RMSNorm", activation="swiglu", bias=False)
GEMMA = LLAMA | dict(kv_channels=256, activation="geglu", zero_centered_gamma=True, window_size=(4095, 0))
GPT_OSS = LLAMA | dict(kv_channels=64, bias=True, window_size=(127, 0))
DOCUMENTS = [4096, 37, 1200, 310, 95, 640, 18, 222, 480, 64, 150, 77, 300, 128, 211, 164]
PACKED = dict(attn_input_format="thd", self_attn_mask_type="padding_causal")
QK_NORM = dict(kv_channels=128, qk_norm_type="RMSNorm", qk_norm_before_rope=True)

# The hidden size, that of the MLP, the heads and their groups; TE's other arguments; the input's leading axes.
LAYERS = {
    "llama8b": ((4096, 14336, 32, 8), LLAMA, (2, 4096)),
    "qwen3-4b": ((2560, 9728, 32, 8), LLAMA | QK_NORM, (2, 4096)),
    "gpt-bias": ((2048, 8192, 16, None), BATCH_FIRST, (4, 2048)),
    "te-defaults": ((2048, 8192, 16, None), {}, (2048, 4)),
    "packed": ((4096, 14336, 32, 8), LLAMA | PACKED, (sum(DOCUMENTS),)),
    "odd-tokens": ((4096, 14336, 32, 8), LLAMA, (3, 2064)),
    "gemma2-softcap": ((2304, 9216, 8, 4), GEMMA | dict(softcap=50.0), (1, 8192)),
    "sinks": ((2880, 2880, 64, 8), GPT_OSS | dict(softmax_type="learnable"), (2, 4096)),
    "width-960": ((960, 2560, 15, 5), LLAMA, (16, 2048)),
}
TINY = ((64, 128, 2, 1), LLAMA, (1, 32))
# Only Blackwell has units for these. Elsewhere they run on BF16 units.
BLACKWELL_RECIPES = {"mxfp8": te.MXFP8BlockScaling(), "nvfp4": te.NVFP4BlockScaling()}
# The same layer without what makes it special.
PLAIN = {
    "te-defaults": (NO_DROPOUT, None),
    "packed": ({}, (1, 8192)),
    "odd-tokens": ({}, (3, 2048)),
    "gemma2-softcap": (dict(softcap=0.0), None),
    "sinks": (dict(softmax_type="vanilla"), None),
}


def call_arguments(sizes, options, leading, table, as_array):
    """Layers with RMSNorm take RoPE, from `table(head size)(length)`."""
    is_packed, kwargs = options.get("attn_input_format") == "thd", {}
    if is_packed:
        kwargs["cu_seqlens_q"] = as_array([0, *itertools.accumulate(DOCUMENTS)])
    if options.get("normalization") == "RMSNorm":
        length = max(DOCUMENTS) if is_packed else leading[1]
        kwargs["rotary_pos_emb"] = table(options.get("kv_channels", sizes[0] // sizes[2]))(length)
    return kwargs


def build(name, recipe, plain=False):
    """Our layer, and the arguments of its step."""
    sizes, options, leading = LAYERS[name]
    if plain:
        options, leading = (LLAMA if name == "packed" else options | PLAIN[name][0]), PLAIN[name][1] or leading
    renamed = {"use_bias" if key == "bias" else key: value for key, value in options.items()}
    model = tenn.TransformerLayer(*sizes, **renamed, recipe=recipe, rngs=nnx.Rngs(2), **ours.BF16)
    x, dy = (jax.random.normal(jax.random.key(seed), (*leading, sizes[0]), jnp.bfloat16) for seed in (0, 1))
    return model, x, 0.01 * dy, call_arguments(sizes, options, leading, tenn.RotaryPositionEmbedding, jnp.array)


def our_contender(name, recipe, plain=False):
    return ours.timed_step(*build(name, recipe, plain), needs_fp8_units=recipe not in BLACKWELL_RECIPES.values())


def te_contender(name, graphed):
    import torch
    import transformer_engine.pytorch as theirs
    from transformer_engine.common.recipe import DelayedScaling

    (sizes, options, leading), recipe = LAYERS[name], DelayedScaling()
    model = theirs.TransformerLayer(*sizes, **options, fuse_qkv_params=True, params_dtype=torch.bfloat16)
    kwargs = call_arguments(
        sizes, options, leading, theirs.RotaryPositionEmbedding, partial(torch.tensor, dtype=torch.int32)
    )
    kwargs = {key: value.cuda() for key, value in kwargs.items()}
    if "cu_seqlens_q" in kwargs:
        kwargs |= dict(cu_seqlens_kv=kwargs["cu_seqlens_q"], max_seqlen_q=max(DOCUMENTS), max_seqlen_kv=max(DOCUMENTS))
    x, dy = (torch.randn(*leading, sizes[0], device="cuda", dtype=torch.bfloat16) for _ in range(2))
    x, dy = x.requires_grad_(), dy * 0.01
    if graphed:
        settings = dict(enabled=True, recipe=recipe, allow_unused_input=True)
        model = theirs.make_graphed_callables(model, (x,), sample_kwargs=kwargs, **settings)
    leaves = [x, *model.parameters()]

    def step():
        for leaf in leaves:
            leaf.grad = None
        with theirs.autocast(recipe=recipe):
            y = model(x, **kwargs)
        y.backward(dy)

    return Contender(step, lambda _: torch.cuda.synchronize())


def builders(name):
    found = {"jax-te delayed": partial(our_contender, name, ours.RECIPES["delayed"])}
    if name in PLAIN:
        found["jax-te delayed, plain"] = partial(our_contender, name, ours.RECIPES["delayed"], plain=True)
    if name == "llama8b":
        found["jax-te block"] = partial(our_contender, name, ours.RECIPES["block"])
        found |= {f"jax-te {key}": partial(our_contender, name, recipe) for key, recipe in BLACKWELL_RECIPES.items()}
    found["jax-te BF16"] = partial(our_contender, name, None)
    found["TE PyTorch delayed"] = partial(te_contender, name, graphed=False)
    if name != "packed":  # TE's capture takes no integers among the arguments
        found["TE PyTorch delayed, graphed"] = partial(te_contender, name, graphed=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=list(LAYERS), metavar="|".join(LAYERS))
    parser.add_argument("--only", default="", metavar="REGEX", help="the contenders to time")
    parser.add_argument("--rounds", type=int, default=7, help="turns of ten calls each")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write all figures, and our kernels' times")
    parser.add_argument("--tiny", action="store_true", help="time a toy in MXFP8, NVFP4 and BF16, to try this on a CPU")
    options = parser.parse_args()
    if unknown := set(options.layers) - set(LAYERS):
        parser.error(f"unknown layers {sorted(unknown)}; choose from {list(LAYERS)}")
    has_gpu = jax.default_backend() == "gpu"
    if options.tiny:
        LAYERS["llama8b"] = TINY
        options.layers, options.only = ["llama8b"], "mxfp8|nvfp4|BF16"
    elif not has_gpu:
        sys.exit("This benchmark needs a GPU, and JAX finds none.")
    report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "layers": {}}
    for name in options.layers:
        contenders = prepare({key: make for key, make in builders(name).items() if re.search(options.only, key)})
        results = {key: times | contenders[key].facts for key, times in clock(contenders, options.rounds).items()}
        for key in [key for key in contenders if has_gpu and key.startswith("jax-te") and "BF16" not in key]:
            results[key]["kernels"] = kernel_times.trace_kernels(contenders[key].step, contenders[key].wait)
        if bf16 := results.get("jax-te BF16"):
            for result in results.values():
                result["time_over_bf16"] = round(result["ms"] / bf16["ms"], 3)
        report["layers"][name] = results
        show(name + " ", results)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")
        del contenders
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
