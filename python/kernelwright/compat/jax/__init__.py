"""JAX's insides."""
