"""Attention: cuDNN's fused kernel where it applies, a plain math path elsewhere, and rotary position embedding."""
