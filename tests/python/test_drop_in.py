"""A compiled module in the place of the user's own: any arguments, any sizes, and objects that forward changes."""

import collections
import copy
import dataclasses
import enum
import gc
import pickle
import random
import runpy
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
from emitted import DEVICE
from torch import nn

import kernelwright
from kernelwright import builds, live_module
from kernelwright.calls import Call
from kernelwright.plain_values import PlainValues, call_with_objects

pytestmark = pytest.mark.filterwarnings("error:.*(Kernelwright|unverified)")
Pair = collections.namedtuple("Pair", "first second")


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


class Output(collections.OrderedDict):
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Colour(enum.Enum):
    RED = 1


class History:
    def __init__(self):
        self.rows, self.count, self.log = None, 0, []

    def add(self, x):
        self.rows = x if self.rows is None else torch.cat([self.rows, x])
        self.count, self.dtype, self.device = self.count + len(x), x.dtype, x.device
        return self.rows


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, device=DEVICE)

    def forward(self, x, history=None, *, scale=1.0, shift=None):
        history = history or History()
        output = Output(total=history.add(self.linear(x)).sum(0) * scale + history.count, history=history)
        output.pair = Pair(x.exp() if shift is None else x + shift["by"], "text")
        return output


def assert_same(ours, theirs):
    assert (type(ours), type(ours.pair), ours.pair.second) == (Output, Pair, "text")
    torch.testing.assert_close(
        (ours["total"], ours.pair.first), (theirs["total"], theirs.pair.first), rtol=0, atol=1e-2
    )
    kept, wanted = vars(ours["history"]).copy(), vars(theirs["history"]).copy()
    torch.testing.assert_close(kept.pop("rows"), wanted.pop("rows"), rtol=0, atol=2e-3)
    assert kept == wanted


def test_values_come_back_from_the_other_side_as_they_were_left():
    def change(record, items, same):
        record.value.append(items.pop("gone"))
        return Slotted((Colour.RED, torch.int8, Pair, record, same is items)), torch.ones(2, 3).shape

    values, record, items = PlainValues(torch.device("cpu")), Slotted([]), {"gone": torch.ones(1), "kept": print}
    tensor, inner = items["gone"], record.value
    plain = [values.encoded(it) for it in (record, items, items)]
    result, shape = values.decoded(call_with_objects(change, plain, set()))
    assert result.value == (Colour.RED, torch.int8, Pair, record, True) and result.value[3] is record
    assert record.value is inner and inner[0] is tensor and items == {"kept": print}
    assert type(shape) is torch.Size


@torch.no_grad()
def test_objects_go_in_and_out_and_growing_sizes_are_built_once(tmp_path):
    module, x = Remembering(), randn(2, 4)
    fast = kernelwright.compile(module, {"x": x})
    assert_same(fast(x), module(x))
    ours, theirs = fast(x=x)["history"], module(x)["history"]
    for _ in range(5):
        output = fast(x, history=ours)
        assert output["history"] is ours
        assert_same(output, module(x, theirs))
    assert len(fast.builds) == 2
    assert_same(fast(x, shift={"by": x}, scale=2.0), module(x, scale=2.0, shift={"by": x}))

    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_same(twin(x, copy.deepcopy(ours)), module(x, copy.deepcopy(theirs)))
        assert len(twin.builds) == 3
    fast.save(tmp_path / "step.py", 1)
    assert "import kernelwright" not in (tmp_path / "step.py").read_text().replace("from ", "import ")
    with live_module.interpreting() if DEVICE == "cpu" else torch.no_grad():
        assert_same(live_module.load((tmp_path / "step.py").read_text()).ModelNew(module)(x, ours), module(x, theirs))


class Totals:
    def __init__(self, *parts):
        self.parts = list(parts)


@torch.no_grad()
def test_an_object_that_comes_again_is_followed_and_not_kept_alive():
    def total(x, state):
        return sum(part.values * part.weight for part in state.parts) + x

    def part(value):
        return types.SimpleNamespace(values=torch.full((4,), value, device=DEVICE), weight=2.0)

    x, state = torch.ones(4, device=DEVICE), Totals(part(1.0), part(2.0))
    fast = kernelwright.compile(total, (x, state))
    for change in (
        lambda: None,
        lambda: setattr(state.parts[0], "values", x * 5),
        lambda: state.parts.__setitem__(1, part(7.0)),
        lambda: setattr(state.parts[1], "weight", 3.0),
        lambda: state.parts.append(part(1.0)),
    ):
        change()
        for _ in range(2):
            torch.testing.assert_close(fast(x, state), total(x, state))
    assert Call(["x", "state"], (x, state), {}, x.device).fresh == []
    values = weakref.ref(state.parts[1].values)
    state = None
    gc.collect()
    assert values() is None


@torch.no_grad()
def test_a_call_with_objects_is_judged_and_a_later_process_finds_its_file(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_BUILDS", str(tmp_path))
    module, x = Remembering(), randn(2, 4)
    history = module(x)["history"]
    assert kernelwright.optimize(module, (x, history), budget=0).verdict["status"] == "pass"
    with mock.patch.object(builds, "judged", side_effect=AssertionError("built again")):
        fast = kernelwright.optimize(module, (x, history), budget=0)
        assert_same(fast(x, copy.deepcopy(history)), module(x, history))
        with pytest.raises(AssertionError, match="built again"):
            kernelwright.optimize(module, (x, history), budget=0)


def test_a_saved_file_has_the_models_keys_and_loads_its_own_earlier_ones(tmp_path):
    module = nn.Linear(3, 3, device=DEVICE)
    kernelwright.compile(module, randn(2, 3)).save(tmp_path / "kernels.py")
    saved = runpy.run_path(str(tmp_path / "kernels.py"))["ModelNew"](module)
    assert list(saved.state_dict()) == ["weight", "bias"]
    for owner, prefix in [(saved, ""), (saved, "module."), (nn.Sequential(saved), "0.")]:
        state = {"weight": randn(3, 3), "bias": randn(3)}
        owner.load_state_dict({prefix + key: value for key, value in state.items()})
        torch.testing.assert_close(dict(module.state_dict()), state)


@torch.no_grad()
def test_a_function_follows_the_variables_that_it_reads():
    layer, bias, gain = nn.Linear(4, 4, device=DEVICE), randn(4), 2.0

    def shifted(x):
        return x + bias

    @torch.no_grad()
    def function(x, power=2):
        return shifted(layer(x)) ** power * gain

    x = randn(3, 4)
    fast = kernelwright.compile(function, x)
    bias.mul_(2), layer.weight.mul_(2)
    torch.testing.assert_close(fast(x), function(x), rtol=1e-2, atol=1e-2)
    bias = randn(4)
    torch.testing.assert_close(fast(x), function(x), rtol=1e-2, atol=1e-2)
    assert len(fast.builds) == 1
    gain = 3.0
    torch.testing.assert_close(fast(x), function(x), rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(kernelwright.compile(torch.tanh, x)(x), x.tanh())
    kept = [x]
    with pytest.raises(kernelwright.UserError, match="outside itself"):
        kernelwright.compile(lambda x: kept.__setitem__(0, x + 1), x)


def test_a_later_call_that_cannot_be_built_runs_in_pytorch():
    def function(x, branches=False):
        return x.sin() + int(random.random()) if branches else x.exp()

    x = -randn(3).abs()
    fast = kernelwright.compile(function, x)
    with pytest.warns(UserWarning, match="leaves a call to PyTorch.*generator"):
        assert torch.equal(fast(x, True), x.sin())
    assert torch.equal(fast(-x, True), (-x).sin())
    with pytest.raises(AttributeError, match="'str' object has no attribute 'exp'"):
        fast("no tensor")


def test_the_files_run_when_torch_compile_is_around_the_module_and_not_when_it_is_a_layer():
    x = randn(3)
    fast = kernelwright.compile(lambda x: x.exp(), x)
    torch.testing.assert_close(torch.compile(fast.__call__, backend="eager")(x[:2]), x[:2].exp())
    assert len(fast.builds) == 2
    inner = kernelwright.compile(nn.Tanh(), x)
    torch.testing.assert_close(kernelwright.compile(nn.Sequential(inner), x[:2])(x[:2]), x[:2].tanh())
    assert len(inner.builds) == 1


def test_loading_a_file_adds_no_stand_in_for_torch_npu():
    with mock.patch.dict(sys.modules):
        sys.modules.pop("torch_npu", None)
        live_module.load('DEVICES = ("cuda", "npu")\n')
        assert "torch_npu" not in sys.modules


def test_where_the_library_is_kept_the_forward_is_the_modules_own():
    build = {"status": "pass", "warnings": [], "source": "", "plan": {"steps": []}}
    with mock.patch.object(builds, "judged", return_value=build):
        fast = kernelwright.optimize(nn.Linear(2, 2), torch.ones(2))
    assert type(fast).forward is nn.Linear.forward and fast.verdict == build


@pytest.mark.gpu
@torch.no_grad()
def test_the_users_own_cuda_graph():
    module, x = nn.Sequential(*[nn.Linear(16, 16) for _ in range(12)]).cuda(), randn(4, 16)
    fast, graph = kernelwright.compile(module, x), torch.cuda.CUDAGraph()
    fast(x), fast(x), fast(x)
    with torch.cuda.graph(graph):
        result = fast(x)
    x.normal_(), graph.replay()
    torch.testing.assert_close(result, module(x), rtol=1e-3, atol=1e-3)
