"""Whole models to and from Hugging Face folders and Megatron runs."""
