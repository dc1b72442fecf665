"""Stands in for torch_npu and an NPU: tensors stay on the host, and kernels run in the interpreter.

Each kernel and operator is logged for the stand-in msprof, which makes up its figures.
"""

import os
import sys
import types

if sys.argv[0].endswith("runner.py"):
    import torch
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_map_only
    from triton.runtime.jit import JITFunction

    from kernelwright.worker.pretending import pretend_npu

    def log(kind, name, programs):
        with open(os.environ.get("STAND_IN_TASKS", os.devnull), "a") as tasks:
            print(kind, name, programs, file=tasks)

    class OnHost(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            def host(place):
                return "cpu" if str(place) == "npu" else place

            args, kwargs = tree_map_only((str, torch.device), host, (args, kwargs or {}))
            return func(*args, **kwargs)

    class Logged(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if torch.Tag.pointwise in func.tags:
                log("library", "aclnn" + func.overloadpacket.__name__.title(), 40)
            return func(*args, **(kwargs or {}))

    def logged(kernel, *args, grid, **kwargs):
        log("triton", kernel.__name__, (grid(kwargs) if callable(grid) else grid)[0])
        return interpreted(kernel, *args, grid=grid, **kwargs)

    torch.utils.rename_privateuse1_backend("npu")
    OnHost().__enter__()
    Logged().__enter__()
    pretend_npu.install("Ascend910B3", 20, 40, launch_budget_s=60)
    interpreted, JITFunction.run = JITFunction.run, logged

npu = types.SimpleNamespace(
    is_available=lambda: True,
    get_device_name=lambda device: {"0": "Ascend910B3", "1": "Ascend910B4-1"}[os.environ["ASCEND_RT_VISIBLE_DEVICES"]],
    manual_seed=lambda seed: None,
    synchronize=lambda: None,
)
