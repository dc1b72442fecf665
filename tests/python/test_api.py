import copy
import gc
import json
import os
import runpy
import subprocess
import sys
import time

import pytest
import torch
from command_line import KERNEL, RELU

import kernelwright
from kernelwright import stand_in
from kernelwright.capture import capture_task
from kernelwright.tuning import precision
from kernelwright.worker.loading.task import load_task

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(12)

    def squash(self, x):
        return torch.sigmoid(x)

    def forward(self, x, scale):
        return {"gated": self.squash(self.norm(x)) * scale}


def test_an_optimized_module_follows_its_weights():
    module, x = Gate().to(DEVICE), torch.randn(8, 12, device=DEVICE)
    fast = kernelwright.optimize(module, (x, 3.0))
    assert fast.verdict["status"] == "pass"
    assert fast.state_dict().keys() == module.state_dict().keys()
    assert module.norm.num_batches_tracked == 0

    torch.nn.init.normal_(module.norm.weight)
    reference, twin = copy.deepcopy(module), copy.deepcopy(fast)
    expected = reference(x, 3.0)
    torch.testing.assert_close(twin(x, 3.0), expected)
    torch.testing.assert_close(fast(x, scale=3.0), expected)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    assert len(fast.builds) == 1


def test_a_compiled_module_is_neither_tuned_nor_judged(tmp_path):
    module, x = Gate().to(DEVICE), torch.randn(8, 12, device=DEVICE)
    reference = copy.deepcopy(module)
    fast = kernelwright.compile(module, (x, 3.0), dynamic_shapes=True)
    assert (fast.verdict, fast.kernelwright["library_calls"], module.norm.num_batches_tracked) == (None, [], 0)
    torch.testing.assert_close(fast(x[:5], 3.0), reference(x[:5], 3.0))
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    fast.save(tmp_path / "kernels.py")
    assert runpy.run_path(str(tmp_path / "kernels.py"))["ModelNew"](module).module is module
    with pytest.raises(kernelwright.UserError, match=r"test_api\.py:\d+: .*(must match the size|broadcast)"):
        kernelwright.compile(module, (x, torch.ones(5, device=DEVICE)))


@pytest.mark.parametrize("collects", [False, True])
def test_a_failed_compile_leaves_the_collector_and_the_libraries_as_they_were(collects):
    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(kernelwright.UserError):
            kernelwright.compile(torch.nn.Linear(3, 3), torch.randn(2, 4))
        assert gc.isenabled() == collects
    finally:
        gc.enable()
    assert torch.backends.cudnn.enabled and torch.backends.mkldnn.enabled


def test_a_compiled_module_follows_autocast_and_can_be_frozen():
    module = torch.nn.Sequential(torch.nn.Linear(12, 16), torch.nn.BatchNorm1d(16)).to(DEVICE).eval()
    x = torch.randn(8, 12, device=DEVICE)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        fast = kernelwright.compile(module, x)
        torch.testing.assert_close(fast(x), module(x), atol=0.02, rtol=0.02)
    torch.testing.assert_close(fast(x), module(x))
    frozen = kernelwright.compile(module, x, freeze=True)
    assert "def prepare_weights" in frozen.kernelwright["source"]
    torch.testing.assert_close(frozen(x), module(x))


def test_a_network_that_is_replayed_as_a_graph_passes_the_judge():
    module = torch.nn.Sequential(*[torch.nn.Linear(16, 16) for _ in range(12)]).to(DEVICE)
    fast = kernelwright.optimize(module, torch.randn(16, 16, device=DEVICE), budget=0)
    assert (fast.verdict["status"], fast.verdict["rejected"]) == ("pass", [])
    assert "CudaGraphs, launch_all" in fast.kernelwright["source"]


class Ranked(torch.nn.Module):
    """With random numbers in place of `order`, the output is zero and the task cannot be judged."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(16, 16)
        self.register_buffer("order", torch.arange(5000.0))

    def forward(self, x):
        exact = (self.order[:16] == torch.arange(16, device=x.device)).float()
        return self.linear(x * exact).softmax(-1) * exact


def test_optimize_uses_the_live_weights_and_autocast(tmp_path):
    module, x = Ranked().to(DEVICE), torch.randn(16, 16, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        fast = kernelwright.optimize(module, x, budget=2)
        assert fast.verdict["status"] == "pass"
        assert fast.verdict["error"]["reference"]["mean"] > 1e-6
        torch.testing.assert_close(fast(x), module(x), rtol=0.03, atol=1e-3)
    fast.save(tmp_path / "fast.py")
    assert runpy.run_path(str(tmp_path / "fast.py"))["ModelNew"](module).module is module


def test_cuda_autocast_is_captured_by_cudas_rules():
    body = "with torch.autocast('cuda'): return (x @ x.T).softmax(0)"
    text = f"import torch\nclass Model(torch.nn.Module):\n def forward(self, x):\n  {body}\n"
    task = load_task({"name": "task.py", "text": text + "def get_inputs(): return [torch.rand(4, 4)]"})
    operators = json.loads(capture_task(task))["operators"]
    assert [operator["results"][0]["dtype"] for operator in operators[-2:]] == ["float16", "float32"]


class Strided(torch.nn.Module):
    def forward(self, x):
        return torch.ops.aten.as_strided(x, (2, 2), (1, 2)).tanh()


def test_a_module_that_reads_strides_is_built_again_for_other_ones():
    x = torch.randn(4, 4, device=DEVICE)
    fast = kernelwright.optimize(Strided(), x, budget=1)
    torch.testing.assert_close(fast(x), Strided()(x))
    torch.testing.assert_close(fast(x.T), Strided()(x.T))


class Branching(torch.nn.Module):
    def forward(self, x):
        while x.sum() > 1:
            x = x.sin() / 2
        return x


def test_what_cannot_be_captured_is_compiled_in_pieces():
    line = Branching.forward.__code__.co_firstlineno + 1
    x = torch.ones(3, device=DEVICE)
    with pytest.warns(UserWarning, match=rf"in pieces: \S*test_api\.py:{line}: "):
        fast = kernelwright.compile(Branching(), x)
    torch.testing.assert_close(fast(x), Branching()(x))


class Either(torch.nn.Module):
    def forward(self, x):
        return x.exp() if x.sum() > 0 else x.sin()


def test_a_worker_follows_a_branch_in_a_function_that_it_is_sent():
    x = torch.ones(3, device=DEVICE)
    fast = kernelwright.optimize(Either(), x, budget=1)
    assert fast.verdict["status"] == "pass"
    torch.testing.assert_close(fast(-x), (-x).sin())


def test_a_task_reads_only_what_is_allowed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("own", "saved"):
        (tmp_path / folder).mkdir()
    (tmp_path / "own/__init__.py").write_text("from .constants import ONE")
    (tmp_path / "own/constants.py").write_text("ONE = 1")
    for name in ("weights", "secret"):
        torch.save(torch.ones(1), f"saved/{name}.pt")

    def judge(path, **options):
        header = f"import own, torch\nassert torch.load({path!r}).tolist() == [own.ONE]\n"
        return kernelwright.judge(header + RELU, KERNEL, **options)

    allowed = {"allow_read": ["own/", "saved/weights.pt"]}
    assert judge("saved/weights.pt", **allowed)["status"] == "pass"
    assert "PermissionError" in judge(str(tmp_path / "saved/secret.pt"), **allowed)["message"]
    assert "No module named 'own'" in judge("saved/weights.pt")["message"]
    with pytest.raises(kernelwright.UserError, match="no such file"):
        judge("", allow_read=["absent"])


def test_a_module_that_raises_is_an_error():
    with pytest.raises(kernelwright.UserError, match=r"^Linear: RuntimeError"):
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


def test_a_task_may_name_cudas_classes_in_annotations():
    names = "Held = torch.cuda.CUDAGraph | torch.cuda.Stream | torch.cuda.Event | None\n"
    assert kernelwright.judge(RELU + names, KERNEL)["status"] == "pass"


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


def test_saved_tensors_go_with_a_process_that_is_killed(tmp_path):
    script = "from kernelwright import builds; import os; open(builds.tensors_folder() + '/weights', 'w').close()"
    script += "; print(*os.listdir(os.environ['TMPDIR']), flush=True); os.kill(os.getpid(), 9)"
    run = subprocess.run([sys.executable, "-c", script], env={**os.environ, "TMPDIR": tmp_path}, capture_output=True)
    assert b"kernelwright-tensors-" in run.stdout
    deadline = time.monotonic() + 30
    while list(tmp_path.glob("kernelwright-tensors-*")):
        assert time.monotonic() < deadline
        time.sleep(0.01)
