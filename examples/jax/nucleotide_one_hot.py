"""Reads of DNA as four channels. The codes 0 to 3 are A, C, G and T; 4, an unknown base, gives zeros."""

import jax

size = 256
reads = size
length = size // 4


def nucleotide_one_hot(bases):
    return jax.nn.one_hot(bases, 4)


def get_inputs():
    return [jax.random.randint(jax.random.key(0), (reads, length), 0, 5)]
