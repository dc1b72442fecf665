"""Errors cite the user's own file and line."""

import pytest
import torch
from emitted import DEVICE, Compiled

from kernelwright.worker.loading.task import TaskError

TASK = """import random
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.calls = torch.nn.Embedding(9, 4), 0

    def forward(self, at):
        x = self.table(at)
        LINE
        return x.exp()

def get_inputs():
    return [torch.randint(9, (6,))]
"""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("self.calls += 1", "task.py:11: .*forward changes self.calls"),
        ("self.gain = torch.nn.Parameter(x[0])", "task.py:11: .*creates the parameter gain"),
        ("x = x * random.random()", "task.py:9: .*generator"),
    ],
)
def test_a_refusal_cites_its_line_or_else_that_of_forward(line, message):
    with pytest.raises(TaskError, match=message):
        Compiled(TASK.replace("LINE", line))


def test_a_condition_on_sizes_cites_its_test():
    compiled = Compiled(TASK.replace("LINE", "x = x + 1 if at.shape[0] % 3 == 0 else x"), dynamic_axes=["auto"])
    with pytest.raises(ValueError, match=r"as at task\.py:11"):
        compiled.load(compiled.compile())(torch.zeros(4, dtype=torch.int64, device=DEVICE))


def test_a_check_of_an_index_cites_its_operator():
    source = Compiled(TASK.replace("LINE", "")).compile()["source"]
    assert '"index out of range at task.py:10"' in source


def test_a_file_says_that_it_needs_a_gpu(monkeypatch):
    from triton.runtime import JITFunction

    compiled = Compiled(TASK.replace("LINE", ""))
    model = compiled.load(compiled.compile()).cpu()
    monkeypatch.setattr(JITFunction, "run", JITFunction.create_binder)  # any function of Triton's own
    with pytest.raises(RuntimeError, match="run on a GPU or NPU, not on the cpu device"):
        model(torch.zeros(6, dtype=torch.int64))
