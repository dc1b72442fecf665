"""Every worker builds the same model from a task, and calls it on the inputs as the task made them."""

import contextlib
import json
import os

import pytest
import torch
from command_line import KERNEL, kernelwright
from judge_cases import SINE, candidate
from judge_cases import task as task_text

import kernelwright as api
from kernelwright.worker.answers.domains import DomainCheck
from kernelwright.worker.answers.expectation import Reference
from kernelwright.worker.calling import sizing
from kernelwright.worker.loading import repeatable
from kernelwright.worker.loading.task import OnDevice, load_task
from kernelwright.worker.tensors import layouts, variation

LAID_OUT = (
    "*[(a := torch.rand(10, 100))] * 2, a.T[3:, ::2], torch.rand(30)[10:], torch.rand(5).expand(4, 5),"
    " torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)"
)
AS_MADE = """
same, turned, late, wide, last = rest
assert same is x and turned.untyped_storage().data_ptr() == x.data_ptr()
assert (turned.stride(), turned.storage_offset(), late.storage_offset()) == ((1, 200), 3, 10)
assert wide.stride() == (0, 1) and last.stride() == (60, 1, 15, 3)
"""


def loaded(text, **settings):
    return load_task({"name": "task.py", "text": text, **settings})


@pytest.mark.parametrize("scope", [contextlib.nullcontext, sizing.fake_mode])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_draw_keeps_layouts(precision, scope):
    plain = eval(f"[{LAID_OUT}]")
    with scope():
        drawn = loaded(task_text("return x", LAID_OUT), precision=precision).draw_inputs()
    dtype = {"fp32": "float32", "bf16": "bfloat16"}[precision]
    assert layouts.views_in(drawn) == [{**view, "dtype": dtype} for view in layouts.views_in(plain)] != []


def test_both_sides_get_the_layouts_in_every_call():
    early = "late.as_strided((1,), (1,), 2)"
    verdict = api.judge(
        task_text(f"{AS_MADE}return x.sin() + {early} + turned[0, 0]", LAID_OUT),
        candidate(SINE, f"{AS_MADE}return mapped(x) + {early} + x[0, 3]"),
    )
    assert (verdict["status"], verdict["error"]["truth"], verdict["notes"]) == ("pass", "float64", []), verdict


def test_float64_sees_one_tensor_as_two_arguments():
    made = loaded(task_text("x.mul_(3)\nreturn x + rest[0]", "*[torch.rand(6)] * 2"))
    reference, inputs = Reference(made, "cpu"), made.draw_inputs()
    reference.survey(made.draw_inputs())
    assert torch.equal(reference.run_in_float64(inputs, 0)[0], inputs[0].double() * 6)


@pytest.mark.parametrize("never", [torch.finfo(torch.float32).min, -1e9, -1e4, -torch.inf])
def test_a_mask_stays_a_mask(never):
    mask = torch.tensor([0.5, never, 0.0, 2 * never])
    varied = mask.clone()
    for vary in (variation.jitter, variation.set_signs, lambda tensor: variation.rescale(tensor, 8)):
        vary(varied)
    assert torch.equal(varied[1:], mask[1:]) and varied[0].abs() > 1


def test_a_task_with_the_lowest_float_as_its_mask_is_sound():
    forward = "return nn.functional.scaled_dot_product_attention({q}, x, x, rest[0])"
    inputs = "torch.randn(2, 2, 16, 16), (torch.arange(16) > 10) * torch.finfo().min * torch.ones(2, 1, 1, 1)"
    text = task_text(forward.format(q="x.sin()"), inputs)
    assert api.judge(text, candidate(SINE, forward.format(q="mapped(x)")))["status"] == "pass"
    assert api.judge(text, candidate(SINE, forward.format(q="mapped(x)").replace(", rest[0]", "")))["status"] == "wrong"


RANDOM_ARGUMENTS = """import random, secrets
import numpy as np
import torch
shared = np.random.default_rng()
class Model(torch.nn.Module):
    def __init__(self, *numbers):
        super().__init__()
        self.scale = sum(numbers)
    def forward(self, x):
        return x * self.scale
def get_inputs():
    return [torch.rand(8) + shared.random()]
def get_init_inputs():
    seeded = [random.random(), np.random.rand(), torch.rand(()).item()]
    return [*seeded, shared.random(), np.random.default_rng().random(), random.Random().random(), secrets.randbits(9)]
"""


def test_random_constructor_arguments_are_drawn_alike():
    first, second = loaded(RANDOM_ARGUMENTS), loaded(RANDOM_ARGUMENTS)
    second.draw_inputs(seed=7)
    assert second.init_arguments() == first.init_arguments() == first.init_arguments() != ([], {})


def test_a_task_with_random_constructor_arguments_is_optimized(tmp_path):
    (tmp_path / "task.py").write_text(RANDOM_ARGUMENTS)
    run = kernelwright("optimize", tmp_path / "task.py", "-o", tmp_path / "new.py", "--json")
    assert json.loads(run.stdout)["status"] == "pass", run.stdout


@pytest.mark.gpu
def test_constructor_arguments_are_the_same_on_a_gpu():
    made = loaded(RANDOM_ARGUMENTS)
    assert made.build_model("cuda").scale == made.build_model("cpu").scale
    torch.manual_seed(0)
    with OnDevice("cuda"), repeatable.DrawingOnHost():
        drawn = torch.empty(4).normal_()
    assert drawn.is_cuda and torch.equal(drawn.cpu(), torch.randn(4, generator=torch.Generator().manual_seed(0)))


def test_a_project_on_pythonpath_cannot_be_read(tmp_path, task):
    project = tmp_path / "project"
    (project / "library-1.dist-info").mkdir(parents=True)
    (project / "library-1.dist-info/RECORD").write_text("library.py,,\n")
    (project / "library.py").write_text("")
    (project / "settings.py").write_text("KEY = 'swordfish'\n")
    (tmp_path / "new.py").write_text(f"import library\nprint(open({str(project / 'settings.py')!r}).read())\n{KERNEL}")
    environment = {**os.environ, "PYTHONPATH": f"{project}:{os.environ['PYTHONPATH']}"}
    run = kernelwright("judge", task, tmp_path / "new.py", "--json", env=environment)
    if "Landlock" in run.stdout:
        pytest.skip("this kernel has no Landlock")
    assert "new.py:2: PermissionError" in json.loads(run.stdout)["message"]
    assert "swordfish" not in run.stdout


def test_a_running_variance_that_a_call_leaves_at_one_is_still_updated():
    text = task_text("return self.norm(x)", "torch.tensor([[1.0], [-1.0]]).repeat(500, 3).bfloat16()")
    reference = Reference(loaded(text), "cpu")
    reference.model = torch.nn.BatchNorm1d(3, dtype=torch.bfloat16)
    reference.model.register_buffer("mask", torch.ones(3, 3).tril())
    with torch.no_grad():
        reference.survey(reference.task.draw_inputs())
    assert reference.updated == ["running_mean", "running_var", "num_batches_tracked"]
    assert reference.model.running_var.tolist() == [1, 1, 1]


@pytest.mark.parametrize("unwritten", [torch.nan, 0])
def test_a_replay_draws_nothing_from_what_kernels_would_have_written(unwritten):
    """On a GPU, PyTorch's own assertion would end the CUDA context."""
    aten, chances = torch.ops.aten, torch.full((2, 3), unwritten, dtype=torch.float32)
    with pytest.raises(IndexError, match="multinomial"):
        DomainCheck().check(aten.multinomial.default, (chances, 1), {})
    for call in ((aten.bernoulli.default, (chances,)), (aten.bernoulli_.Tensor, (torch.ones(2, 3), chances))):
        with pytest.raises(IndexError) if unwritten else contextlib.nullcontext():
            DomainCheck().check(*call, {})
    DomainCheck().check(aten.bernoulli_.float, (chances,), {})
