"""Rows from a training run's attempts. Their verdicts are made up, since times need a GPU."""

import contextlib
import json
import sqlite3

import pytest
from command_line import KERNEL, RELU, WRONG
from test_datasets import command_in, pair, rows_of, write_lines

PROMPT = [{"role": "system", "content": "Be quick."}, {"role": "user", "content": f"Speed up:\n```\n{RELU}```"}]
PASS = {"status": "pass", "own_launches": 1, "rules": "strict"}


def reply(code):
    return f"Here it is.\n```python\n{code}```"


def add_attempt(folder, candidate, verdict, task=RELU, task_name="task.py", gpu=None, **columns):
    with contextlib.closing(sqlite3.connect(folder / "home/archive.sqlite")) as archive, archive:
        texts = {name: columns.pop(name) for name in ("prompt", "reasoning", "feedback") if name in columns}
        for name, text in {"task": task, "candidate": candidate, **texts}.items():
            columns[name] = archive.execute("INSERT INTO sources VALUES (NULL, '', ?)", [text]).lastrowid
        columns = {
            "task_name": task_name,
            "task_settings": "{}",
            "verdict": json.dumps({"message": "", **verdict}),
            "environment": json.dumps({"gpu": gpu}),
            "author": "model",
            "judge_edition": 2,
            **columns,
        }
        sql = f"INSERT INTO attempts ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        return archive.execute(sql, list(columns.values())).lastrowid


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One group's rollouts on one task, and a decoy with its dressing up on another."""
    folder = tmp_path_factory.mktemp("run")
    command_in(folder)("report")
    seen = {"prompt": json.dumps(PROMPT), "run": "r"}
    timed = {"device": "NVIDIA H100", "reference_ms": 1.0}
    first = add_attempt(folder, reply(WRONG), {"status": "wrong"}, feedback="One too many.", **seen)
    fast = {**PASS, **timed, "speedup": 2, "speedup_interval": [1.9, 2.1]}
    add_attempt(folder, reply(KERNEL), fast, parent=first, reasoning="Add 1.", **seen)
    slow = {**PASS, **timed, "speedup": 1, "speedup_interval": [0.9, 1.1], "coverage": 0.2}
    add_attempt(folder, reply(KERNEL + "# slow\n"), slow, **seen)
    loose = {**fast, "rules": "kernelgym", "speedup": 3, "speedup_interval": [2.9, 3.1]}
    add_attempt(folder, reply(KERNEL.replace("+ 1,", "+ 1.002,")), loose, **seen)
    add_attempt(folder, KERNEL, {**fast, "speedup": 1.5, "speedup_interval": [1.4, 1.6]}, author="compiler")

    other, library = RELU.replace("relu", "sin"), {"library_calls": ["aten.sin", "aten.add"]}
    decoy = add_attempt(folder, "class ModelNew: 1\n", {"status": "decoy", **library}, other, author="lazy")
    add_attempt(folder, "class ModelNew: 2\n", {**PASS, **library}, other, author="lazy", parent=decoy)
    exported(folder, "verl")  # traces both tasks, so that later exports need not start workers for that
    return folder


def exported(folder, *arguments):
    result = command_in(folder)("dataset", "export", *arguments, "-o", "out.parquet")[1]
    return rows_of(folder / "out.parquet") if result["rows"] else [], result["left_out"]


def test_only_strict_answers_whose_kernels_work_are_offered(folder):
    rows, left_out = exported(folder, "kernelbook")
    assert [row["triton_code"] for row in rows] == [KERNEL]
    assert left_out["it does not pass strict rules"] == left_out["its kernels do none of the library's work"] == 1
    rows, _ = exported(folder, "repair")
    assert [(row["failed_triton_attempt"], row["fixed_triton_code"]) for row in rows] == [(WRONG, KERNEL)]


def test_a_task_that_has_passed_is_not_bad_for_one_bad_run(folder, tmp_path):
    command_in(tmp_path)("report")
    with contextlib.closing(sqlite3.connect(tmp_path / "home/archive.sqlite")) as archive, archive:
        archive.execute("ATTACH ? AS traced", [str(folder / "home/archive.sqlite")])
        archive.execute("INSERT INTO graphs SELECT * FROM traced.graphs")
    add_attempt(tmp_path, KERNEL, {"status": "bad_task"})
    assert exported(tmp_path, "verl")[0] == []
    add_attempt(tmp_path, KERNEL, PASS)
    add_attempt(tmp_path, KERNEL, {"status": "bad_task"})
    assert len(exported(tmp_path, "verl")[0]) == 1


def test_a_module_that_the_first_release_archived_unasked_is_shown_nowhere(tmp_path):
    run = command_in(tmp_path)
    run("report")
    add_attempt(tmp_path, KERNEL, PASS, RELU + "from kernelwright.stand_in import loads\n", judge_edition=1)
    assert (run("report")[1]["attempts"], exported(tmp_path, "archive")[0]) == (0, [])


def test_a_conversation_is_what_the_model_saw(folder):
    (row,) = [row for row in exported(folder, "chat", "--conversations", "--run", "r")[0] if len(row["messages"]) > 3]
    assert row["messages"] == [
        *PROMPT,
        {"role": "assistant", "content": reply(WRONG)},
        {"role": "user", "content": "One too many."},
        {"role": "assistant", "content": "<think>\nAdd 1.\n</think>\n\n" + reply(KERNEL)},
    ]


def test_preferences_pair_answers_to_one_prompt(folder):
    rows, _ = exported(folder, "preference")
    assert all(row["prompt"] == PROMPT and row["chosen"][0]["content"].endswith(reply(KERNEL)) for row in rows)
    assert [(row["reason"], row["rejected"][0]["content"]) for row in rows] == [
        ("wrong", reply(WRONG)),
        ("slower", reply(KERNEL + "# slow\n")),
    ]


def test_tasks_carry_their_pass_rates_and_room(folder):
    ((row,), _) = exported(folder, "verl", "--pass-rate", "0.6-0.9")
    info = row["extra_info"]
    assert info["pass_rates"] == [{"author": "model", "run": "r", "attempts": 4, "passes": 3}]
    assert (info["pass_rate"], info["compiler_speedup"], info["difficulty_level"]) == (0.75, 1.5, "L1")
    assert info["roofline_speedup"] == pytest.approx(1e-3 / (2 * 4 * 48 * 4 / 3.35e12), rel=0.15)
    assert exported(folder, "verl", "--pass-rate", "0.6-0.9", "--author", "lazy")[0] == []
    assert len(exported(folder, "archive", "--author", "model", "--min-coverage", 0.5)[0]) == 1


LAYER = """import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = torch.nn.Parameter(torch.randn(5, 8)), torch.nn.Parameter(torch.randn(5))

    def forward(self, x):
        return {}


def get_inputs():
    return [torch.randn(4, 8)]
"""


def test_near_duplicates_are_excluded_and_removed(tmp_path):
    near = [
        "F.silu(F.linear(x, self.w, self.b)) * 3",
        "1 - F.silu(torch.einsum('bi,oi->bo', x, self.w)) / 7",
        "(lambda y: torch.sigmoid(y) * y)(x @ self.w.T + self.b)",
        "torch.tanh(F.silu(F.linear(x, self.w)))",
    ]
    others = ["F.relu(F.linear(x, self.w, self.b)) * 3", "F.silu(F.linear(x, self.w)).softmax(1)"]
    write_lines(tmp_path / "in.jsonl", [pair(LAYER.format(code)) for code in near + others])
    (tmp_path / "held_out.py").write_text(LAYER.format(near[0]))
    command_in(tmp_path)("dataset", "import", "in.jsonl")
    for flags, kept in ((["--exclude", "held_out.py"], others), (["--dedupe"], near[:1] + others)):
        assert [row["python_code"] for row in exported(tmp_path, "kernelbook", *flags)[0]] == [*map(LAYER.format, kept)]
