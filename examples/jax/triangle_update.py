"""Updates each pair of a protein's residues from the edges that leave both of them for a third."""

import jax
import jax.numpy as jnp

size = 256
residues = size // 16
channels = 128


def triangle_update(pairs, mask):
    edges = pairs * mask[:, :, None]
    return pairs + jnp.einsum("ikc,jkc->ijc", edges, edges) * len(pairs) ** -0.5


def get_inputs():
    keys = jax.random.split(jax.random.key(0), 2)
    return [
        jax.random.normal(keys[0], (residues, residues, channels)),
        jax.random.bernoulli(keys[1], 0.9, (residues, residues)).astype(jnp.float32),
    ]
