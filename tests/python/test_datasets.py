import datetime
import decimal
import json
import os
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from command_line import KERNEL, RELU, WRONG, kernelwright


def command_in(folder):
    """Runs a command with a state folder of its own, and gives its exit status and JSON."""

    def run(*arguments):
        done = kernelwright(
            *arguments, "--json", "--no-gpu", cwd=folder, env={**os.environ, "KERNELWRIGHT_HOME": "home"}
        )
        return done.returncode, json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.fixture
def run(tmp_path):
    return command_in(tmp_path)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def rows_of(path):
    return pq.read_table(path).to_pylist()


def pair(task=RELU, kernel=KERNEL, **more):
    return {"entry_point": "Model", "python_code": task, "triton_code": kernel, **more}


def test_unknown_columns_of_any_type_survive_and_bad_rows_are_named(run, tmp_path):
    table = pa.table(
        {
            "python_code": pa.array([RELU.encode(), None, b"\xff", RELU.encode()]).view(pa.string()),
            "triton_code": pa.array([KERNEL] * 4, pa.large_string()),
            "small": pa.array([1, 2, 3, None], pa.int8()),
            "huge": pa.array([2**64 - 1] * 4, pa.uint64()),
            "score": pa.array([float("inf"), 0, 0, 0.1], pa.float32()),
            "blob": [b"\0\xff"] * 4,
            "when": pa.array([1, 2, 3, 4], pa.timestamp("ns", "UTC")),
            "nested": [{"day": datetime.date(2020, 1, 2), "cost": [decimal.Decimal("1.50")]}] * 4,
            "tags": pa.array([[(1, "größe")]] * 4, pa.map_(pa.int32(), pa.string())),
            "kind": pa.array(["a"] * 4).dictionary_encode(),
        }
    )
    pq.write_table(table, tmp_path / "données")
    status, result = run("dataset", "import", "données")
    assert (status, result["rows"], [bad["row"] for bad in result["bad_rows"]]) == (0, 2, [2, 3])
    (tmp_path / "données").unlink()
    assert run("dataset", "export", "kernelbook", "-o", "out.parquet")[0] == 0
    assert pq.read_table(tmp_path / "out.parquet").equals(table.take([0, 3]))
    assert "not verified" in (tmp_path / "out.README.md").read_text()


def test_json_lines_as_people_save_them(run, tmp_path):
    rows = [pair(extra={"a": 1}, mixed=1), pair(extra={"b": [0.5]}, mixed="x")]
    lines = ["{broken", json.dumps(rows[0]), "", "[1]", '{"python_code": 3}', "[" * 100_000, json.dumps(rows[1])]
    (tmp_path / "in.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert [bad["row"] for bad in run("dataset", "import", "in.txt")[1]["bad_rows"]] == [1, 4, 5, 6]
    run("dataset", "export", "kernelbook", "-o", "out.jsonl")
    assert [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()] == rows
    run("dataset", "export", "kernelbook", "-o", "out.parquet")
    assert [(row["extra"], row["mixed"]) for row in rows_of(tmp_path / "out.parquet")] == [
        ({"a": 1, "b": None}, "1"),
        ({"a": None, "b": [0.5]}, "x"),
    ]


def test_what_is_refused_changes_nothing(run, tmp_path):
    write_lines(tmp_path / "other.jsonl", [{"question": "?"}])
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 and no more")
    (tmp_path / "README.md").write_text("mine")
    for arguments, cause in (
        (["import", "other.jsonl"], "the columns are question"),
        (["import", "cut.parquet"], "cannot read cut.parquet"),
        (["export", "chat", "-o", "."], "would replace"),
        (["faults", "--kinds", "gremlin"], "unknown kind"),
    ):
        status, result = run("dataset", *arguments)
        assert status == 2 and cause in result["message"]
    assert run("dataset", "export", "chat", "-o", "none.parquet")[0] == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["README.md", "cut.parquet", "home", "other.jsonl"]


def test_verify_finds_false_labels_and_export_goes_by_graph(run, tmp_path):
    reworded = RELU.replace("return torch.relu(x) + 1", "unused = x.exp()\n        return x.clone().relu_() + 1")
    rows = [
        pair(repo_name="a/b", licenses=["MIT"]),
        pair(kernel=WRONG),
        pair(reworded),
        pair(RELU.replace("48", "50")),
        pair("import no_such_package"),
        pair(RELU.replace("+ 1", "* 0"), None),
        pair(RELU.replace("relu(x) + 1", "sin(x) - 1"), None),
    ]
    write_lines(tmp_path / "in.jsonl", rows)
    status, result = run("dataset", "verify", "in.jsonl", "-o", "sound.jsonl")
    found = [(it["row"], it["finding"]) for it in result["findings"]]
    assert (status, found) == (1, [(2, "false"), (5, "unverifiable"), (6, "bad_task")])
    sound = [json.loads(line) for line in (tmp_path / "sound.jsonl").read_text().splitlines()]
    assert sound == [rows[i] for i in (0, 2, 3, 6)]

    # The tasks' graphs are traced here, and kept for the exports that follow.
    (tmp_path / "benchmark.py").write_text(RELU.replace("4, width", "2, 3, 7"))
    assert (
        run("dataset", "export", "verl", "--target", "ascend", "--exclude", "benchmark.py", "-o", "v.parquet")[0] == 0
    )
    (row,) = rows_of(tmp_path / "v.parquet")
    assert "import torch_npu" in row["reward_model"]["ground_truth"] and "- 1" in row["reward_model"]["ground_truth"]
    assert "unified buffer" in row["prompt"][0]["content"]
    assert (row["extra_info"]["ops"], row["extra_info"]["difficulty_level"]) == ('["torch.sin"]', "L1")

    result = run("dataset", "export", "kernelbook", "--test-share", 0.5, "-o", "pairs")[1]
    assert (list(result["splits"].values()), result["left_out"]["a duplicate"]) == ([2], 1)
    assert ["return [[], {}]" in row["python_code"] for row in rows_of(tmp_path / result["files"][0])] == [True] * 2
    assert run("dataset", "export", "chat", "--min-speedup", 0, "-o", "fast.parquet")[0] == 1

    run("dataset", "export", "archive", "--status", "pass,wrong", "-o", "attempts")
    loaded = load_with_hugging_face(tmp_path / "attempts", tmp_path)["level_1"]
    assert (len(loaded.column_names), sorted(loaded["Correct"])) == (46, [False, True, True])
    assert {(row["Pallas_Runtime"], row["Correct"], row["fast_1"]) for row in loaded} == {
        (None, True, None),
        (None, False, False),
    }

    run("dataset", "import", "in.jsonl")
    result = run("dataset", "export", "kernelbook", "--from", "imports", "--verified", "--dedupe", "-o", "k.jsonl")[1]
    assert result["left_out"] == {"found false by verify": 2, "not verified": 1, "a duplicate": 2}


def load_with_hugging_face(folder, scratch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(scratch / "hub"))
        import datasets

        return datasets.load_dataset(str(folder))


def test_synthesised_tasks_follow_the_seed_and_become_pairs(run, tmp_path):
    listed = run("dataset", "synth", "--count", 3, "--seed", 1, "-o", "tasks")[1]["tasks"]
    assert len(listed) == 3
    run("dataset", "synth", "--count", 2, "--seed", 1, "-j", 1, "--small", "-o", "tasks.parquet")
    for task, row in zip(listed[:2], rows_of(tmp_path / "tasks.parquet"), strict=True):
        real = shrunk = (tmp_path / "tasks" / f"{task['task']}.py").read_text()
        for name, size in task["small_sizes"].items():
            shrunk = re.sub(rf"(?m)^{name} = \d+$", f"{name} = {size}", shrunk)
        assert row["reward_model"]["ground_truth"] == shrunk != real
        assert (json.loads(row["extra_info"]["ops"]), row["extra_info"]["num_ops"]) == (task["ops"], task["num_ops"])
    assert run("bench", "tasks.parquet", "--only", 2)[0] == 0
    run("dataset", "export", "chat", "-o", "chat.parquet")
    (row,) = rows_of(tmp_path / "chat.parquet")
    assert [message["role"] for message in row["messages"]] == ["system", "user", "assistant"]
    assert "@triton.jit" in row["messages"][2]["content"]
    assert "synthesised by a rule" in (tmp_path / "chat.README.md").read_text()


def test_faults_show_again_and_their_fixes_pass(run, tmp_path):
    kinds = "stride,odd_warps,bank_conflict"
    status, result = run("dataset", "faults", "--only", "rope", "--kinds", kinds, "--chip", "b200", "--blocks", 32)
    assert (status, [it["kind"] for it in result["dropped"]]) == (0, ["bank_conflict"])
    rows = rows_of(tmp_path / "faults.parquet")
    assert [row["execution_error_log"].split(":")[0] for row in rows] == ["wrong", "runtime_error"]
    assert rows[1]["compiler_exception_class"] == "warps_not_power_of_two"
    assert rows[1]["expert_root_cause_analysis"].startswith("[Written by a rule]")

    run("dataset", "export", "chat", "--conversations", "-o", "chat.parquet")
    assert [len(row["messages"]) for row in rows_of(tmp_path / "chat.parquet")] == [3, 5, 5]

    write_lines(tmp_path / "again.jsonl", [*rows, {**rows[1], "compiler_exception_class": "OutOfResources"}])
    assert [(it["row"], it["finding"]) for it in run("dataset", "verify", "again.jsonl")[1]["findings"]] == [
        (3, "false")
    ]


def test_faults_go_into_a_users_own_kernel_once(run, tmp_path):
    (tmp_path / "relu.py").write_text(RELU)
    (tmp_path / "mine.py").write_text(KERNEL)
    run("judge", "relu.py", "mine.py", "--author", "me")
    for _ in range(2):
        result = run("dataset", "faults", "--archive", "--author", "me", "--kinds", "wrong_sign,odd_block")[1]
        assert result["diagnoses"] == {"range_not_power_of_two": 1, "wrong_sign": 1}
    assert [row["fixed_triton_code"] for row in rows_of(tmp_path / "faults.parquet")] == [KERNEL] * 2
    assert run("dataset", "export", "archive", "-o", "all.jsonl")[1]["rows"] == 3


def test_one_command_builds_every_format_and_resumes(run, tmp_path):
    options = "dataset", "build", "--count", 1, "--seed", 3, "--faults", 1, "--test-share", 0, "--min-room", 0
    status, first = run(*options)
    assert (status, first["small"], first["median_speedup"]) == (0, True, None)
    rows = {name: written["rows"] for name, written in first["datasets"].items()}
    assert rows == {
        **dict.fromkeys(("chat", "kernelbook", "verl", "repair", "preference"), 1),
        "conversations": 2,
        "archive": 2,
    }
    (row,) = rows_of(tmp_path / first["datasets"]["kernelbook"]["files"][0])
    assert not re.search("raise |Kernelwright", row["triton_code"]) and "batch = x.shape[0]" in row["triton_code"]
    assert run("dataset", "verify", first["datasets"]["repair"]["files"][0])[1]["sound"] == 1

    ledger = (tmp_path / "dataset/built.jsonl").read_text()
    assert run(*options)[1] == first
    status, stopped = run(*options[:3], 2, *options[4:], "--time-limit", 0)
    assert (status, stopped["remaining"], (tmp_path / "dataset/built.jsonl").read_text()) == (1, 1, ledger)
    assert "--seed 3" in run("dataset", "build", "--seed", 4)[1]["message"]


NETWORK = """from torch import nn

from .parts import widened


class Block(nn.Module):
    def __init__(self, config, kernel_size: int):
        super().__init__()
        self.conv = nn.Conv1d(config.width, widened(config.width), kernel_size)

    def forward(self, x):
        return self.conv(x)


class Broken(nn.Module):
    def forward(self, x):
        raise ValueError("never")


class Head(nn.Linear):
    def __init__(self, grow):
        super().__init__(1024, grow(5))


def classifier():
    return nn.Sequential(nn.Conv1d(3, 6, 1), Head(widened))
"""


def test_the_corpus_finds_kernels_tasks_and_the_licence(run, tmp_path):
    files = {
        ".git/config": '[remote "origin"]\n\turl = https://me:token@example.org/a/b.git\n',
        "LICENSE": "Apache License\nVersion 2.0",
        "nets/__init__.py": "",
        "nets/parts.py": "def widened(n):\n    return 2 * n\n",
        "nets/network.py": NETWORK,
        "nets/activation.py": KERNEL,
        "nets/norm.cu": "__global__ void LayerNormForward(float* x) { x[0] = 0; /* relu */ }\n",
    }
    for name, text in files.items():
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_text(text)
    (tmp_path / "tree/nets/outside.py").symlink_to(__file__)
    run("corpus", "add", "tree/nets", "--kernels-only")
    result = run("corpus", "add", "tree/nets", "-o", "tasks")[1]
    (origin,) = result["repositories"]
    assert (origin["link"], origin["licences"]) == ("https://example.org/a/b", ["Apache-2.0"])
    assert (result["files"], result["kernels"]) == (5, {"cuda": 1, "triton": 1})
    faults = {module["name"]: module["fault"] for module in result["modules"]}
    assert faults["Block"] is None and "never" in faults["Broken"]
    assert "def widened" in (tmp_path / "tasks/nets/network/Block.py").read_text()
    head = (tmp_path / "tasks/nets/network/Head.py").read_text()
    assert "[torch.rand([batch_size, 6, 1024])]" in head and "[[widened], {}]" in head and "def widened" in head

    def search(words):
        return [hit["name"] for hit in run("corpus", "search", words)[1]["results"]]

    assert search('relu" NEAR(*') == ["shifted_relu", "LayerNormForward"]
    assert search("layernorm") == ["LayerNormForward"]

    run("dataset", "export", "corpus", "--target", "cuda", "-o", "files.parquet")
    content = files["nets/norm.cu"]
    assert rows_of(tmp_path / "files.parquet") == [
        {
            "repo": "a/b",
            "file_path": "nets/norm.cu",
            "extension": ".cu",
            "content": content,
            "num_lines": 2,
            "size_bytes": len(content),
        }
    ]
