"""torch.compile as a peer: compiled before the task has any memory, and not again once it has."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from judge_cases import task

from kernelwright.worker.loading.task import load_task
from kernelwright.worker.peers import Peers

ROOT = Path(__file__).parents[2]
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


def test_a_peer_builds_its_code_for_the_host_inside_the_sandbox(tmp_path):
    """Inductor fixes the folder for its precompiled headers on import, which is before a worker has its own."""
    code = f"""
import torch
from kernelwright.worker import peers
from kernelwright.worker.process import confinement

confinement.move_into({str(tmp_path)!r}, "", "")
confinement.enter([], [])
torch._inductor.config.cpp.vec_isa_ok = False  # its search takes half a minute
print(torch.compile(lambda x: x + 1, backend=peers.inductor.compile_graph)(torch.ones(1)).item())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT / "python")
    assert done.stdout == "2.0\n", done.stderr
