"""The logarithm of a softmax over each row."""

import jax

size = 256


def log_softmax(x):
    return jax.nn.log_softmax(x, axis=-1)


input_shapes = [(size, size)]
