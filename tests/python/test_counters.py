"""What the judge puts back between timed calls."""

import pytest
import torch
from judge_cases import task

from kernelwright.worker.answers.expectation import Reference
from kernelwright.worker.calling.counters import Counters
from kernelwright.worker.loading.task import load_task


@pytest.mark.parametrize(("change", "counts", "left"), [("self.at + 1", True, 0), ("max(self.at, 7)", False, 7)])
def test_a_number_is_put_back_only_if_every_call_changes_it(change, counts, left):
    text = task(f"self.at = {change}\nreturn x * self.at", init="self.at = 0")
    reference, x = Reference(load_task({"name": "task.py", "text": text}), "cpu"), torch.rand(3)
    reference.survey([x])
    assert (reference.counts, reference.model.at) == (counts, 0)
    counters = Counters(reference.model, [], counts=reference.counts)
    reference.model(x)
    counters.rewind()
    assert reference.model.at == left
