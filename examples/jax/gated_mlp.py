"""A feed-forward block with a SiLU gate: three matrix products."""

import jax

size = 256
tokens = size // 2
width = size // 4
hidden = size // 2


def gated_mlp(x, gate, up, down):
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def get_inputs():
    keys = jax.random.split(jax.random.key(0), 4)
    return [
        jax.random.normal(keys[0], (tokens, width)),
        jax.random.normal(keys[1], (width, hidden)) * width**-0.5,
        jax.random.normal(keys[2], (width, hidden)) * width**-0.5,
        jax.random.normal(keys[3], (hidden, width)) * hidden**-0.5,
    ]
