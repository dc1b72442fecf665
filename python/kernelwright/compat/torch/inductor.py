"""`torch.compile`'s own back end. Importing this module does all that its first use would."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import codecache, config

for _part in ("compile_fx", "codegen.triton", "codegen.cuda_combined_scheduling", "fx_passes.joint_graph", "kernel"):
    importlib.import_module(f"torch._inductor.{_part}")
codecache.torch_key()
# Precompiled headers would go in the temporary folder as it is now, which a worker's sandbox closes.
config.cpp_cache_precompile_headers = False


def compile_graph(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """For fixed sizes, in the default mode."""
    return torch._TorchCompileInductorWrapper(None, None, False)(graph, examples)
