"""Load, save, convert and inspect: what is done with a checkpoint, whatever its container."""
