"""Python that is run once where eager runs it any number of times, and that is handed stand-ins for values."""

import pytest
from emitted import DEVICE, Compiled
from fuzz_control import check_control
from test_groups import task

from kernelwright.capture.observing import refusal_in
from kernelwright.worker.loading.task import TaskError

INPUTS = {"x": "torch.randn(26, 6)", "n": "torch.randint(3, 9, ())"}


def assert_as_eager(body, dynamic_axes=()):
    compiled = Compiled(task(body, **INPUTS), dynamic_axes=dynamic_axes)
    result = compiled.compile({"module": "library"})
    for seed in range(3):
        assert compiled.use_inputs(compiled.task.draw_inputs(DEVICE, seed), exact=False).faults(result) == []


def in_a_loop(before, *statements):
    body = "".join(f"    {it}\n" for it in statements)
    return f"{before}\nout = torch.zeros_like(x)\nfor t in range(26):\n{body}return out"


@pytest.mark.parametrize(
    "statements",
    [
        ("h += x[t]", "out[t] = h.tanh()"),
        ("h.copy_(h.tanh() + x[t])", "out[t] = h * 1"),
        ("h[0] = x[t, 0]", "out[t] = h[:1] * 2"),
        ("own = torch.zeros(6)", "own += x[t]", "out[t] = own.tanh()"),
        ("out[t] = out.mean(0) + x[t]",),
        ("out[t] = out[: n.item()].mean(0) + x[t]",),
    ],
)
def test_a_loop_reads_what_it_has_written(statements):
    assert_as_eager(in_a_loop("h = torch.zeros(6)", *statements))


COUNTER = "class Counter:\n    n = 0\n    def tick(self):\n        {0}.n += 1\n        return {0}.n\nc = Counter()"


@pytest.mark.parametrize(
    ("before", "factor"),
    [
        ("steps = iter(range(26))", "next(steps)"),
        ("steps = (i for i in range(26))", "next(steps)"),
        ("import itertools\nsteps = enumerate(itertools.count())", "next(steps)[1]"),
        ("import itertools\nsteps = itertools.cycle([1, 2])", "next(steps)"),
        ("import collections\nsteps = collections.deque(range(26))", "steps.pop()"),
        ("steps = {'all': list(range(26))}", "steps['all'].pop()"),
        ("import random\nr = random.Random(1)", "r.random()"),
        ("import numpy\nr = numpy.random.default_rng(1)", "r.random()"),
        ("import numpy\nr = numpy.ones(1)", "numpy.multiply(r, 1.1, r).item()"),
        (COUNTER.format("self"), "c.tick()"),
        (COUNTER.format("Counter"), "c.tick()"),
        ("def make(steps):\n    return lambda: steps.pop()\ntick = make(list(range(26)))", "tick()"),
    ],
)
def test_each_iteration_has_its_side_effects(before, factor):
    assert_as_eager(in_a_loop(before, f"out[t] = x[t] * {factor}"))


def test_a_loop_changes_a_global_through_a_function():
    text = task(in_a_loop("reset()", "out[t] = x[t] * tick()"), **INPUTS)
    text += "def reset():\n    global count\n    count = 0\n"
    text += "def tick():\n    global count\n    count += 1\n    return count\n"
    compiled = Compiled(text)
    assert compiled.use_shapes(None).faults(compiled.compile({"module": "library"})) == []


SELECTED = "a = x[x[:, 0] > 0]\n"
APPENDING = "for t in range(26):\n    outs.append({})\n"
AS_EAGER = {
    "a_list_with_two_names": f"outs = []\nother = [outs]\n{APPENDING.format('x[t]')}return x * len(other[0])",
    "a_list_that_is_read": f"outs = []\n{APPENDING.format('x[t] * isinstance(outs, list)')}return torch.stack(outs)",
    "an_item_changed_later": f"outs = []\n{APPENDING.format('y := x[t] * 2')}    y += 1\nreturn torch.stack(outs)",
    "classes": SELECTED
    + "import numbers\nk = n.item()\n"
    + "tests = isinstance(a, torch.Tensor), torch.is_tensor(a), isinstance(k, numbers.Integral), type(k) is int\n"
    + "return x * all(tests) * (1 + isinstance(k, float) + hasattr(k, 'shape'))",
    "a_class_pattern": "match n.item():\n    case int(k):\n        return x * k\nreturn x",
    "is_true": "f = False\nif x.sum() > 0:\n    f = True\nreturn x * (1 + (f is True) + 2 * (f is not False))",
    "a_shadowed_builtin": "return x * (lambda len: len(x))(lambda _: 3) * (1 if x.sum() > 0 else 2)",
    "numpy_keywords": SELECTED + "return a.mean(axis=0), a.mean(0, keepdims=True), a.std(axis=0)",
    "a_named_end": "return x[torch.arange(n.item(), end=25)].sum(0)",
    "from_the_end": "k = n.item()\nreturn x.narrow(0, -k, k).sum(0)",
    "the_last_piece": "return x.split(torch.stack([n, 26 - n]).tolist())[n.item() // 9 - 1].sum(0)",
    "a_kept_axis": SELECTED + "return a.renorm(2, 1, 1.0).sum(0)",
    "a_negative_power": "return x * n.item() ** -1",
    "a_nan_in_max": "return x * max(2.5, (x[0, 0] * torch.nan).item())",
    "in_place_by_option": SELECTED + "F.relu(a, inplace=True)\ntorch.mul(a, 2, out=a)\nreturn a.sum(0)",
    "an_alias": SELECTED + "b = a.detach()\nb += 1\nreturn a.sum(0)",
    "the_same_tensor": SELECTED + "b = torch.as_tensor(a)\nb += 1\nreturn a.sum(0)",
    "a_copy": SELECTED + "b = torch.cat([a])\nb += 1\nreturn a.sum(0)",
    "a_sum_into_a_row": "y = x * 2\ny[n.item()] += x[1]\nreturn y",
    "overlapping_sums": "y = x * 2\nfor e in (n + torch.arange(15, 18)).tolist():\n    y[e - 14 : e] += 1\nreturn y",
    "growing_prefixes": "y = x * 2\nfor end in (n + torch.arange(15, 18)).tolist():\n    y[:end] = x[end]\nreturn y",
}


@pytest.mark.parametrize("name", AS_EAGER)
def test_a_stand_in_does_as_its_value_would(name):
    assert_as_eager(AS_EAGER[name])


def test_a_run_time_size_is_an_int():
    assert_as_eager("return x * 2 if isinstance(x.shape[0], int) else x", ["auto"])


@pytest.mark.parametrize("dynamic_axes", [[], ["auto"]], ids=["fixed", "dynamic"])
@pytest.mark.parametrize(
    "body",
    [
        "logs = {'a': []}\nif x.sum() > 0:\n    logs['a'].append(1)\nreturn x * len(logs['a'])",
        "log = []\nlog.append(1) if x.sum() > 0 else None\nreturn x * len(log)",
        "log = [1, 2]\nx.sum() > 0 and log.pop() > 0\nreturn x * len(log)",
        "log = []\nfor i in range(3):\n    if x[i].sum() > 0:\n        break\n    log.append(i)\nreturn x * len(log)",
        "try:\n    if x.sum() > 0:\n        x = x * 2\nexcept Exception:\n    pass\nreturn x + 1",
        "try:\n    k = float(x.numpy().sum())\nexcept Exception:\n    k = 0\nreturn x * k",
        "return x[(x[:, 0] > 1).nonzero().squeeze()].sum(0)",
        "return x * 2 ** -n.item()",
    ],
)
def test_what_no_graph_holds_is_left_for_pieces(body, dynamic_axes):
    with pytest.raises(TaskError) as raised:
        Compiled(task(body, **INPUTS), dynamic_axes=dynamic_axes)
    assert refusal_in(raised.value) is not None


@pytest.mark.parametrize(
    "body",
    [
        "torch.manual_seed(0)\nreturn torch.rand_like(x)",
        "with torch.random.fork_rng():\n    noise = torch.rand_like(x)\nreturn noise - torch.rand_like(x)",
        "return x * torch.initial_seed()",
        "return x * torch.get_rng_state()[0]",
        "return x + torch.rand(1, generator=torch.Generator(x.device))",
        "return torch.nn.utils.rnn.pack_padded_sequence(x[:3, :2], [3, 1]).data + 1",
        "return F.ctc_loss(x[:, None].log_softmax(2), n.new_ones(1, 1), [len(x)], [1])",
        "return x.to_sparse() @ x.T",
        "return torch.from_numpy(x.cpu().numpy() * 2)",
        "return torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).dequantize()",
    ],
)
def test_what_stand_ins_cannot_follow_is_left_for_pieces(body):
    with pytest.raises(TaskError) as raised:
        Compiled(task(body, **INPUTS))
    assert refusal_in(raised.value) is not None


def test_the_experts_of_a_library_stay_on_the_device():
    """Their loop can reach much of transformers, its logging too."""
    text = """
import torch, transformers as T

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 8, "num_hidden_layers": 1, "head_dim": 8}
        model = T.AutoModel.from_config(T.MixtralConfig(**sizes), experts_implementation="eager")
        self.experts = model.layers[0].mlp

    def forward(self, x):
        return self.experts(x)

def get_inputs():
    return [torch.randn(1, 20, 16)]
"""
    assert Compiled(text).compile()["library_calls"] == []


def test_random_programs():
    assert sum(map(check_control, range(300, 312))) >= 6
