"""A softmax over each row."""

import jax

size = 256


def softmax(x):
    return jax.nn.softmax(x, axis=-1)


input_shapes = [(size, size)]
