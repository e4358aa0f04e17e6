"""transformers' models for `benchmarks.families`, and the step that trains any rival's model.

A model gives its logits. On a GPU, each rival gets TE's fused loss, which writes its gradient over the logits, and TE's
FusedAdam, whose float32 master is the bfloat16 parameter and its remainder.
"""

import gc

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.published import FULL, SLIDING
from benchmarks.torch_steps import _batches

FUSED_ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class TransformersModel(torch.nn.Module):
    """In bfloat16, with grouped products for the experts. On a GPU, each layer is compiled."""

    def __init__(self, shape, device, attention):
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(**shape.config, use_cache=False)
        options = dict(dtype=torch.bfloat16, attn_implementation=attention)
        if "moe_intermediate_size" in shape.config:
            options["experts_implementation"] = "grouped_mm"
        with torch.device(device):
            self.inner = transformers.AutoModelForCausalLM.from_config(config, **options).train()
        self.masks = masks_of(self.inner.config, shape, device) if "sliding_window" in shape.config else None
        if device == "cuda":
            self.inner.model.norm.compile(dynamic=False)
            for layer in self.inner.model.layers:
                layer.compile(dynamic=False)

    def forward(self, tokens):
        with sdpa_kernel(FUSED_ATTENTION if tokens.is_cuda else [SDPBackend.MATH], set_priority=True):
            return self.inner(tokens, attention_mask=self.masks).logits


def masks_of(config, shape, device):
    """Those of both kinds of layer. The model would make them anew in each step."""
    from transformers import masking_utils

    like_features = torch.empty(shape.batch, shape.seq, 1, dtype=torch.bfloat16, device=device)
    arguments = config, like_features, None, None
    return {
        FULL: masking_utils.create_causal_mask(*arguments),
        SLIDING: masking_utils.create_sliding_window_causal_mask(*arguments),
    }


def cross_entropy(logits, labels):
    if not logits.is_cuda:
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
    import transformer_engine.pytorch as te

    return te.parallel_cross_entropy(logits, labels, overwrite_input=True).mean()


def adamw(parameters, device):
    if device != "cuda":
        return torch.optim.AdamW(parameters, 1e-4, weight_decay=1e-4)
    import transformer_engine.pytorch as te

    return te.optimizers.FusedAdam(
        parameters, 1e-4, weight_decay=1e-4, master_weights=True, store_param_remainders=True
    )


def training_step(model, shape, device):
    optimizer, batches = adamw(list(model.parameters()), device), _batches(shape, device)

    def step():
        tokens, labels = next(batches)
        loss = cross_entropy(model(tokens), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def compile_kernels(build, shape):
    """Runs both passes of a model once, and gives all memory back. Other models with such layers reuse its kernels."""
    tokens, labels = next(_batches(shape))
    cross_entropy(build()(tokens), labels).backward()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def peak_gib(device):
    return round(torch.cuda.max_memory_allocated() / 2**30, 2) if device == "cuda" else 0.0
