"""Gemma 3 with its vision tower, of which a `LanguageModel` is the text model."""

from torch_shim.models.families import gemma2, gemma3
from torch_shim.models.families.common.multimodal import Multimodal

# Unlike the text family, it honours no final_logit_softcapping: here transformers leaves the logits uncapped.
FAMILY = Multimodal(
    model_type="gemma3",
    architecture="Gemma3ForConditionalGeneration",
    headless_architecture="Gemma3Model",
    defaults=gemma3.DEFAULTS | {"model_type": gemma3.FAMILY.model_type},
    read=gemma3.read,
    write=gemma3.write,
    places=gemma2.places,
    prefix="language_model.model.",
    head="language_model.lm_head.weight",
    other_parts=lambda given: ("vision_tower.", "multi_modal_projector."),
    renamed_modules={
        "language_model.model.": "model.language_model.",
        "language_model.lm_head": "lm_head",
        "vision_tower": "model.vision_tower",
        "multi_modal_projector": "model.multi_modal_projector",
    },
)
