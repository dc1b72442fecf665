"""A row for each label, with a one in its column."""

import jax

size = 256


def one_hot(labels):
    return jax.nn.one_hot(labels, size)


def get_inputs():
    return [jax.random.randint(jax.random.key(0), (size,), 0, size)]
