"""A large file compiles its kernels side by side before its first call."""

import inspect

import pytest
import torch
from emitted import DEVICE, Compiled
from operator_cases import lines, normal, task_text

from kernelwright.compat.triton.kernels import JITFunction, compiled_variants

LAYERS = lines("""
    self.layers = nn.ModuleList(nn.Linear(8 + i, 9 + i) for i in range(11)); self.norm = nn.BatchNorm1d(19)
    self.net = nn.Sequential(*self.layers); self.register_buffer("total", torch.zeros(8))
""")
RESULTS = ["self.norm(self.net(x.add_(self.total.add_(1)).cummax(1)[0]))"]


def network(frozen):
    compiled = Compiled(task_text(normal(x=(6, 8)), RESULTS, LAYERS), frozen=frozen)
    model = compiled.load(compiled.compile())
    assert "build_kernels(launch_all" in compiled.source
    file = inspect.getmodule(type(model))
    kernels = [it for name, it in vars(file).items() if isinstance(it, JITFunction) and f"{name}[(" in compiled.source]
    assert len(kernels) >= 10
    return compiled.model, model, file, kernels


@pytest.mark.parametrize("frozen", [False, True])
def test_every_kernel_is_found_and_nothing_changes(frozen):
    eager, model, file, kernels = network(frozen)
    x = torch.randn(6, 8, device=DEVICE)
    given = x.clone()
    with torch.no_grad():
        found = file.distinct_launches(file.launch_all, model, [given])
        assert {id(it) for it in kernels} <= {id(launch[0]) for launch in found}
        assert torch.equal(given, x)
        torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(model(given), eager(x), rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_the_first_call_finds_its_kernels_compiled():
    _, model, file, kernels = network(frozen=True)
    x = torch.randn(6, 8, device=DEVICE)
    with torch.no_grad():
        file.build_kernels(file.launch_all, model, x.device, [x])
        assert [len(compiled_variants(it)) for it in kernels] == [1] * len(kernels)
        model(x)
    assert [len(compiled_variants(it)) for it in kernels] == [1] * len(kernels)
