"""Calls that are made from a record: a list of launches, or a CUDA graph."""

import ctypes
import inspect
import threading
from unittest import mock

import pytest
import torch
from emitted import DEVICE, Compiled
from operator_cases import lines, normal, task_text
from triton.runtime import JITFunction

from kernelwright.host import quick_launches, replay

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
LAYERS = lines("""
    self.a = nn.Linear(24, 40); self.b = nn.Linear(40, 40); self.c = nn.Linear(40, 24)
    self.gain = nn.Parameter(torch.randn(24)); self.register_buffer("total", torch.zeros(24))
    self.norm = nn.BatchNorm1d(24)
""")
RESULTS = [
    "self.c(self.b(self.b(self.a(x).relu()).tanh())) * self.gain.softmax(0) + y",
    "self.a(y[:, 1:].cumsum(0) @ x.T[1:] @ x)",
]
UPDATES = ["self.norm(self.total.add_(self.c(self.b(self.a(y.add_(x)))).sum(0)) * x).exp()"]
KINDS = {"direct": "LaunchLists", "graph": "CudaGraphs"}


def network(launches, results=RESULTS, **options):
    compiled = Compiled(task_text(normal(x=(6, 24), y=(6, 24)), results, LAYERS), **options)
    model = compiled.load(compiled.compile({"launches": launches}))
    return compiled.model, model, inspect.getmodule(type(model))


def draw(rows=6):
    return [torch.randn(rows, 24, device=DEVICE) for _ in "xy"]


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


class Loading:
    """As a compiled kernel does, it has no function until its launcher has been asked for."""

    function = packed_metadata = None

    def __init__(self, launch):
        self.launch = launch

    @property
    def run(self):
        self.function = "loaded"
        return lambda *given: self.launch(*given) if given[4] else pytest.fail("no function was given")


def interpreted_at_addresses(interpret):
    """In place of `JITFunction.run`: gives what a compiled kernel is to a list, which takes only addresses."""

    def at(address, like):
        if not isinstance(like, torch.Tensor):
            return address
        length = like.untyped_storage().nbytes() - like.storage_offset() * like.itemsize
        return torch.frombuffer((ctypes.c_char * length).from_address(address), dtype=like.dtype)

    def compile_only(kernel, *likes, grid, warmup, **options):
        assert warmup
        run = lambda *given: interpret(kernel, *map(at, given[9:], likes), grid=given[:3], warmup=False, **options)  # noqa: E731
        return Loading(run)

    return compile_only


@pytest.fixture
def lists_on_the_cpu(monkeypatch):
    if DEVICE == "cuda":
        pytest.skip("the tests below do this on the device")
    guards = torch._C._dynamo.guards
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0)
    monkeypatch.setattr(guards, "_empty_strided_cuda", guards._empty_strided_cpu)


@torch.no_grad()
def test_a_list_of_launches_ends_with_the_updates(lists_on_the_cpu):
    reference, model, file = network("direct", UPDATES)
    x, y = draw()
    for side in (reference, model):
        side(x, y.clone())
    with mock.patch.object(JITFunction, "run", interpreted_at_addresses(JITFunction.run)):
        record = file.LaunchLists(torch.device("cpu")).record(file.launch_all, model, [y, x], (), [])
    own = y.clone()
    assert len(record.targets) >= 3
    assert_close((record([own, x]), own, model.state_dict()), (list(reference(x, y)), y, reference.state_dict()))


@pytest.mark.parametrize("options", [{}, {"frozen": True}], ids=str)
@torch.no_grad()
def test_a_list_of_launches_gives_each_kernel_its_memory(options, lists_on_the_cpu):
    reference, model, file = network("direct", **options)
    lists, x = file.LaunchLists(torch.device("cpu")), draw()[0]
    model(x, x)
    with mock.patch.object(JITFunction, "run", interpreted_at_addresses(JITFunction.run)):
        record = lists.record(file.launch_all, model, [x, x], (), [])
        assert lists.record(file.launch_all, model, [x.T.contiguous().T, x], (), []) is None
        assert lists.record(file.launch_all, model, [torch.randn(145)[1:].view(6, 24), x], (), []) is None
        assert lists.record(lambda *given: [given[2].exp()], model, [x, x], (), []) is None
    calls = [draw(), draw()]
    assert_close([record(it) for it in calls], [list(reference(*it)) for it in calls])
    intermediates = [it for it, (number, _) in record.places.items() if number == 4]
    assert len(record.allocations) == 3 and record.allocations[2][0][0] < sum(
        -(-it.nbytes() // 512) * 512 for it in intermediates
    )


@torch.no_grad()
def test_a_launch_that_repeats_skips_tritons_python(lists_on_the_cpu):
    reference, model, file = network("direct", ["(x * self.gain + y).cummax(1).values.tanh()"])
    compiling, slow = interpreted_at_addresses(JITFunction.run), []

    def run(kernel, *arguments, grid, warmup, **options):
        slow.append(kernel)
        compiled = compiling(kernel, *arguments, grid=grid, warmup=True, **options)
        addresses = [it.data_ptr() if torch.is_tensor(it) else it for it in arguments]
        file.bound_launch(compiled, grid, 0, addresses)()
        return compiled

    quick, cpu = file.with_quick_kernels(file.launch_all, 0), torch.device("cpu")
    with mock.patch.object(JITFunction, "run", run):
        for x, y in [draw() for _ in range(3)]:
            assert_close(quick(model, cpu, x, y), list(reference(x, y)))
        kernel, out = next(it for it in quick.__globals__.values() if isinstance(it, file.QuickKernel)), draw()[0]
        given = [x, y, x, out]
        slow.clear()
        for arguments in (given, given, given, [y, *given[1:]]):
            kernel[(1,)](*arguments)
    assert len(slow) == 2


def test_tritons_launcher_is_passed_over_only_if_it_allocates_nothing():
    class Launcher:
        global_scratch_size = profile_scratch_size = 0

        def __call__(self, *given):
            passes.append("Python")
            self.launch(*given[:4], *given[9:])

    for scratch, wanted in [(0, ["Python"]), (64, ["Python", "Python"])]:
        passes, launches, run = [], [], Launcher()
        run.launch, run.global_scratch_size = lambda *given: launches.append(given), scratch  # noqa: B023
        launch = quick_launches.bound_launch(mock.Mock(run=run), (3,), 7, [4096])
        assert launches == []
        launch(), launch()
        assert (passes, launches) == (wanted, [(3, 1, 1, 7, 4096)] * 2)


@needs_gpu
@torch.no_grad()
def test_kernels_between_library_calls_follow_their_arguments_weights_and_stream():
    reference, model, file = network("direct", ["F.dropout(self.a(x).tanh(), 0.5).cumsum(1) * y[:, :1]"])
    for call in range(24):
        inputs = draw()
        inputs[0] = torch.randn(145, device=DEVICE)[1:].view(6, 24) if call % 5 == 4 else inputs[0]
        results, stream = [], torch.cuda.Stream() if call % 7 == 6 else torch.cuda.current_stream()
        for side in (model, reference):
            side.a.bias = torch.nn.Parameter(side.a.bias + 1) if call == 12 else side.a.bias
            torch.cuda.synchronize()
            torch.manual_seed(call)
            with torch.cuda.stream(stream):
                results.append(side(*inputs))
        torch.cuda.synchronize()
        assert_close(*results)
    assert file.with_quick_kernels.cache_info().hits > 20


def test_records_are_bounded_and_give_way_only_to_a_size_that_keeps_coming(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    recordings, made = replay.Recordings(lambda device: None, torch.device("cpu"), None), []

    def call(size):
        if size not in recordings.by_key and recordings.is_due(size):
            recordings.by_key[size] = made.append(size) or (lambda arguments: [])
        recordings.note_call(size)

    for size in [*range(100)] * 3:
        call(size)
    assert made == list(range(32))
    for size in [*range(1, 32), *range(1000, 3000), *[500] * 4]:
        call(size)
    assert made[32:] == [500] and set(recordings.by_key) == {*range(1, 32), 500} and len(recordings.calls) <= 1024


@needs_gpu
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("launches", KINDS)
@torch.no_grad()
def test_results_are_the_callers_own_and_follow_the_weights_at_every_size(launches, frozen):
    reference, model, file = network(launches, frozen=frozen, dynamic_axes=["x:0", "y:0"])
    got, wanted = [], []
    for call in range(45):
        for side in (reference, model):
            if call == 12:
                side.gain.mul_(2)
            if call == 21:
                side.gain = torch.nn.Parameter(side.gain + 1)
            if call == 30:
                side.b.weight.data = side.b.weight.data.T.contiguous()
        inputs = draw([6, 1, 33][call % 3])
        got.append(model(*inputs))
        wanted.append(reference(*inputs))
    assert_close(got, wanted)
    recordings = file.RECORDINGS[model]
    assert (
        type(recordings.recorder).__name__ == KINDS[launches]
        and list(map(bool, recordings.by_key.values())) == [True] * 3
    )
    model.b.weight.data = model.b.weight.data.T
    reference.b.weight.data = reference.b.weight.data.T
    assert_close([model(*inputs) for _ in range(3)], [reference(*inputs)] * 3)
    model.c.weight.data = model.c.weight.data.view(40, 24)
    with pytest.raises(ValueError, match=r"self\.c\.weight = 'float32\[24, 40\]'"):
        model(*inputs)


@needs_gpu
@pytest.mark.parametrize("launches", KINDS)
@torch.no_grad()
def test_state_changes_once_in_each_call(launches):
    reference, model, file = network(launches, UPDATES)
    for _ in range(2):
        x, y = draw()
        own = y.clone()
        for _ in range(5):
            versions = own._version, model.total._version
            assert_close((model(x, own), own, model.state_dict()), (reference(x, y), y, reference.state_dict()))
            assert own._version > versions[0] and model.total._version > versions[1]
    assert all(file.RECORDINGS[model].by_key.values())


@needs_gpu
@torch.no_grad()
def test_a_graph_reads_an_argument_where_it_lies_until_that_moves():
    reference, model, file = network("graph")
    x, y = draw()
    for call in range(8):
        given = x.normal_(), y if call < 4 else y + call
        assert_close(model(*given), reference(*given))
    assert file.RECORDINGS[model].recorder.moved == {1}


@needs_gpu
@pytest.mark.parametrize("launches", KINDS)
def test_calls_may_come_from_any_thread_stream_or_graph(launches):
    reference, model, _ = network(launches)
    pairs = []

    @torch.no_grad()
    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            for inputs in (draw() for _ in range(20)):
                inputs[0] = inputs[0].T.contiguous().T if len(pairs) % 7 == 6 else inputs[0]
                pairs.append((model(*inputs), inputs))
            torch.cuda.current_stream().synchronize()

    work()
    threads = [threading.Thread(target=work) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    graph, inputs = torch.cuda.CUDAGraph(), draw()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            pairs.append((model(*inputs), inputs))
        inputs[0].normal_()
        graph.replay()
        assert len(pairs) == 81
        assert_close([got for got, _ in pairs], [reference(*given) for _, given in pairs])
