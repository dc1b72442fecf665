"""A dense layer with a bias and a ReLU, as a class that holds its weights."""

import jax

size = 256
width = size // 2


class Model:
    def __init__(self, width):
        keys = jax.random.split(jax.random.key(1))
        self.weight = jax.random.normal(keys[0], (width, width)) * width**-0.5
        self.bias = jax.random.normal(keys[1], (width,))

    def __call__(self, x):
        return jax.nn.relu(x @ self.weight + self.bias)


def get_init_inputs():
    return [width]


input_shapes = [(width, width)]
