"""Binary cross-entropy from logits, in the form that cannot overflow."""

import jax
import jax.numpy as jnp

size = 256


def sigmoid_bce(logits, targets):
    return jnp.maximum(logits, 0.0) - logits * targets + jnp.log1p(jnp.exp(-jnp.abs(logits)))


def get_inputs():
    keys = jax.random.split(jax.random.key(0), 2)
    return [jax.random.normal(keys[0], (size, size)), jax.random.uniform(keys[1], (size, size))]
