"""The stored format of training runs and converted checkpoints."""
