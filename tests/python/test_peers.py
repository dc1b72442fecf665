"""torch.compile as a peer: compiled before the task has any memory, and not again once it has."""

from types import SimpleNamespace

import torch
from judge_cases import task

from kernelwright.worker.loading.task import load_task
from kernelwright.worker.peers import Peers

STATELESS = SimpleNamespace(layout={"updated": [], "changed": [], "counts": False})


def test_code_compiled_on_hollow_tensors_runs_on_real_ones(monkeypatch):
    graphs, results = [], []

    def inductor(graph, _):
        graphs.append(graph)
        return lambda *values: results.append(graph(*values)) or results[-1]

    monkeypatch.setattr("kernelwright.compat.torch.inductor.compile_graph", inductor)
    text = task(
        "return self.layers(x)",
        "torch.rand(512, 512)",
        "self.layers = nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512))",
    )
    loaded = load_task({"name": "task.py", "text": text})
    with torch.no_grad():
        peers = Peers(loaded, "cpu")
        assert (len(graphs), len(results)) == (1, 0)
        model, inputs = loaded.build_model(), tuple(loaded.draw_inputs())
        peers.time_round("compile", model, [inputs], STATELESS)
        assert len(graphs) == 1
        assert model.layers[1].num_batches_tracked == 0
        assert torch.equal(results[0][0], model(*inputs))


def test_reduce_overhead_is_warmed_up_and_recorded_before_it_is_timed(monkeypatch):
    calls = []

    def compiled(model, mode=None, **_):
        return lambda *values: calls.append((mode, torch.backends.cudnn.benchmark))

    loaded = load_task({"name": "task.py", "text": task("return x + 1", "torch.rand(4)")})
    monkeypatch.setattr(torch, "compile", compiled)
    peers = Peers(loaded, "cpu")
    calls.clear()
    assert len(peers.time_round("reduce_overhead", loaded.build_model(), [tuple(loaded.draw_inputs())], STATELESS)) == 1
    assert calls == [("reduce-overhead", False)] * 4
