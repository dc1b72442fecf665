"""The natural logarithm of positive values."""

import jax
import jax.numpy as jnp

size = 256


def log(x):
    return jnp.log(x)


def get_inputs():
    return [jax.random.uniform(jax.random.key(0), (size, size), minval=0.01, maxval=4.0)]
