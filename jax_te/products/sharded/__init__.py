"""Products under a mesh whose axes have known names: each device runs the one-device rule on its own tokens."""
