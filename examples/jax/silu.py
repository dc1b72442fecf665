"""SiLU: each value times its sigmoid."""

import jax

size = 256


def silu(x):
    return jax.nn.silu(x)


input_shapes = [(size, size)]
