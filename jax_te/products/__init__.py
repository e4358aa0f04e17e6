"""Dense, fused and grouped products in FP8, under one `custom_vjp`."""
