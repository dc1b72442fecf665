"""Makes a task's code draw the same random numbers in every worker, whatever generator it uses."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.compat.torch.trees import tree_leaves, tree_map_only

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@contextlib.contextmanager
def fixed_entropy(seed: int) -> Iterator[None]:
    """Inside, a generator that is given no seed takes one from `seed`, not from the system."""
    source, reseed = random.Random(seed), random.Random.seed

    def seeded(generator: random.Random, a: Any = None, version: int = 2) -> None:
        reseed(generator, source.getrandbits(64) if a is None else a, version)

    with mock.patch.object(random, "_urandom", source.randbytes), mock.patch.object(random.Random, "seed", seeded):
        yield


def generators_in(names: dict[str, Any]) -> dict[str, Any]:
    """Copies of the generators among a module's `names`, as they are now."""
    return {
        name: copy.deepcopy(value)
        for name, value in names.items()
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
    }


class DrawingOnHost(TorchDispatchMode):
    """A device's generator gives other numbers than the host's for the same seed."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = (leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
        device = kwargs.get("device") or next((tensor.device for tensor in tensors), None)
        if torch.Tag.nondeterministic_seeded not in func.tags or device is None or kwargs.get("generator"):
            return func(*args, **kwargs)
        on_host = {**kwargs, "device": torch.device("cpu")} if "device" in kwargs else kwargs
        drawn = func(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **on_host)
        if func.overloadpacket.__name__.endswith("_"):
            return args[0].copy_(drawn)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), drawn)
