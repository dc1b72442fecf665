"""Adds a residual, then normalises the layer."""

import jax

size = 256


def residual_layer_norm(update, residual, scale, shift):
    x = update + residual
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(x.var(axis=-1, keepdims=True) + 1e-5) * scale + shift


input_shapes = [(size, size), (size, size), (size,), (size,)]
