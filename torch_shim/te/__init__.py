"""What Transformer Engine stores: its recipes, its FP8 state, and the keys and shapes of its modules."""
