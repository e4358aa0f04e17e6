"""What families are made of: checked settings, RoPE, windows, the places of keys, and Llama's layer."""
