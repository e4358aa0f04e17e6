"""Block-scaled products on BF16 units, in plain JAX, for GPUs that have no unit for the blocks themselves."""
