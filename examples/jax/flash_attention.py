"""Causal attention over several heads, as flash attention computes it."""

import jax
import jax.numpy as jnp

size = 256
heads = 4
length = size // 2
depth = 128


def flash_attention(q, k, v):
    scores = jnp.einsum("hqd,hkd->hqk", q, k) * q.shape[-1] ** -0.5
    positions = jnp.arange(q.shape[1])
    scores = jnp.where(positions[None, :] <= positions[:, None], scores, -jnp.inf)
    return jax.nn.softmax(scores, axis=-1) @ v


input_shapes = [(heads, length, depth)] * 3
