"""Attention's weights: a softmax over the scaled products of queries and keys."""

import jax

size = 256
depth = 128


def qk_softmax(q, k):
    return jax.nn.softmax(q @ k.T * q.shape[-1] ** -0.5, axis=-1)


input_shapes = [(size, depth), (size, depth)]
