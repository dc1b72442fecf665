"""What the workers do for JAX tasks. `capture`, `reference`, `candidate` and `timer` answer requests from C++."""

import os

# Left to choose, JAX looks for a TPU, over the network too, and takes three quarters of a GPU's memory at once.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
