"""Reductions of reductions: each is taken once, however many tiles its rows take."""

import random

import pytest
from emitted import DEVICE, Compiled
from operator_cases import lines, normal, task_text
from triton.runtime.interpreter import InterpreterBuilder

CASES = lines("""
    (x.softmax(-1) * y).sum((1, 2)); F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean")
    (F.instance_norm(x) * y).flatten(1).argmax(1); (x.softmax(-1) + y).logsumexp((1, 2))
    (z := x.softmax(-1)) / z.std((1, 2), keepdim=True); x.softmax(1) * x.softmax(2); x.softmax(-1).sum(1)
    (x - x.mean(1, keepdim=True) - x.mean(2, keepdim=True)).square().sum((1, 2))
""")


@pytest.mark.skipif(DEVICE != "cpu", reason="counts the interpreter's loads")
@pytest.mark.parametrize("case", CASES)
def test_loads_grow_as_the_rows_do(case, monkeypatch):
    compiled = Compiled(task_text(normal(x=(2, 8, 26), y=(2, 8, 26)), [case]), dynamic_axes=["auto"])
    compilation = compiled.compile()
    assert compilation["library_calls"] == []
    loaded, load = [], InterpreterBuilder.create_masked_load

    def counting(self, pointers, mask, *rest):
        loaded[-1] += int(mask.data.sum())
        return load(self, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counting)
    for length in (50, 200):
        loaded.append(0)
        assert compiled.use_shapes([[2, 11, length]] * 2).faults(compilation) == []
    assert 0 < loaded[1] <= 4.5 * loaded[0]


@pytest.mark.parametrize("case", CASES)
def test_rows_too_long_to_hold(case):
    compiled = Compiled(task_text(normal(x=(1, 3, 40000), y=(1, 3, 40000)), [case]))
    compiled.use_shapes(None)
    rng = random.Random(0)
    for _ in range(3):
        assert compiled.faults(compiled.random_variant(rng)) == []


@pytest.mark.parametrize("term", ["({0}.softmax(1) * {0}).sum(1)", "{0}.square().mean(1)", "{0}.norm()"])
def test_a_sum_of_many_unrelated_reductions(term):
    inputs = {f"x{i}": (2, 100 + i) for i in range(14)}
    compiled = Compiled(task_text(normal(**inputs), [" + ".join(map(term.format, inputs))]))
    compilation = compiled.compile()
    assert compilation["library_calls"] == []
    assert compiled.use_shapes(None).faults(compilation) == []
