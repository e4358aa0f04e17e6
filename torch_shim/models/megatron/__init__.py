"""Megatron's runs as `LanguageModel`s, and back. `formats/` reads their containers."""
