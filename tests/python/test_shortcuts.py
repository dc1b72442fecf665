"""Repeated calls that skip their file's Python. Without a GPU, a stand-in for the driver interprets the launches."""

import contextlib
import copy
import ctypes
import gc
import inspect
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from emitted import DEVICE, Compiled
from operator_cases import lines, normal, task_text
from test_replay import LAYERS, UPDATES, assert_close, draw, interpreted_at_addresses
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from kernelwright import api, launcher, shortcuts
from kernelwright.compat.triton.launch_form import launch_form

WORD = ctypes.c_uint64
KINDS = ["direct", pytest.param("graph", marks=pytest.mark.gpu)]


class Config(ctypes.Structure):
    _fields_ = (("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared", ctypes.c_uint), ("stream", WORD))


class Driver:
    def __init__(self, run):
        self.run, self.compile, self.kernels = run, interpreted_at_addresses(run), {}
        launch = ctypes.CFUNCTYPE(
            ctypes.c_int, ctypes.POINTER(Config), WORD, ctypes.POINTER(ctypes.POINTER(WORD)), WORD
        )
        self.functions = [launch(self.launch), *[ctypes.CFUNCTYPE(ctypes.c_int, WORD)(lambda _: 0)] * 3]

    def run_or_compile(self, kernel, *likes, warmup, **options):
        if not warmup:
            return self.run(kernel, *likes, warmup=False, **options)
        run = self.compile(kernel, *likes, warmup=True, **options).launch
        types = ["constexpr" if it.is_constexpr else "*" if torch.is_tensor(like) else "i64"
                 for it, like in zip(kernel.params, likes, strict=False)]  # fmt: skip
        compiled = SimpleNamespace(run=run, function=len(self.kernels), packed_metadata=None, likes=likes)
        compiled.form = SimpleNamespace(threads=128, shared_bytes=0, overlaps=False, types=types, null_pointers=2)
        return self.kernels.setdefault(compiled.function, compiled)

    def launch(self, config, function, parameters, _):
        kernel, words = self.kernels[function], (it[0] for it in parameters)
        given = [
            it if kind == "constexpr" else next(words)
            for kind, it in zip(kernel.form.types, kernel.likes, strict=False)
        ]
        kernel.run(*config[0].grid, *[None] * 6, *given)
        return next(words) | next(words)


@pytest.fixture
def build(monkeypatch):
    """Gives the reference, the file's module, its shortcuts, and a mock that counts the calls which miss them."""

    def built(results, launches="direct", layers=LAYERS, inputs=None, **options):
        compiled = Compiled(task_text(inputs or normal(x=(6, 24), y=(6, 24)), results, layers), **options)
        source = compiled.compile({"launches": launches})["source"]
        if DEVICE == "cpu":
            source = source.replace('device.type != "cuda" or is_observed()', "False")
            driver, guards = Driver(JITFunction.run), torch._C._dynamo.guards
            addresses = [ctypes.cast(it, ctypes.c_void_p).value for it in driver.functions]
            for owner, name, value in [
                (JITFunction, "run", lambda *given, **named: driver.run_or_compile(*given, **named)),
                (launcher, "driver_for", lambda device: (addresses, 0)),
                (launcher, "launch_form", lambda kernel: kernel.form),
                (shortcuts, "is_observed", lambda: False),
                (torch._C, "_cuda_getDevice", lambda: None),
                (torch._C, "_cuda_getCurrentRawStream", lambda device: 0),
                (torch.cuda, "device", contextlib.nullcontext),
                (torch.cuda, "is_current_stream_capturing", lambda: False),
                (guards, "_empty_strided_cuda", guards._empty_strided_cpu),
            ]:
                monkeypatch.setattr(owner, name, value)
        model = compiled.load({"source": source})
        run = shortcuts.Shortcuts(inspect.getmodule(type(model)), model)
        run._unserved = mock.Mock(side_effect=run._unserved)
        return compiled.model, model, run, run._unserved

    with torch.no_grad():
        yield built


@pytest.mark.parametrize("launches", KINDS)
def test_frozen_weights_are_prepared_again_when_they_change(build, launches):
    reference, model, run, _ = build(["self.c(self.b(self.a(x))) * self.gain.exp() + y"], launches, frozen=True)
    for call in range(14):
        for side in (reference, model):
            if call == 4:
                side.gain.mul_(2)
            if call == 9:
                side.gain.data = side.gain.data + 1
        inputs = draw()
        assert_close(run(*inputs), reference(*inputs))
    assert run.latest


@pytest.mark.parametrize("launches", KINDS)
def test_a_shortcut_follows_the_weights_the_sizes_and_the_strides(build, launches):
    results = ["self.c(self.b(self.a(x).relu()).softmax(1)).T", "(y * self.gain).cumsum(1).unflatten(1, (4, 6))", "y"]
    reference, model, run, misses = build(results, launches, dynamic_axes=["x:0", "y:0"])
    got, wanted = [], []
    for call in range(24):
        for side in (reference, model):
            if call == 4:
                side.gain.mul_(2)
            if call == 6:
                side.gain = torch.nn.Parameter(side.gain + 1)
            if call == 12:
                side.gain.data = side.gain.data * 3
        x, y = draw(3 if call in (18, 19, 20) else 6)
        misses.reset_mock()
        got.append(run(x, y))
        wanted.append(reference(x, y))
        assert got[-1][2] is y and not (misses.called and call in (3, 4, 5, 11, 17, 20, 23))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3, check_stride=True)
    misaligned = torch.randn(145, device=DEVICE)[1:].view(6, 24)
    assert_close(run(misaligned, y), reference(misaligned, y))
    assert_close(run(y, y), reference(y, y))
    with pytest.raises(ValueError, match="float64"):
        run(x.double(), y)
    model.c.weight.data = model.c.weight.data.view(40, 24)
    with pytest.raises(ValueError, match=r"self\.c\.weight"):
        run(x, y)
    model.c.weight.data = model.c.weight.data.view(24, 40)
    with torch.enable_grad():
        assert all(run(x, y)[0].requires_grad for _ in range(5))


@pytest.mark.parametrize("launches", KINDS)
def test_state_changes_once_and_shared_memory_is_refused(build, launches):
    reference, model, run, misses = build(UPDATES, launches)
    memory = torch.randn(12, 24, device=DEVICE)
    x, own, y = memory[:6].clone(), memory[6:], memory[6:].clone()
    for _ in range(6):
        versions = own._version, model.total._version
        assert_close((run(x, own), own, model.state_dict()), (reference(x, y), y, reference.state_dict()))
        assert own._version > versions[0] and model.total._version > versions[1]
    assert misses.call_count == 2
    before = copy.deepcopy((memory, model.state_dict()))
    with pytest.raises(ValueError, match="shares its memory"):
        run(memory[2:8], own)
    assert_close((memory, model.state_dict()), before)


def test_constants_among_the_arguments_are_still_checked(build):
    inputs = {"x": "torch.randn(6, 24)", "how": "{'by': [2, 0.0], 'y': torch.randn(24)}"}
    reference, _, run, misses = build(["x * how['by'][0] + how['y'] + how['by'][1]"], inputs=inputs)
    x, y = draw()
    for _ in range(4):
        how = {"by": [2, float("0")], "y": y[0].normal_()}
        assert_close(run(x, how), reference(x, how))
    assert misses.call_count == 2
    for other in ({**how, "by": [3, 0.0]}, {**how, "by": [2, 0.0, 1]}, {**how, "z": None}):
        with pytest.raises(ValueError, match="how"):
            run(x, other)


def test_a_forward_that_assigns_an_attribute_takes_no_shortcut(build):
    layers = lines("""
        self.last = torch.zeros(6, 24)
    """)
    reference, model, run, _ = build(["setattr(self, 'last', x + y) or x * y"], layers=layers)
    for _ in range(5):
        inputs = draw()
        assert_close((run(*inputs), model.last), (reference(*inputs), reference.last))


def test_a_followed_call_keeps_no_tensor_alive(build):
    _, _, run, _ = build(["x * self.gain + y"])
    del run._unserved
    with api.without_collections():
        for _ in range(3):
            inputs = draw()
            gone = list(map(weakref.ref, [*inputs, *run(*inputs)]))
            del inputs
            assert [it() for it in gone] == [None] * 3


def test_a_module_that_holds_its_own_shortcuts_is_collected(build):
    _, model, run, _ = build(["x * self.gain + y"])
    del run._unserved, _
    for _ in range(3):
        run(*draw())
    assert run.latest
    model.file, run.file = None, None
    run.recordings.watch.parts.append(run)
    gone = weakref.ref(run)
    inspect.getmodule(type(model)).RECORDINGS.clear()
    inspect.getmodule(type(model)).MODULE_WATCHES.clear()
    del run
    gc.collect()
    assert gone() is None


@triton.jit
def scaled(x, count, size: tl.constexpr):
    tl.store(x + tl.arange(0, size), count)


def test_the_form_of_a_launch_is_read_from_what_triton_compiles():
    source = triton.compiler.ASTSource(scaled, {"x": "*i32", "count": "i32", "size": "constexpr"}, {"size": 64})
    compiled = [
        triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 2, **options})
        for options in ({"launch_pdl": True}, {"launch_cooperative_grid": True})
    ]
    assert list(map(launch_form, compiled)) == [(64, 0, True, ["*i32", "i32", "constexpr"], 2), None]
