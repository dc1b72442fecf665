"""Self-attention with its four projections."""

import jax
import jax.numpy as jnp

size = 256
batch = 4
length = size // 8
width = size // 8
heads = 8


class Model:
    def __init__(self, width, heads):
        self.heads = heads
        *self.qkv, self.out = jax.random.normal(jax.random.key(1), (4, width, width)) * width**-0.5

    def __call__(self, x):
        q, k, v = ((x @ weight).reshape(*x.shape[:2], self.heads, -1) for weight in self.qkv)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, axis=-1), v)
        return mixed.reshape(x.shape) @ self.out


def get_init_inputs():
    return [width, heads]


input_shapes = [(batch, length, width)]
