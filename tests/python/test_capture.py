"""What capture says about a module's interface, and what it refuses."""

import json
import textwrap
from types import SimpleNamespace

import pytest
import torch

from kernelwright import _core
from kernelwright.capture import capture_module, capture_task
from kernelwright.capture.preamble import module_itself
from kernelwright.host.constants import number_on
from kernelwright.worker.loading.task import TaskError, load_task

HEADER = "import torch\nfrom torch import nn\n"


def capture(body, inputs="torch.randn(2, 3)", init="", header=HEADER, **spec):
    text = header + textwrap.dedent(body) + f"\ndef get_inputs(): return [{inputs}]\n"
    text += f"def get_init_inputs(): return [{init}]\n"
    return json.loads(capture_task(load_task({"name": "task.py", "text": text, **spec})))


def base_class(captured):
    names = {"torch": torch}
    exec(captured["preamble"], names)
    return names[captured["base_class"]], names


def broken_guards(captured, model, **arguments):
    names = {"self": model, "torch": torch, **arguments}
    return [g["expression"] for g in captured["guards"] if eval(g["expression"], names) != eval(g["literal"], names)]


def built_for(captured):
    return {eval(part["path"]): eval("{" + ", ".join(part["settings"]) + "}") for part in captured["built_for"]}


LAYERS = """
    import math, os
    width = 3
    sizes = [width]
    sizes.append(2 * width)
    batch = 2
    torch.manual_seed(5)

    def activate(x): return x.relu() * math.pi

    class Model(nn.Module):
        def __init__(self, depth, scale=2.0, norm=nn.BatchNorm1d):
            super().__init__()
            self.layers = nn.Sequential(*[nn.Linear(width, width) for _ in range(depth)], norm(width))
            self.head = self.make_head()
            self.scale = scale
        def make_head(self): return nn.Linear(*sizes)
        def body(self, x): return activate(self.layers(x))
        def forward(self, x): return self.head(self.body(x)) * self.scale

    if __name__ == "__main__":
        width = 9
"""
HOLDER = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = {}
        def forward(self, x): return {}
"""


def test_the_preamble_is_the_constructor_and_what_it_needs():
    captured = capture(LAYERS, "torch.randn(batch, width)", "2", overrides={"width": "5"})
    model_class, names = base_class(captured)
    model = model_class(2)
    assert model.head.weight.shape == (10, 5)
    assert not {"forward", "body"} & vars(model_class).keys()
    assert not {"activate", "batch", "math", "os", "get_inputs"} & names.keys()
    assert "manual_seed" not in captured["preamble"]
    assert len(captured["inputs"]) > 1
    for entry in captured["inputs"][1:]:
        assert list(eval(entry["expression"], {"self": model}).shape) == entry["shape"]


def test_guards_catch_other_arguments_modes_and_settings():
    captured = capture(LAYERS, init="2")
    model_class, _ = base_class(captured)
    assert broken_guards(captured, model_class(depth=2, scale=2)) == []
    assert broken_guards(captured, model_class(2, norm=torch.nn.LayerNorm)) == ["self.built_with"]
    assert "self.built_with" in broken_guards(captured, model_class(3))
    table = built_for(captured)
    assert (table[""], table["layers.2"]["training"], table["layers"]["_modules"]) == ({"scale": 2.0}, True, 3)


def test_layers_that_are_alike_share_an_entry():
    layers = torch.nn.Sequential(*[torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ELU(2)) for _ in range(4)])
    table = built_for(capture_module(layers, [torch.ones(3)]))
    assert list(table) == ["", "*", "*.0", "*.1"] and table["*.1"]["alpha"] == 2


def test_a_mode_that_does_not_matter_is_not_guarded():
    assert capture_module(torch.nn.Tanh(), [torch.ones(2)])["built_for"] == []


def test_an_inherited_constructor_is_guarded():
    captured = capture("class Model(nn.Conv1d): pass", init="2, 4, 1")
    model_class, _ = base_class(captured)
    assert broken_guards(captured, model_class(2, 4, 1)) == []
    assert "self.built_with" in broken_guards(captured, model_class(2, 4, 1, bias=False))


@pytest.mark.parametrize("holder", [dict, SimpleNamespace])
def test_tensors_inside_a_constructors_argument_may_change(holder):
    source = """
        class Model(nn.Module):
            def __init__(self, parts):
                super().__init__()
                self.bias = nn.Parameter(getattr(parts, "__dict__", parts)["bias"])
            def forward(self, x): return x + self.bias.sum()
    """
    init = f"{holder.__name__}(bias=torch.randn(3), gain=2)"
    captured = capture(source, init=init, header=HEADER + "from types import SimpleNamespace\n")
    model_class, _ = base_class(captured)
    assert broken_guards(captured, model_class(holder(bias=torch.zeros(3), gain=2))) == []
    assert broken_guards(captured, model_class(holder(bias=torch.zeros(3), gain=3))) == ["self.built_with"]


def test_nested_arguments_and_results():
    source = """
        class Model(nn.Module):
            def forward(self, pair: Missing, options, mask=None, *more, gain=-float("inf")):
                return {"sum": pair[0] + options["shift"], "rest": (pair[1] * 2, [None, "{}", pair[0]])}
    """
    header = "from __future__ import annotations\n" + HEADER
    captured = capture(source, "(torch.ones(2), 3), {'shift': torch.ones(2)}", header=header)
    assert captured["parameters"] == 'pair, options, mask=None, *more, gain=float("-inf")'
    assert [entry["expression"] for entry in captured["inputs"]] == ["pair[0]", "options['shift']"]
    assert eval(captured["result"].format(1), {"pair": [2]}) == {"sum": 1, "rest": (6, [None, "{}", 2])}
    arguments = {"pair": (0, 4), "options": {"shift": 0}, "mask": torch.ones(2), "more": (), "gain": -float("inf")}
    assert broken_guards(captured, None, **arguments) == ["pair[1]", "mask"]


def test_a_module_without_a_constructor_needs_no_guard_after_dynamo_has_patched_it():
    torch._dynamo.mutation_guard.install_generation_tagging_init()
    assert capture("class Model(nn.Module):\n    def forward(self, x): return x + 1")["guards"] == []


def test_plain_tensor_attributes_are_read_at_each_call():
    captured = capture("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = torch.tensor(2.0)
                self.tables = {"a b": [torch.randn(3)]}
            def forward(self, x): return x * self.gain.exp() + self.tables["a b"][0].diag().sum()
    """)
    expressions = [entry["expression"] for entry in captured["inputs"]]
    assert expressions == ["x", "number_on(device, self.gain)", "self.tables['a b'][0].to(device)"]


def test_a_number_is_sent_to_the_device_once_for_each_value():
    device, number = torch.device("meta"), torch.tensor(0.0)
    first = number_on(device, number)
    assert first.device == device and number_on(device, number) is first
    assert number_on(device, number.neg_()) is not first and number_on(device, number.double()).dtype == torch.float64


def test_huge_tasks_allocate_nothing():
    captured = capture("class Model(nn.Linear): pass", "torch.rand(2**20, 2**20)", "2**20, 2**20")
    assert "float32[1048576, 1048576] = contract" in _core.graph_text(json.dumps(captured))


def test_a_constructor_that_needs_values_runs_for_real():
    captured = capture("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.rate = torch.linspace(0, 1, 5).tolist()[1]
            def forward(self, x): return x * self.rate
    """)
    assert built_for(captured) == {"": {"rate": 0.25}}


def test_capture_leaves_a_live_module_unchanged():
    norm = torch.nn.BatchNorm1d(3)
    assert len(capture_module(norm, [torch.randn(4, 3)])["updates"]) == 3
    assert norm.num_batches_tracked == 0 and not norm.running_mean.any()


def test_what_forward_stores_on_the_module_is_undone_and_left_to_the_file():
    class Model(torch.nn.BatchNorm1d):
        def forward(self, x):
            self.last = self.running_mean = x.mean(0) * isinstance(self.weight, torch.nn.Parameter)
            return x + self.last

    model = Model(3)
    mean = model.running_mean
    captured = capture_module(model, [torch.randn(4, 3)])
    assert (hasattr(model, "last"), model.running_mean is mean) == (False, True)
    assert captured["assignments"] == [{"target": f"self.{name}", "value": "{1}"} for name in ("running_mean", "last")]
    assert _core.evaluate(json.dumps(captured), [[1] * 12, [0] * 3]) == [[2] * 12, [1] * 3]


def test_a_draw_that_nothing_uses_still_moves_the_generator():
    captured = capture("class Model(nn.Module):\n    def forward(self, x): return [torch.randn(3), torch.rand(3)][1]")
    assert [operator["target"] for operator in captured["operators"]] == ["aten.randn.default", "aten.rand.default"]


def test_a_module_may_answer_unknown_attributes_with_another_error():
    """As diffusers' models do, for the attributes of their configuration's dict."""
    layer = "type('Layer', (nn.Linear,), {'__getattr__': lambda it, name: {}[name] if hasattr({}, name) else %s})(3, 3)"
    captured = capture(HOLDER.format(layer % "nn.Module.__getattr__(it, name)", "self.part(x)"))
    assert [operator["target"] for operator in captured["operators"]] == ["aten.linear.default"]


@pytest.mark.parametrize(
    ("part", "expression", "updated"),
    [
        ("torch.compile(nn.Linear(3, 3))", "self.part(x)", []),
        ("torch.Size([3])", "x * self.part.numel()", []),
        ("torch.eye(2).to_sparse()", "x + 1", []),
        ("nn.utils.spectral_norm(nn.Linear(3, 3))", "self.part(x)", ["self.part.weight_u", "self.part.weight_v"]),
        ("nn.Sequential(*[nn.BatchNorm1d(3, momentum=1)] * 2)", "self.part(x)", ["mean", "var", "tracked"]),
    ],
)
def test_unusual_parts_are_captured(part, expression, updated):
    captured = capture(HOLDER.format(part, expression))
    found = [captured["inputs"][number]["expression"] for number in captured["updates"]]
    assert [name[-len(end) :] for name, end in zip(found, updated, strict=True)] == updated


@pytest.mark.parametrize(
    ("part", "expression", "message"),
    [
        ("nn.LazyLinear(3)", "self.part(x)", "self.part.weight has no shape yet"),
        pytest.param(
            "torch.jit.script(nn.Tanh())",
            "self.part(x)",
            "self.part is TorchScript",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch has dropped TorchScript"),
        ),
        ("torch.eye(2).to_sparse()", "self.part @ x", "reads self.part, which is sparse"),
    ],
)
def test_parts_that_cannot_be_captured_are_named(part, expression, message):
    with pytest.raises(TaskError, match=message):
        capture(HOLDER.format(part, expression))


def test_changes_through_data_are_followed():
    class Model(torch.nn.Linear):
        def forward(self, x):
            self.weight.data *= 2
            y = super().forward(x)
            y.data.sigmoid_()
            return y

    captured = capture_module(Model(3, 3), [torch.randn(4, 3)])
    assert len(captured["updates"]) == 1
    assert {"aten.mul.Tensor", "aten.sigmoid.default"} <= {operator["target"] for operator in captured["operators"]}


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("x = x if x.sum() > 0 else None", r"task.py:11: .*depends on a tensor's values"),
        ("self.seen.append(x)", r"reads self.seen and assigns it .* or more tensors"),
        ("x = x.no_such_method()", r"task.py:11: AttributeError"),
        ("self.state = x = self.state + x", r"reads self.state and assigns it a tensor of another shape"),
        ("self.calls += 1", r"changes self.calls"),
        ("x = x * __import__('random').random()", r"generator"),
        ("x = object()", r"returns a object"),
        ("x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))", r"torch.cond"),
        ("x.unsqueeze_(0)", r"changes the shape or strides of an argument"),
        ("self.late = nn.Linear(3, 3)", r"creates the parameter late"),
        ("self.total = x", r"assigns self.total a tensor of another shape"),
        ("self.first.add_(1)", r"memory that self.total and self.first share, and they differ in dtype"),
        ("x.data = x + 1", r"task.py:11: .*assigns a tensor's .data"),
        ("x.data = self.state.data", r"assigns a tensor's .data"),
        ("x.data = x.data.unsqueeze_(0)", r"assigns a tensor's .data"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(statement, message):
    source = f"""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.state, self.calls, self.seen = torch.zeros(3), 0, []
                self.register_buffer("total", torch.zeros(3))
                self.register_buffer("first", self.total.view(torch.int32)[0])
            def forward(self, x):
                {statement}
                return x
    """
    with pytest.raises(TaskError, match=message):
        capture(source)


def test_malformed_json_is_a_user_error():
    with pytest.raises(_core.UserError, match="malformed"):
        _core.graph_text("{}")


def test_a_module_that_no_kernel_beats_is_handed_back_as_it_is():
    text = (
        "import torch\nscale = 2\nunused = 5\n\n\ndef pick(x):\n    return x.nonzero() * scale\n\n\n"
        "class Model(torch.nn.Module):\n    def forward(self, x):\n        return pick(x)\n\n\n"
        "def get_inputs():\n    return [torch.ones(unused)]\n"
    )
    source = module_itself(load_task({"name": "task.py", "text": text, "overrides": {"scale": "3"}}))
    exec(source, names := {})
    assert names["ModelNew"]()(torch.tensor([0, 1, 1])).tolist() == [[3], [6]] and "unused" not in source
    ours = text.replace("scale = 2", "import kernelwright\nscale = kernelwright.__name__")
    assert module_itself(load_task({"name": "task.py", "text": ours})) is None
