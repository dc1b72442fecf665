"""What commands must leave alone, and what the first release stored."""

import contextlib
import json
import math
import os
import shutil
import sqlite3
import subprocess
from pathlib import Path

import pytest
from command_line import COMMAND, KERNEL, RELU, kernelwright
from test_datasets import command_in, pair, rows_of, write_lines

from kernelwright import _core

FIRST_RELEASE = Path(__file__).parents[1] / "first_release"


@pytest.fixture
def run(tmp_path):
    return command_in(tmp_path)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def source_files(count):
    """Rows that are split by their text, so that no task is traced."""
    return [{"file_path": f"{i}.py", "content": f"x = {i}"} for i in range(count)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_output_replaces_an_input_an_import_or_the_state(run, tmp_path):
    write_lines(tmp_path / "in.jsonl", source_files(9))
    write_lines(tmp_path / "tasks.jsonl", [pair()])
    run("dataset", "import", "in.jsonl")
    (tmp_path / "link.jsonl").symlink_to("in.jsonl")
    os.link(tmp_path / "home/archive.sqlite", tmp_path / "twin.html")
    (tmp_path / "o.test.jsonl").write_text("mine")
    (copy,) = (tmp_path / "home/imports").iterdir()
    before = contents(tmp_path)
    for arguments, cause in (
        (["dataset", "export", "corpus", "-o", "link.jsonl"], "is an imported dataset"),
        (["dataset", "export", "corpus", "-o", "o.jsonl", "--test-share", 1], "not as an export wrote it"),
        (["dataset", "export", "verl", "-o", "tasks.jsonl", "--exclude", "tasks.jsonl"], "is an input"),
        (["dataset", "export", "corpus", "-o", "home/imports"], "state folder"),
        (["dataset", "verify", "tasks.jsonl", "-o", "in.jsonl"], "is an imported dataset"),
        (["dataset", "synth", "-o", "."], "tasks.jsonl would be replaced"),
        (["dataset", "faults", "-o", "in.jsonl"], "is an imported dataset"),
        (["report", "-o", "home/archive.sqlite"], "state folder"),
        (["report", "-o", "home/tuning.jsonl"], "state folder"),
        (["report", "-o", copy], "state folder"),
        (["report", "-o", "twin.html"], "is a database"),
        (["bench", "tasks.jsonl", "-o", "home"], "state folder"),
    ):
        status, result = run(*arguments)
        assert status == 2 and cause in result["message"], arguments
    assert {path: data for path, data in contents(tmp_path).items() if path in before} == before


def test_an_export_removes_only_its_own_stale_split(run, tmp_path):
    write_lines(tmp_path / "in.jsonl", source_files(20))
    run("dataset", "import", "in.jsonl")
    export = "dataset", "export", "corpus", "-o"
    run(*export, "o.parquet", "--test-share", 0.5)
    (tmp_path / "o.test.jsonl").write_text("mine")
    (tmp_path / "o.parquet").chmod(0o640)
    assert run(*export, "o.jsonl")[0] == 0
    assert (tmp_path / "o.test.jsonl").read_text() == "mine" and (tmp_path / "o.test.parquet").exists()
    assert run(*export, "o.parquet")[0] == 0
    assert not (tmp_path / "o.test.parquet").exists()
    assert (tmp_path / "o.parquet").stat().st_mode & 0o777 == 0o640

    with (tmp_path / "o.README.md").open("a") as card:
        card.write("My licence.\n")
    assert "has been edited" in run(*export, "o.parquet")[1]["message"]


def test_an_array_of_rows_is_a_dataset(run, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(source_files(3), indent=2))
    assert run("dataset", "import", "in.json")[1]["rows"] == 3


def test_identical_files_are_imported_apart(run, tmp_path):
    for name, rows in (("a", source_files(2)), ("b", source_files(2))):
        write_lines(tmp_path / f"{name}.jsonl", rows)
        run("dataset", "import", f"{name}.jsonl")
    assert run("dataset", "export", "corpus", "-o", "o.jsonl")[1]["rows"] == 2
    write_lines(tmp_path / "b.jsonl", source_files(5)[2:])
    run("dataset", "import", "b.jsonl")
    run("dataset", "export", "corpus", "-o", "o.jsonl")
    assert lines_of(tmp_path / "o.jsonl") == source_files(5)


def test_pythons_json_and_very_wide_rows_come_back(run, tmp_path):
    rows = [pair(speedup=math.inf, wide={str(i): {} for i in range(2000)}), pair(speedup=math.nan, wide={"a": 1})]
    write_lines(tmp_path / "in.jsonl", [*rows, pair(note="\ud800")])
    assert "surrogate" in run("dataset", "import", "in.jsonl")[1]["bad_rows"][0]["reason"]
    for name in ("o.jsonl", "o.parquet"):
        run("dataset", "export", "kernelbook", "-o", name)
    assert json.dumps(lines_of(tmp_path / "o.jsonl")) == json.dumps(rows)
    assert [json.loads(row["wide"]) for row in rows_of(tmp_path / "o.parquet")] == [row["wide"] for row in rows]


@pytest.mark.parametrize("encoding", ["latin-1", "shift_jis", "cp1251"])
def test_source_is_read_in_the_encoding_that_it_declares(tmp_path, encoding):
    text = "#!/usr/bin/python\n# -*- coding: {} -*-\nname = '§\\n'\n"
    (tmp_path / "a.py").write_bytes(text.format(encoding).encode(encoding))
    assert _core.read_source(str(tmp_path / "a.py")) == text.format("utf-8")
    (tmp_path / "a.py").write_bytes(text.format("utf-8").encode(encoding))
    with pytest.raises(_core.UserError, match=r"a\.py:3: this is not UTF-8"):
        _core.read_source(str(tmp_path / "a.py"))


def test_bench_runs_share_a_folder_and_reuse_only_the_same_work(run, tmp_path):
    (tmp_path / "tasks").mkdir()
    for i in range(3):
        (tmp_path / f"tasks/{i}.py").write_text(f"def get_inputs(): {i} +")
    environment = {**os.environ, "KERNELWRIGHT_HOME": "home"}
    command = [*COMMAND, "bench", "tasks", "--no-gpu", "-j", "1"]
    both = [subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) for _ in "ab"]
    assert all("3 tasks, 3 bad_task" in process.communicate()[0] for process in both)
    results = tmp_path / "bench-results/results.jsonl"
    assert len(lines_of(results)) == 3

    def remaining(*flags):
        return run("bench", "tasks", "--time-limit", 0, *flags)[1]["summary"]["remaining"]

    model = "--llm", "http://127.0.0.1:1/v1", "--model", "m"
    assert [remaining(*flags) for flags in ((), ("--target", "cuda"), ("--chip", "a100"), model)] == [0, 3, 3, 3]

    first, *others = lines_of(results)
    first["machine"]["build"] = "another"
    write_lines(results, [first, *others])
    (tmp_path / "bench-results/kernels").mkdir()
    mine = tmp_path / f"bench-results/kernels/{first['task']}.py"
    mine.write_text("mine")
    assert "would be replaced" in run("bench", "tasks")[1]["message"]
    mine.unlink()
    run("bench", "tasks")
    assert [row["task"] for row in lines_of(results)[3:]] == [first["task"]]


def test_what_the_first_release_stored_opens_whole(run, tmp_path):
    shutil.copytree(FIRST_RELEASE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "relu.py").write_text(RELU)

    def tables():
        with contextlib.closing(sqlite3.connect(tmp_path / "home/archive.sqlite")) as archive:
            columns = "id, created, task_name, task, task_settings, candidate, verdict, author, parent, environment"
            queries = f"SELECT {columns} FROM attempts", "SELECT * FROM imports", "SELECT id, text FROM sources"
            return [archive.execute(query).fetchall() for query in queries]

    before = tables()
    assert run("dataset", "export", "kernelbook", "--from", "imports", "-o", "o.jsonl")[0] == 0
    assert lines_of(tmp_path / "o.jsonl") == [pair()]
    assert tables() == before and all(before)
    assert run("dataset", "export", "repair", "-o", "r.jsonl")[0] == 0
    assert [row["fixed_triton_code"] for row in lines_of(tmp_path / "r.jsonl")] == [KERNEL]
    assert run("corpus", "search", "relu")[1]["results"][0]["name"] == "shifted_relu"

    summary = kernelwright("bench", "relu.py", "--time-limit", 0, "--no-gpu", cwd=tmp_path).stdout
    assert "1 task, 1 pass" in summary and "by another build" in summary


def test_the_first_releases_digests_still_find_what_they_named(run, tmp_path):
    shutil.copytree(FIRST_RELEASE, tmp_path, dirs_exist_ok=True)
    (copy,) = (tmp_path / "home/imports").iterdir()
    shutil.copy(copy, tmp_path / "again.jsonl")
    run("dataset", "import", "again.jsonl")
    assert list(copy.parent.iterdir()) == [copy]
    assert run("dataset", "export", "kernelbook", "--from", "imports", "--verified", "-o", "o.jsonl")[1]["rows"] == 1

    found = run("dataset", "verify", "verified.jsonl", "--resume")[1]
    assert (found["sound"], [finding["verdict"]["attempt"] for finding in found["findings"]]) == (1, [4])
