"""Scores every position of one-hot DNA reads against position weight matrices."""

import jax

size = 256
reads = size // 32
length = size // 2
motifs = 64
motif_length = 16


def motif_scan(bases, matrices):
    return jax.lax.conv(bases, matrices, window_strides=(1,), padding="VALID")


def get_inputs():
    keys = jax.random.split(jax.random.key(0), 2)
    return [
        jax.nn.one_hot(jax.random.randint(keys[0], (reads, length), 0, 4), 4, axis=1),
        jax.random.normal(keys[1], (motifs, 4, motif_length)),
    ]
