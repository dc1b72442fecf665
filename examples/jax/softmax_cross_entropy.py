"""Each row's cross-entropy against a distribution over the classes."""

import jax
import jax.numpy as jnp

size = 256


def softmax_cross_entropy(logits, targets):
    return -jnp.sum(targets * jax.nn.log_softmax(logits, axis=-1), axis=-1)


def get_inputs():
    keys = jax.random.split(jax.random.key(0), 2)
    return [jax.random.normal(keys[0], (size, size)), jax.random.uniform(keys[1], (size, size)) * (2 / size)]
