"""Lowerings and rewrites, run by the graph evaluator, against PyTorch."""

import json
import re

import pytest
import torch
from operator_cases import GROUPS, lines, normal, task_text
from torch.utils._pytree import tree_leaves

from kernelwright import _core
from kernelwright.capture import capture_task
from kernelwright.host.constants import constant
from kernelwright.worker.loading.task import load_task

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2}


def evaluate(task, capture):
    """The graph's outputs in float64, and the model and inputs that they came from, and those that are overwritten."""
    model, inputs = task.build_model(), task.draw_inputs()
    described = json.loads(capture)
    names = dict(zip(described["parameters"].split(", "), inputs, strict=True), self=model, device="cpu", torch=torch)
    tensors = [eval(entry["expression"], {**names, "constant": constant}) for entry in described["inputs"]]
    flat = [(tensor.long() if tensor.dtype == torch.bool else tensor).flatten().tolist() for tensor in tensors]
    types = described["inputs"] + [result for operator in described["operators"] for result in operator["results"]]
    outputs = [
        torch.tensor(values, dtype=torch.float64).view(types[number]["shape"])
        for values, number in zip(_core.evaluate(capture, flat), described["outputs"], strict=True)
    ]
    return outputs, model, inputs, [tensors[position] for position in described["updates"]]


def check(inputs, expressions, constructor=()):
    # A view of an input would be left to the host, and a result with other strides be stored in their order.
    copies = [
        f"torch.utils._pytree.tree_map(lambda it: it.clone(memory_format=torch.contiguous_format), ({it}))"
        for it in expressions
    ]
    task = load_task({"name": "cases.py", "text": task_text(inputs, copies, constructor)})
    capture = capture_task(task)
    outputs, model, arguments, updated = evaluate(task, capture)
    with torch.no_grad():
        results = model(*arguments)
    expected = [(text, leaf) for text, result in zip(expressions, results, strict=True) for leaf in tree_leaves(result)]
    faults = []
    for (text, want), got in zip(expected + [("an update", tensor) for tensor in updated], outputs, strict=True):
        tolerance = TOLERANCES.get(want.dtype, 2e-5) if want.is_floating_point() else 0
        wrong = ~torch.isclose(got, want.double(), tolerance, tolerance, equal_nan=True)
        if wrong.any():
            faults.append(f"{text}: {got[wrong][:4].tolist()} instead of {want[wrong][:4].tolist()}")
    assert not faults, "\n".join(faults)
    return _core.graph_text(capture)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("group", GROUPS)
def test_operators_match_pytorch(group):
    check(*GROUPS[group])


def test_every_whole_operator_exists():
    assert _core.whole_operators()
    for target in _core.whole_operators():
        namespace, name, overload = target.split(".")
        assert overload in getattr(getattr(torch.ops, namespace), name).overloads(), target


def test_running_statistics_and_overwritten_inputs_are_updated():
    layers = [
        "self.batch = nn.BatchNorm1d(3, momentum=0.3)",
        "self.instance = nn.InstanceNorm1d(3, 0.1, 0.2, True, True)",
    ]
    check(normal(x=(4, 3, 5), y=(3,)), ["self.batch(self.batch(x) + 1)", "self.instance(x)", "y.mul_(2) + 1"], layers)


def shapes_of(kind, graph):
    return [json.loads(shape) for shape in re.findall(rf"(\[[\d, ]*\]) = {kind}", graph)]


@pytest.mark.parametrize(
    ("expression", "contraction"),
    [
        ("(F.linear(a, m, m[:, 0]) / 2 - m[:, 1]).mean(1)", [200, 1]),
        ("F.avg_pool1d(F.linear(a * 2, m)[:, None], 8)", [200, 8]),
        ("F.conv2d(x, w, w[:, 0, 0, 0], padding=1).mean((2, 3))", [4, 16, 1, 1]),
        ("F.avg_pool2d(F.conv2d(x, w) * w[0, 0, 0, 0], 4)", [4, 16, 6, 6]),
        ("F.conv_transpose2d(x, w.transpose(0, 1), None, 2, 1).sum(2)", [4, 16, 1, 51]),
        ("F.avg_pool2d(F.conv_transpose2d(x, w.transpose(0, 1), None, 2, 1), 2)", [4, 16, 25, 25]),
    ],
)
def test_sums_pass_through_contractions(expression, contraction):
    graph = check(normal(a=(200, 16), m=(64, 16), x=(4, 2, 26, 26), w=(16, 2, 3, 3)), [expression])
    assert shapes_of("contract", graph) == [contraction]


def test_a_contraction_that_is_needed_whole_is_computed_once():
    graph = check(normal(a=(24, 16), m=(16, 64)), ["a @ m - (a @ m).mean(1, keepdim=True)"])
    assert shapes_of("contract", graph) == [[24, 64]]


def test_a_max_pool_goes_ahead_of_a_norm_whose_weights_have_both_signs():
    inputs = {**normal(x=(2, 4, 6, 6)), "w": "torch.tensor([1.5, -2.0, 0.0, -0.5])"}
    graph = check(inputs, ["F.max_pool2d(F.leaky_relu(F.group_norm(x, 2, w, w) * -2).tanh(), 2)"])
    assert shapes_of("tanh", graph) == shapes_of("sub", graph) == [[2, 4, 3, 3]]


def test_an_offset_that_cancels_stays_ahead_of_its_sum():
    check({"x": "torch.randn(64) + 1e6"}, ["(x - 1e6).mean()"])


def test_mish_is_recognized_only_with_its_own_settings():
    alike = "F.softplus(x).tanh() * x; y * torch.tanh(torch.log(1 + y.exp())); x * F.softplus(y).tanh()"
    cases = lines(alike + "; x * F.softplus(x, 2).tanh(); x * F.softplus(x, 1, 0.5).tanh()")
    assert len(shapes_of("mish", check(normal(x=(9,), y=(9,)), cases))) == 2


def test_adjacent_pools_merge():
    graph = check(normal(x=(1, 2, 9, 17)), ["F.avg_pool2d(F.avg_pool2d(x, 2), 2)", "F.max_pool2d(x, 2).amax((2, 3))"])
    assert len(shapes_of("reduce", graph)) == 2


@pytest.mark.parametrize("layer", ["nn.LSTM(", "nn.GRU(", "nn.RNN(", "nn.RNN(nonlinearity='relu', "])
def test_a_recurrent_layer_is_one_node(layer):
    built = f"self.rnn = {layer}input_size=3, hidden_size=4, num_layers=2, bidirectional=True, batch_first=True)"
    assert check(normal(x=(2, 5, 3)), ["self.rnn(x)"], [built]).count("= recur ") == 2
