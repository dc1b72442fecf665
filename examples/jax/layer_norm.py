"""Layer normalisation, with a learned scale and shift."""

import jax

size = 256


def layer_norm(x, scale, shift):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(x.var(axis=-1, keepdims=True) + 1e-5) * scale + shift


input_shapes = [(size, size), (size,), (size,)]
