"""What the device, the mesh and this version of JAX can do. Anything private or bound to a version lives here."""
