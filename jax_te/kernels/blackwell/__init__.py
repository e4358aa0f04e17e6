"""Products on the block-scaled units of Blackwell GPUs, in plain JAX. XLA hands them to cuDNN."""
