"""Every private name of PyTorch, Triton and JAX, and whatever differs between their releases.

Each module imports only what its own job needs, since some of these imports take seconds.
"""
