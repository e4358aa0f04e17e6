"""Kernels under automatic sharding. XLA cannot cut a kernel, so these tell it how to run one on each shard."""
