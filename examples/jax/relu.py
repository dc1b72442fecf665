"""The rectified linear unit."""

import jax

size = 256


def relu(x):
    return jax.nn.relu(x)


input_shapes = [(size, size)]
