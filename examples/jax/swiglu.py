"""One projection, gated by the SiLU of another."""

import jax

size = 256
width = size // 2


def swiglu(x, gate, up):
    return jax.nn.silu(x @ gate) * (x @ up)


def get_inputs():
    keys = jax.random.split(jax.random.key(0), 3)
    return [
        jax.random.normal(keys[0], (width, width)),
        jax.random.normal(keys[1], (width, width)) * width**-0.5,
        jax.random.normal(keys[2], (width, width)) * width**-0.5,
    ]
