"""Ahead-of-time capture of functions, modules and training steps."""
