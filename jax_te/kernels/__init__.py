"""Each kernel's interface and its plain-JAX reference. `hopper/` has the versions that are tested against those."""
