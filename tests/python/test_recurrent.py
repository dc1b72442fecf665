"""Recurrent layers, each of which runs all its time steps in one launch."""

import json

import pytest
import torch
from command_line import kernelwright as run
from emitted import DEVICE, Compiled
from operator_cases import normal, task_text

from kernelwright import _core, live_module

CELLS = {"lstm": "nn.LSTM(", "gru": "nn.GRU(", "tanh": "nn.RNN(", "relu": "nn.RNN(nonlinearity='relu', "}


def layer(cell, x, units, options="", call="self.rnn(x)", dtype="float32", states=None, **capture):
    built = f"self.rnn = {CELLS[cell]}input_size={x[-1]}, hidden_size={units}, dtype=torch.{dtype}, {options})"
    inputs = {name: f"{text}.to(torch.{dtype})" for name, text in normal(x=x, **(states or {})).items()}
    return Compiled(task_text(inputs, [call], [built]), **capture).use_shapes(None)


def loop_schedules(compilation):
    """Of the step that loops over time: no other sums in tiles of one row."""
    (found,) = [step for step in compilation["schedules"].items() if any("x1 k=" in name for name in step[1])]
    return found


def loop_kernels(compilation):
    return "".join(part for part in compilation["source"].split("@triton.jit") if "next_hidden" in part)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("batch", "units"), [(3, 5), (17, 20), (2, 130)])
def test_every_schedule_follows_eager(cell, batch, units):
    states = {"h": (2, batch, units), "c": (2, batch, units)}
    call = "self.rnn(x, (h, c))" if cell == "lstm" else "self.rnn(x, h)"
    compiled = layer(cell, (3, batch, 6), units, "bidirectional=True", call, states=states)
    key, schedules = loop_schedules(compiled.compile())
    assert schedules
    for schedule in schedules:
        compilation = compiled.compile({}, {key: schedule})
        assert (compilation["library_calls"], compiled.faults(compilation)) == ([], []), schedule


@pytest.mark.parametrize(
    ("cell", "x", "units", "options", "dtype"),
    [
        ("lstm", (2, 4, 6), 8, "num_layers=3, batch_first=True, bidirectional=True", "float32"),
        ("gru", (4, 6), 1, "num_layers=2, bias=False", "float32"),
        ("lstm", (1, 1, 1), 70, "bias=False", "float64"),
        ("gru", (1, 2, 4), 3, "bidirectional=True", "float64"),
        ("tanh", (2, 1, 4), 520, "", "float32"),
        ("gru", (4, 17, 8), 24, "num_layers=2", "float16"),
        ("lstm", (4, 2, 8), 24, "num_layers=2", "bfloat16"),
    ],
)
def test_options_and_dtypes(cell, x, units, options, dtype):
    compiled = layer(cell, x, units, options, dtype=dtype)
    compilation = compiled.compile()
    assert (compilation["library_calls"], compiled.faults(compilation)) == ([], [])


@pytest.mark.parametrize(
    ("cell", "batch", "units", "dtype"),
    [
        ("lstm", 3, 37, "float32"),
        ("gru", 2, 5, "bfloat16"),
        *(pytest.param(cell, 33, 250, "float32", marks=pytest.mark.gpu) for cell in CELLS),
    ],
)
def test_the_template_follows_eager(cell, batch, units, dtype):
    states = {"h": (2, batch, units), "c": (2, batch, units)}
    call = "self.rnn(x, (h, c))" if cell == "lstm" else "self.rnn(x, h)"
    compiled = layer(cell, (5, batch, 6), units, "bidirectional=True", call, dtype, states)
    steps = compiled.compile({"rnn": "direct"}, target="fastest")["schedules"]
    ((key, names),) = [
        (key, [n for n in names if n.startswith("cuda rows")])
        for key, names in steps.items()
        if any("cuda rows" in n for n in names)
    ]
    for name in {names[0], names[-1]}:
        compilation = compiled.compile({"rnn": "direct"}, {key: name}, target="fastest")
        assert "recurrence.cuh" in compilation["source"]
        assert compiled.faults(compilation) == [], name


@pytest.mark.parametrize(("cell", "batch", "units"), [("lstm", 64, 256), ("gru", 10, 256), ("tanh", 10, 512)])
def test_the_template_holds_its_weights_without_spills(cell, batch, units):
    source = layer(cell, (2, batch, 4), units).compile(target="cuda")["source"]
    (kernel,) = [it for it in vars(live_module.load(source)).values() if "recurrence.cuh" in getattr(it, "source", "")]
    assert "0 bytes stack frame, 0 bytes spill stores" in kernel.compile()[1]


def test_a_stack_shares_one_loop_whatever_its_length():
    stacked = {"options": "num_layers=4", "call": "self.rnn(x, h)", "states": {"h": (4, 2, 8)}}
    sources = [layer("tanh", (steps, 2, 8), 8, **stacked).compile()["source"] for steps in (70, 700)]
    assert [source.count("next_hidden =") for source in sources] == [1, 1]
    assert sources[0].count("@triton.jit") == sources[1].count("@triton.jit")


def test_a_state_is_read_back_only_after_a_barrier():
    """The interpreter runs a program's threads in step, so no result shows this."""
    on_chip, through_memory = (loop_kernels(layer("gru", (3, 2, 4), units).compile()) for units in (16, 256))
    assert "stored" not in on_chip
    assert through_memory.partition("\n\n\n")[0].endswith("\n        tl.debug_barrier()")


def test_an_infinite_state_saturates_as_in_eager():
    compiled = layer("tanh", (3, 2, 4), 5, call="self.rnn(x, h)", states={"h": (1, 2, 5)})
    x, h = compiled.inputs
    h[0, 0, 0] = torch.inf
    assert compiled.use_inputs([x, h]).faults(compiled.compile()) == []
    assert compiled.eager[0].isfinite().all()


@pytest.mark.parametrize(("units", "frozen"), [(6, False), (130, True)])
def test_any_batch_and_length(units, frozen):
    compiled = layer("lstm", (3, 2, 4), units, "bidirectional=True", dynamic_axes=["auto"], frozen=frozen)
    compilation = compiled.compile()
    assert compilation["library_calls"] == []
    for shape in [(1, 1, 4), (2, 5, 4)]:
        assert compiled.use_shapes([shape]).faults(compilation) == []


@pytest.mark.parametrize("options", ["proj_size=3", "num_layers=2, dropout=0.5"])
def test_projections_and_dropout_stay_in_the_library(options):
    compiled = layer("lstm", (3, 2, 4), 5, options)
    compilation = compiled.compile()
    assert (compilation["library_calls"], compiled.faults(compilation)) == (["aten.lstm.input"], [])


def test_large_layers_and_other_chips_stay_in_the_library():
    large = layer("gru", (2, 2, 4), 1024, call="self.rnn(x, h)", states={"h": (1, 2, 1024)}).compile()
    assert (large["decisions"]["rnn.steps"], large["library_calls"]) == (["library", "looped"], ["aten.gru.input"])
    assert layer("gru", (2, 2, 4), 8).compile(chip=_core.Chip("910b1"), target="ascend")["library_calls"]


def test_the_judge_passes_a_long_sequence(tmp_path):
    text = task_text(normal(x=(60, 2, 8)), ["self.rnn(x)"], ["self.rnn = nn.LSTM(8, 16)"])
    (tmp_path / "task.py").write_text(text)
    result = json.loads(run("optimize", tmp_path / "task.py", "-o", tmp_path / "a.py", "--json").stdout)
    assert result["status"] == "pass"
    if DEVICE == "cpu":
        assert (result["warnings"], result["library_calls"]) == ([], [])
