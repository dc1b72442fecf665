"""The float64 run, and when it may cover only some rows of the batch."""

import pytest
import torch
from judge_cases import task

from kernelwright.worker.answers.expectation import Reference
from kernelwright.worker.loading.task import load_task


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def reference_for(forward, inputs="torch.rand(32, 32)"):
    loaded = load_task({"name": "task.py", "text": task(forward, inputs)})
    return Reference(loaded, "cpu"), loaded.draw_inputs()


def test_a_dtype_that_the_task_names_is_promoted():
    reference, (x,) = reference_for("return (x.float() / 3 + torch.full((32,), 0.1, dtype=torch.float32)).sum(1)")
    assert torch.equal(reference.run_in_float64([x], 0)[0], (x.double() / 3 + 0.1).sum(1))


@pytest.mark.parametrize("forward", ["x + torch.randn_like(x)", "x + torch.rand(32)", "torch.dropout(x, 0.5, True)"])
def test_random_draws_are_the_references(forward):
    reference, inputs = reference_for(f"return {forward}")
    torch.testing.assert_close(reference.run_in_float64(inputs, 5)[0].float(), reference.run(inputs, 5)[0][1])


def test_a_scaled_fp8_product_is_exact():
    inputs = "torch.randn(32, 32).to(torch.float8_e4m3fn), torch.rand(())"
    reference, (x, scale) = reference_for(
        "return torch._scaled_mm(x, x.t(), *rest, *rest, out_dtype=torch.half)", inputs
    )
    torch.testing.assert_close(reference.run_in_float64([x, scale], 0)[0], x.double() @ x.double().T * scale * scale)


def rows_of(forward, inputs="torch.rand(32, 32)"):
    reference, values = reference_for(f"return {forward}", inputs)
    return reference.run_rows_in_float64(values, [reference.run(values, 0)[0][1]], 0.125, {7}), values


def test_independent_rows_are_sliced():
    (rows, (found,)), (x, y) = rows_of("x @ rest[0]", "torch.rand(32, 32), torch.rand(32, 32)")
    assert len(rows) <= 5
    assert {0, 7, 31} <= set(rows.tolist())
    torch.testing.assert_close(found, (x.double() @ y.double())[rows], rtol=1e-14, atol=0)


@pytest.mark.parametrize(
    "forward", ["x / x.norm()", "x.cumsum(0)", "x.triu()", "x.softmax(0)", "x.sum(0)", "x.flip(0)"]
)
def test_rows_that_depend_on_each_other_are_not(forward):
    assert rows_of(forward)[0] is None
