"""The modules of a model in transformers that PEFT can adapt, and their columns in our kernels."""

from typing import NamedTuple

from jax_te.nnx.models.config import LanguageModelConfig
from jax_te.nnx.projections import Projection
from torch_shim.models.families import Spelling, all_families

KEY_PREFIX = "base_model.model."  # before a module's name, in the key of a factor
# The two tensors that hold all experts in transformers 5. PEFT adapts them as parameters, and not as modules.
EXPERTS_FIRST = "gate_up_proj"
EXPERTS_SECOND = "down_proj"
INNER = "base_layer"  # PEFT wraps the experts once for each adapted tensor, and this leads to the first wrapper


class Module(NamedTuple):
    """A linear module, or a tensor of all experts.

    Attributes:
      product: Our layer, named as in `ModelSource`: "layers.3.self_attention.proj".
      inputs: Its input features.
      start, stop: Its output features in ours.
      expert: Its index, if it is one expert's module.
      experts: Their number, if it is a tensor of all experts.
      is_conv1d: Whether it stores `[in, out]`, as GPT-2's modules do.
      interleaved: As for a `Place`.
    """

    product: str
    inputs: int
    start: int
    stop: int
    expert: int | None
    experts: int | None
    is_conv1d: bool
    interleaved: bool = False


def modules_of(family: str, config: LanguageModelConfig, fused_experts: bool) -> dict[str, Module]:
    """By name. Embeddings, the head and routers are left out: they are no FP8 layers here, so they take no adapter."""
    in_modules = all_families()[family].in_modules
    modules = {}
    for key, place in Spelling(family, fused_experts=fused_experts).layout(config).items():
        if not place.name.endswith(".kernel") or place.name.endswith(".router.kernel"):
            continue
        *experts, inputs, outputs = place.shape
        if place.transposed:
            inputs, outputs = outputs, inputs
        modules[in_modules(key.removesuffix(".weight"))] = Module(
            product=place.name.removesuffix(".kernel"),
            inputs=inputs,
            start=place.start,
            stop=place.start + outputs,
            expert=place.expert,
            experts=experts[0] if experts else None,
            is_conv1d=not place.transposed and not experts,
            interleaved=place.interleaved,
        )
    return modules


def projections_of(family: str, config: LanguageModelConfig) -> dict[str, list[Projection]]:
    """For `add_lora`, by product. All experts go by one name, which has no number."""
    projections: dict[str, list[Projection]] = {}
    for name, module in modules_of(family, config, fused_experts=False).items():
        if module.expert in (None, 0):
            projection = Projection(name.replace(".experts.0.", ".experts."), module.start, module.stop)
            projections.setdefault(module.product, []).append(projection)
    return projections
