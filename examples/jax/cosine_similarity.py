"""The cosine of the angle between each pair of rows."""

import jax.numpy as jnp

size = 256


def cosine_similarity(a, b):
    lengths = jnp.linalg.norm(a, axis=-1) * jnp.linalg.norm(b, axis=-1)
    return jnp.sum(a * b, axis=-1) / jnp.maximum(lengths, 1e-8)


input_shapes = [(size, size), (size, size)]
