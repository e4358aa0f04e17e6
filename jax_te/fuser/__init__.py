"""Basic operations, and their fusion with the products between them."""
