"""The folders in which PEFT keeps LoRA adapters."""
