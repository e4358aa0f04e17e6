"""Transformer Engine's layers."""
