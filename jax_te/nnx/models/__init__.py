"""A whole language model, set by its config."""
