"""One reader, and where needed one writer, for each way of storing a checkpoint."""
