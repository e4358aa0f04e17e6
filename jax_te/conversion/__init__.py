"""`convert`: FP8 for any function, by rewriting its traced program."""
