"""FP8 tensors, and the arithmetic of their scales."""
