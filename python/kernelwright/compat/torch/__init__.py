"""PyTorch's insides."""
