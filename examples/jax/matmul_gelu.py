"""A matrix product, then a GELU."""

import jax

size = 256
width = size // 2


def matmul_gelu(x, weight):
    return jax.nn.gelu(x @ weight)


def get_inputs():
    keys = jax.random.split(jax.random.key(0), 2)
    return [jax.random.normal(keys[0], (width, width)), jax.random.normal(keys[1], (width, width)) * width**-0.5]
