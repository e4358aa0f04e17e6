"""Hugging Face folders as `LanguageModel`s, and back. What differs between families is in `families/`."""
