"""Attention and a feed-forward network, each after an RMS norm and beside a residual."""

import jax
import jax.numpy as jnp

size = 256
batch = 4
length = size // 8
width = size // 8
heads = 8


def normalised(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


class Model:
    def __init__(self, width, heads):
        keys = jax.random.split(jax.random.key(1), 3)
        self.heads = heads
        *self.qkv, self.out = jax.random.normal(keys[0], (4, width, width)) * width**-0.5
        self.up = jax.random.normal(keys[1], (width, 4 * width)) * width**-0.5
        self.down = jax.random.normal(keys[2], (4 * width, width)) * (4 * width) ** -0.5

    def attend(self, x):
        q, k, v = ((x @ weight).reshape(*x.shape[:2], self.heads, -1) for weight in self.qkv)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, axis=-1), v)
        return mixed.reshape(x.shape) @ self.out

    def __call__(self, x):
        x = x + self.attend(normalised(x))
        return x + jax.nn.gelu(normalised(x) @ self.up) @ self.down


def get_init_inputs():
    return [width, heads]


input_shapes = [(batch, length, width)]
