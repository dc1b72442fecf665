"""The Euclidean distance between every two points."""

import jax.numpy as jnp

size = 256
count = size // 2
dimensions = 32


def pairwise_distance(points):
    apart = points[:, None, :] - points[None, :, :]
    return jnp.sqrt(jnp.sum(apart * apart, axis=-1))


input_shapes = [(count, dimensions)]
