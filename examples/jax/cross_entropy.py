"""Each row's cross-entropy against one right class."""

import jax
import jax.numpy as jnp

size = 256


def cross_entropy(logits, labels):
    right = jnp.take_along_axis(logits, labels[:, None], axis=-1)[:, 0]
    return jax.nn.logsumexp(logits, axis=-1) - right


def get_inputs():
    keys = jax.random.split(jax.random.key(0), 2)
    return [jax.random.normal(keys[0], (size, size)), jax.random.randint(keys[1], (size,), 0, size)]
