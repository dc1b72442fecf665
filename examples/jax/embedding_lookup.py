"""Takes each token's row from a table."""

import jax

size = 256
vocabulary = 4 * size
width = size // 8
length = 8 * size


def embedding_lookup(table, tokens):
    return table[tokens]


def get_inputs():
    keys = jax.random.split(jax.random.key(0), 2)
    return [jax.random.normal(keys[0], (vocabulary, width)), jax.random.randint(keys[1], (length,), 0, vocabulary)]
