import copy

import pytest
import torch

import kernelwright
from kernelwright import stand_in
from kernelwright.tuning import precision

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(12)

    def squash(self, x):
        return torch.sigmoid(x)

    def forward(self, x, scale):
        return {"gated": self.squash(self.norm(x)) * scale}


def test_an_optimized_module_follows_its_weights_and_refuses_what_it_was_not_built_for():
    module, x = Gate().to(DEVICE), torch.randn(8, 12, device=DEVICE)
    fast = kernelwright.optimize(module, (x, 3.0))
    assert fast.kernelwright["status"] == "pass"
    assert fast.state_dict().keys() == module.state_dict().keys()
    assert module.norm.num_batches_tracked == 0

    torch.nn.init.normal_(module.norm.weight)
    reference, twin = copy.deepcopy(module), copy.deepcopy(fast)
    expected = reference(x, 3.0)
    torch.testing.assert_close(twin(x, 3.0), expected)
    torch.testing.assert_close(fast(x, scale=3.0), expected)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())

    with pytest.raises(ValueError, match="shape"):
        fast(x[:4], 3.0)
    with pytest.raises(ValueError, match="training"):
        fast.eval()(x, 3.0)


def test_a_module_that_raises_is_an_error():
    with pytest.raises(kernelwright.UserError, match="bad_task"):
        kernelwright.optimize(torch.nn.Linear(3, 4), torch.randn(2, 5))


def test_judge_takes_paths_and_text(examples):
    task = examples / "linear_relu.py"
    library_only = task.read_text() + "\nModelNew = Model\n"
    assert kernelwright.judge(task, library_only)["status"] == "decoy"
    assert (
        kernelwright.judge(str(task), library_only, allow_library=True, overrides={"batch_size": 3})["status"] == "pass"
    )
    with pytest.raises(kernelwright.UserError, match=r"absent\.py"):
        kernelwright.judge(task, "absent.py")


def test_stand_ins_keep_small_tensors_ties_and_ranges():
    variance, labels, small = torch.rand(5000) + 1, torch.randint(3, 7, (5000,)), torch.nn.Parameter(torch.randn(3))
    copied = stand_in.loads(stand_in.dumps([variance, labels, small, small]))
    assert copied[0].shape == variance.shape
    assert 1 <= copied[0].min() < copied[0].max() <= 2
    assert set(copied[1].tolist()) == {3, 4, 5, 6}
    assert isinstance(copied[2], torch.nn.Parameter)
    assert torch.equal(copied[2], small)
    assert copied[2] is copied[3]


@pytest.mark.parametrize("bits", ["float32", "rounded", "truncated"])
def test_the_precision_probe_tells_tf32_from_float32(monkeypatch, bits):
    def lowered(tensor):
        half = 1 << 12 if bits == "rounded" else 0
        return tensor if bits == "float32" else ((tensor.view(torch.int32) + half) & -(1 << 13)).view(torch.float32)

    def convolution(input, weight, bias):
        return torch.conv2d(lowered(input), lowered(weight), bias)

    monkeypatch.setattr(torch.ops.aten, "modelled", convolution, raising=False)
    shapes = {"input": [2, 256, 8, 8], "weight": [4, 256, 3, 3], "bias": [4]}
    arguments = {name: {"shape": shape, "dtype": "float32"} for name, shape in shapes.items()}
    growth = precision.growth("aten.modelled", arguments, 2**-13, "cpu")
    assert growth / 2**-13 == pytest.approx(2 if bits == "float32" else 0, abs=0.05)
