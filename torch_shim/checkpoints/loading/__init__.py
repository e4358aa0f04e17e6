"""`load_checkpoint`, which plans every change to weights, FP8 state and the optimizer before it makes one."""
