"""The logistic function."""

import jax

size = 256


def sigmoid(x):
    return jax.nn.sigmoid(x)


input_shapes = [(size, size)]
