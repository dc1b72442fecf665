"""What is done for whole networks: frozen weights and CUDA graphs."""

import copy
import inspect
import json
from unittest import mock

import pytest
import torch
from command_line import kernelwright as run
from emitted import DEVICE, Compiled, small_chip
from fuzz import MODES
from operator_cases import lines, normal, task_text
from triton.runtime import JITFunction, driver

from kernelwright import _core, live_module
from kernelwright.capture import capture_task
from kernelwright.compat.triton import offline
from kernelwright.worker import candidate
from kernelwright.worker.answers.expectation import Reference
from kernelwright.worker.loading.task import load_task

LAYERS = lines("""
    self.conv = nn.Conv2d(8, 16, 3, bias=False); self.norm = nn.BatchNorm2d(16); self.linear = nn.Linear(64, 24)
    self.last = nn.BatchNorm1d(24); self.gain = nn.Parameter(torch.randn(24))
    [t.data.uniform_(0.5, 2) for n in (self.norm, self.last) for t in (n.running_mean, n.running_var, n.weight, n.bias)]
""")
RESULTS = [
    "self.last(self.linear(self.norm(self.conv(x)).relu().flatten(1))) * self.gain.softmax(0)",
    "self.gain.exp()",
]


def network(**options):
    return Compiled(task_text(normal(x=(5, 8, 4, 4)), RESULTS, LAYERS), **options).use_shapes(None)


@pytest.mark.parametrize("strategy", ["direct", "packed", "library"])
def test_frozen_norms_are_folded_and_weights_packed_once(strategy):
    compiled = network(frozen=True)
    compilation = compiled.compile({"conv": strategy})
    assert compiled.faults(compilation) == []
    host = compilation["source"].partition("class ModelNew")[2].partition("@triton.jit")[0]
    forward, _, preparation = host.partition("def prepare_weights")
    assert "running_var" not in forward and "running_var" in preparation
    assert "pack_norm" not in forward


def test_frozen_weights_are_prepared_again_only_when_they_change():
    compiled = network(frozen=True, dynamic_axes=["auto"])
    model = compiled.load(compiled.compile())
    names = vars(inspect.getmodule(type(model)))
    x = torch.randn(3, 8, 4, 4, device=DEVICE)
    with mock.patch.dict(names, prepare_weights=mock.Mock(wraps=names["prepare_weights"])), torch.no_grad():
        model(x)[1].zero_()
        torch.testing.assert_close(model(x[:2]), compiled.model(x[:2]), rtol=1e-3, atol=1e-3)
        assert names["prepare_weights"].call_count == 1
        compiled.model.norm.running_var.mul_(3)
        model.load_state_dict(compiled.model.state_dict())
        torch.testing.assert_close(model(x), compiled.model(x), rtol=1e-3, atol=1e-3)


def test_the_judge_passes_a_frozen_file(tmp_path):
    (tmp_path / "task.py").write_text(task_text(normal(x=(5, 8, 4, 4)), RESULTS, LAYERS))
    result = json.loads(run("optimize", tmp_path / "task.py", "--freeze", "-o", tmp_path / "a.py", "--json").stdout)
    assert (result["status"], result["warnings"]) == ("pass", [])


def test_a_graph_is_offered_only_where_it_can_be_replayed():
    assert network().compile()["decisions"]["launches"] == ["direct", "graph"]
    assert "launches" in network(dynamic_axes=["auto"]).compile()["decisions"]
    for last, is_offered in (("x.mul_(2)", True), ("x.nonzero()", False)):
        compiled = Compiled(task_text(normal(x=(8, 8)), ["(x @ x @ x @ x).exp()", last]))
        assert ("launches" in compiled.compile()["decisions"]) == is_offered


@pytest.mark.parametrize("must_replay", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("frozen", [False, True])
def test_replayed_results_are_the_callers_own_and_follow_the_weights(frozen, must_replay):
    """Without a GPU this checks only the file's direct path."""
    compiled = network(frozen=frozen)
    reference, model = compiled.model, compiled.load(compiled.compile({"launches": "graph"}))
    assert "CudaGraphs, launch_all, self, device, [x]" in compiled.source
    got, wanted = [], []
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        for call in range(9):
            for side in (reference, model):
                if call == 3:
                    side.gain.mul_(2)
                if call == 6:
                    side.gain = torch.nn.Parameter(side.gain + 1)
            x = torch.randn(5, 8, 4, 4, device=DEVICE)
            got.append(model(x))
            wanted.append(reference(x))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-3)
    if must_replay:
        assert inspect.getmodule(type(model)).RECORDINGS[model].by_key[(), ()] is not None


BRANCHES = lines("""
    self.q = nn.Linear(32, 32); self.k = nn.Linear(32, 32, bias=False); self.v = nn.Linear(32, 32)
    self.a = nn.Conv2d(8, 4, 1, bias=False); self.b = nn.Conv2d(8, 12, 1); self.norm = nn.BatchNorm2d(12)
    self.wide = nn.Conv2d(8, 4, 3); self.padded = nn.Conv2d(8, 4, 1, padding=1)
    self.g = nn.Conv2d(8, 4, 1, groups=2); self.h = nn.Conv2d(8, 4, 1, groups=2)
    self.norm.running_mean.normal_()
""")
BRANCHED = [
    "F.scaled_dot_product_attention(*(f(x).unflatten(2, (2, 16)).transpose(1, 2) for f in (self.q, self.k, self.v)))",
    "self.a(y).relu(), self.norm(self.b(y)), self.wide(y), self.padded(y), self.g(y), self.h(y)",
]


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"frozen": True, "dynamic_axes": ["auto"]}], ids=str)
def test_layers_that_read_one_tensor_merge(options):
    compiled = Compiled(task_text(normal(x=(2, 9, 32), y=(2, 8, 5, 5)), BRANCHED, BRANCHES), **options).use_shapes(None)
    offered = {name: ways[0] for name, ways in compiled.compile()["decisions"].items() if name.endswith(".parallel")}
    assert offered == {"q.parallel": "merged" if options else "apart", "a.parallel": "apart"}
    merged = compiled.compile(dict.fromkeys(offered, "merged"))
    assert {"k", "v", "b"}.isdisjoint(merged["decisions"])
    assert {"k", "v", "b"} <= set(compiled.compile(dict.fromkeys(offered, "apart"))["decisions"])
    assert (merged["library_calls"], compiled.faults(merged)) == ([], [])
    kept = compiled.compile({**dict.fromkeys(offered, "merged"), "q": "library"})
    assert (kept["library_calls"], compiled.faults(kept)) == (["aten.linear.default"], [])


@pytest.mark.parametrize("frozen", [False, True])
def test_kernels_are_built_ahead_without_touching_the_module_or_its_file(tmp_path, monkeypatch, frozen):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    text = task_text(normal(x=(5, 24)), ["self.last(x).exp()"], LAYERS)
    compiled = Compiled(text, frozen=frozen).use_shapes(None)
    compilation = compiled.compile()
    model = compiled.load(compilation)
    file = inspect.getmodule(type(model))
    state, names = copy.deepcopy(model.state_dict()), dict(vars(file))

    with mock.patch.object(JITFunction, "run", offline._compiling_run), mock.patch.object(driver, "_active"):
        offline.install(90)
        live_module.precompile((file, model, compiled.inputs))
    assert len(list(tmp_path.glob("*/*.cubin"))) == compilation["source"].count("num_warps=") > 1
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert vars(file) == names
    with torch.no_grad():
        torch.testing.assert_close(model(*compiled.inputs), compiled.model(*compiled.inputs), rtol=1e-4, atol=1e-4)


def test_two_normalised_values_are_opposites_and_the_judge_sees_their_zero_mean_updated():
    layers = ["self.a = nn.BatchNorm1d(64)", "self.b = nn.BatchNorm1d(64)"]
    text = task_text({"x": "torch.randn(2, 64) * 0.01 + 3"}, ["self.b(self.a(x))", "self.a(x)"], layers)
    compiled = Compiled(text).use_shapes(None)
    with torch.no_grad():
        first, second = compiled.load(compiled.compile())(*compiled.inputs)[1]
    assert torch.equal(first, -second)

    opposed = task_text(normal(x=(1, 64)), ["self.a(torch.cat([x, -x]))"], layers)
    reference = Reference(load_task({"name": "task.py", "text": opposed}), "cpu")
    with torch.no_grad():
        reference.survey([torch.ones(1, 64)])
    assert reference.updated == ["a.running_mean", "a.running_var", "a.num_batches_tracked"]
    assert not reference.model.a.running_mean.any()


def test_decays_from_running_sums_are_good_to_their_last_bits():
    text = task_text({"x": "torch.rand(3, 64)"}, ["((c := x.cumsum(1))[:, :, None] - c[:, None]).exp()"])
    compiled = Compiled(text).use_shapes(None)
    with torch.no_grad():
        (decays,) = compiled.load(compiled.compile())(*compiled.inputs)
    assert (decays / compiled.truth[0] - 1).abs().max() < 2**-23


@pytest.mark.parametrize("rate", ["torch.linspace(0, 1, 5)[1].item()", "float(torch.linspace(0, 1, 5).numpy()[1])"])
def test_the_judge_builds_ahead_past_a_cuda_kernel_and_a_constructor_that_needs_values(rate, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(candidate._own, "device", "cpu", raising=False)
    layers = [f"self.rate = {rate}", "self.wide = nn.Linear(2048, 2048).bfloat16()"]
    text = task_text(
        {"x": "torch.randn(4096, 2048).bfloat16()"}, ["(self.wide.weight @ x.T).cumsum(0) * self.rate"], layers
    )
    spec = {"name": "task.py", "text": text}
    source = _core.compile_capture(capture_task(load_task(spec)), _core.Chip("h100"), {}, {}, "fastest")["source"]
    with mock.patch.object(JITFunction, "run", offline._compiling_run), mock.patch.object(driver, "_active"):
        offline.install(90)
        assert candidate.load(spec, source, "model_new.py")["kernels"] == 2
        candidate.rehearse(on_all_cores=True)
    assert sorted("cumsum" in path.name for path in tmp_path.glob("*/*.cubin")) == [False, True]


@pytest.mark.parametrize(
    "expression",
    [
        "self.table[torch.ones(6, dtype=torch.long, device=x.device).cumsum(0)] + x",
        "(waves := torch.arange(48, device=x.device).view(6, 8).to(x.dtype).sin()) @ self.table + x * waves",
        "(ramp := x.new_ones(6, 8).cumsum(0)) @ self.table + ramp.index_add_(0, x.argmax(1) % 6, x)",
    ],
)
def test_frozen_work_may_read_constants_that_are_stored(expression):
    text = task_text(normal(x=(6, 8)), [expression], ["self.table = nn.Parameter(torch.randn(8, 8))"])
    compiled = Compiled(text, frozen=True).use_shapes(None)
    assert compiled.faults(compiled.compile(), calls=2) == []


@pytest.mark.parametrize("seed", range(6))
def test_random_frozen_modules(seed):
    MODES["frozen"](seed)


def test_a_depthwise_convolution_between_layer_norms_keeps_its_channels_last():
    layers = lines("""
        self.stem = nn.Conv2d(3, 16, 2, 2); self.norm = nn.LayerNorm(16); self.mix = nn.Linear(16, 16)
        self.window = nn.Conv2d(16, 16, 5, padding=2, groups=16)
    """)
    image = "self.norm(self.stem(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)"
    text = task_text(
        normal(x=(2, 3, 32, 32)), [f"self.mix(self.norm(self.window({image}).permute(0, 2, 3, 1)))"], layers
    )
    compiled = Compiled(text).use_shapes(None)
    compilation = compiled.compile(chip=small_chip(2))
    assert compiled.faults(compilation) == []
    [step] = [it for it in compilation["steps"] if "x5x" in it["schedule"]]
    assert "norm" not in step["name"] and step["schedule"].startswith("tile=1x1x64x16 ")
    assert {it["shape"][-1] for it in step["arguments"]} == {16}
