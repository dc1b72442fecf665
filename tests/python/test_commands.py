import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import tomllib

import judge_cases
import pytest
from command_line import KERNEL, RELU, kernelwright
from verdict_cases import POSITION


def bench(*arguments):
    run = kernelwright("bench", *arguments, "--json", "--no-gpu")
    *rows, last = map(json.loads, run.stdout.splitlines())
    return run.returncode, {row["task"]: row for row in rows}, last["summary"]


def archived(verdict):
    query = "SELECT status, author, parent, text FROM attempts a JOIN sources s ON s.id = candidate WHERE a.id = ?"
    with contextlib.closing(sqlite3.connect(f"{os.environ['KERNELWRIGHT_HOME']}/archive.sqlite")) as archive:
        return archive.execute(query, [verdict["attempt"]]).fetchone()


@pytest.mark.parametrize("command", ["optimize", "compile", "judge", "repair", "diagnose", "bench", "serve", "doctor"])
def test_every_command_has_help(command):
    run = kernelwright(command, "--help")
    assert run.returncode == 0
    assert "--json" in run.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "optimize"),
        (["optimise", "relu.py"], "optimise"),
        (["optimize"], "TASK is required"),
        (["optimize", "absent.py"], "absent.py: No such file"),
        (["optimize", "."], "Is a directory"),
        (["optimize", "relu.py", "-o", "./relu.py"], "is an input of this command"),
        (["optimize", "relu.py", "-o", "."], "is a folder"),
        (["optimize", "relu.py", "--budget", "nan"], "--budget"),
        (["optimize", "relu.py", "--set", "width"], "expected NAME=VALUE"),
        (["optimize", "relu.py", "--cache", "relu.py"], "relu.py:1: expected a JSON object"),
        (["compile", "relu.py", "--chip", "z80"], "choose one of t4, a100"),
        (["compile", "relu.py", "--target", "cobol"], "unknown target 'cobol'"),
        (["judge", "relu.py", "absent.py"], "absent.py: No such file"),
        (["judge", "relu.py", "relu.py", "--rules", "lax"], "kernelbench"),
        (["judge", "relu.py", "relu.py", "--parent", "999999"], "no attempt 999999"),
        (["optimize", "relu.py", "--from-scratch"], "requires --llm"),
        (["optimize", "relu.py", "--llm", "localhost:8000", "--model", "m"], "takes a URL"),
        (["diagnose", "absent.log"], "absent.log: No such file"),
        (["serve", "--host", "0.0.0.0"], "set KERNELWRIGHT_TOKEN"),
        (["bench", "absent"], "absent: No such file"),
        (["bench", ".", "--only", "7"], "--only 7 selects no task"),
        (["bench", ".", "--candidates", "absent"], "is not a folder"),
    ],
)
def test_wrong_usage_is_explained_and_changes_nothing(task, arguments, message):
    run = kernelwright(*arguments, cwd=task.parent)
    assert run.returncode == 2
    assert message in run.stderr
    assert os.listdir(task.parent) == ["relu.py"]
    assert task.read_text() == RELU


def test_wrong_usage_is_json_when_asked():
    assert "absent.py" in json.loads(kernelwright("optimize", "absent.py", "--json").stdout)["message"]


def test_doctor_reports_the_versions():
    import torch

    run = kernelwright("doctor", "--json")
    report = json.loads(run.stdout)
    assert (run.returncode, report["ready"], report["torch"]) == (0, True, torch.__version__)


def with_triton(version, folder):
    (folder / "sitecustomize.py").write_text(f"import triton\ntriton.__version__ = {version!r}\n")
    return {**os.environ, "PYTHONPATH": f"{folder}:{os.environ['PYTHONPATH']}"}


def test_an_older_triton_is_refused(tmp_path, task):
    for command, status in ((["doctor"], 1), (["judge", task, task], 2)):
        run = kernelwright(*command, env=with_triton("3.5.1", tmp_path))
        assert run.returncode == status
        assert "needs at least PyTorch 2.11 and Triton 3.6" in run.stdout + run.stderr


def test_a_newer_triton_is_called_untested(tmp_path):
    run = kernelwright("doctor", "--no-gpu", env=with_triton("4.0.0", tmp_path))
    assert run.returncode == 0
    assert "4.0.0, which is untested" in run.stdout


def test_an_install_takes_the_frameworks_from_those_of_the_tests_on(examples):
    project = tomllib.loads((examples.parent / "pyproject.toml").read_text())
    tested = [it for it in project["dependency-groups"]["runtime"] if it.startswith(("torch", "triton"))]
    assert len(tested) == 2
    assert {it.replace("==", ">=").removesuffix(".*") for it in tested} <= set(project["project"]["dependencies"])


STANDALONE = """
import runpy, sys, torch
sys.modules["kernelwright"] = None
task, emitted = runpy.run_path(sys.argv[1]), runpy.run_path(sys.argv[2])
device = "cuda" if torch.cuda.is_available() else "cpu"
reference = task["Model"](*task["get_init_inputs"]()).to(device)
model = emitted["ModelNew"](*task["get_init_inputs"]()).to(device)
model.load_state_dict(reference.state_dict())
inputs = [x.to(device) for x in task["get_inputs"]()]
torch.testing.assert_close(model(*inputs), reference(*inputs), rtol=0.016, atol=0.002)
"""


def test_the_optimized_file_passes_and_stands_alone(examples, tmp_path):
    import torch

    task, output = examples / "residual_layer_norm.py", tmp_path / "new" / "fast.py"
    run = kernelwright("optimize", task, "-o", output, "--json", "--explain")
    result = json.loads(run.stdout)
    assert (run.returncode, result["status"], result["warnings"]) == (0, "pass", [])
    assert result["plan"]["explanation"]
    assert archived(result) == ("pass", "compiler", None, output.read_text())

    environment = {**os.environ, "PYTHONPATH": "", "TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    subprocess.run([sys.executable, "-c", STANDALONE, task, output], env=environment, check=True)


def test_a_compiled_file_is_judged_and_a_spoilt_one_fails(task, tmp_path):
    source = kernelwright("compile", task, "--chip", "a100", "--set", "width=20").stdout
    assert "@triton.jit" in source
    for name, text in {"right": RELU, "spoilt": RELU.replace("+ 1", "+ 2"), "missing": RELU}.items():
        (tmp_path / "tasks").mkdir(exist_ok=True)
        (tmp_path / "tasks" / f"{name}.py").write_text(text)
    (tmp_path / "answers").mkdir()
    for name in ("right.py", "spoilt"):
        (tmp_path / "answers" / name).write_text(source)

    options = "--set", "width=20"
    status, rows, _ = bench(tmp_path / "tasks", "--candidates", tmp_path / "answers", "-o", tmp_path / "out", *options)
    assert status == 1
    assert {name: row["status"] for name, row in rows.items()} == {
        "right": "pass",
        "spoilt": "wrong",
        "missing": "compile_error",
    }
    options += "--json", "--author", "O'Brien", "--parent", rows["right"]["attempt"]
    run = kernelwright("judge", tmp_path / "tasks" / "spoilt.py", tmp_path / "answers" / "spoilt", *options)
    assert run.returncode == 1
    assert archived(json.loads(run.stdout)) == ("wrong", "O'Brien", rows["right"]["attempt"], source)


@pytest.mark.parametrize("command", ["optimize", "compile"])
def test_a_bad_task_leaves_the_output_alone(task, tmp_path, command):
    task.write_text(RELU.replace("torch.relu(x)", "torch.relu(y)"))
    (tmp_path / "kept.py").write_text("precious")
    run = kernelwright(command, "relu.py", "-o", "kept.py", cwd=tmp_path)
    assert run.returncode == 1
    assert (run.stdout + run.stderr).count("relu.py:8: NameError: name 'y' is not defined") == 1
    assert (tmp_path / "kept.py").read_text() == "precious"


def test_eval_builds_for_inference(examples, tmp_path):
    output = tmp_path / "new.py"
    run = kernelwright("optimize", examples / "linear_batch_norm.py", "--eval", "--no-gpu", "-o", output)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "'training': False" in output.read_text()
    assert "num_batches_tracked" not in output.read_text()


def test_a_task_too_large_to_interpret_is_written_unverified(task, tmp_path):
    run = kernelwright("optimize", task, "--set", f"width={2**30}", "--no-gpu", cwd=tmp_path)
    assert run.returncode == 1
    assert "UNVERIFIED" in run.stdout
    assert "--set" in run.stdout
    assert "@triton.jit" in (tmp_path / "model_new.py").read_text()


def test_bench_goes_past_bad_tasks_reads_untidy_files_and_resumes(tmp_path):
    files = {
        "clean.py": RELU,
        "größe 'ñ'": "\ufeff" + RELU.replace("    ", "\t").replace("\n", "\r\n"),
        "bad/syntax.py": RELU.replace("(x) + 1", "(x) +"),
        "bad/no_model.py": "def get_inputs():\n    return []\n",
        "bad/raises.py": RELU.replace("[torch.randn(4, width)]", "[1 / 0]"),
        "bad/exits.py": RELU + "import os\nos._exit(1)\n",
    }
    (tmp_path / "tasks" / "bad").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "tasks" / name).write_bytes(text.encode())

    status, rows, summary = bench(tmp_path / "tasks", "-o", tmp_path / "out")
    assert (status, summary["statuses"], summary["remaining"]) == (1, {"pass": 2, "bad_task": 4}, 0)
    assert summary["against"] == {}
    assert "syntax.py:8: SyntaxError" in rows["bad/syntax"]["message"]
    assert "no_model.py:1: the task defines no class Model" in rows["bad/no_model"]["message"]
    assert "raises.py:12: ZeroDivisionError" in rows["bad/raises"]["message"]
    assert "exits.py" in rows["bad/exits"]["message"]
    clean, untidy = ((tmp_path / "out" / rows[name]["output"]).read_text() for name in ("clean", "größe 'ñ'"))
    assert "@triton.jit" in clean
    assert untidy == clean

    (tmp_path / "out").rename(tmp_path / "moved")
    (tmp_path / "tasks").rename(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "bad" / "syntax.py").write_text(RELU)
    status, resumed, summary = bench(tmp_path / "elsewhere", "-o", tmp_path / "moved", "--time-limit", 0)
    assert (status, summary["remaining"]) == (1, 1)
    assert resumed == {name: row for name, row in rows.items() if name != "bad/syntax"}


def test_diagnose_reads_a_compilers_log(examples):
    run = kernelwright("diagnose", examples.parent / "tests" / "judge" / "recorded" / "ptxas.txt", "--json")
    assert run.returncode == 0
    assert any("spill" in found["kind"] for found in json.loads(run.stdout)["diagnosis"])


def test_repair_writes_the_mended_candidate(task, tmp_path):
    (tmp_path / "broken.py").write_text(KERNEL.replace("BLOCK=256", "BLOCK=250"))
    run = kernelwright("repair", task, "broken.py", "--json", cwd=tmp_path)
    result = json.loads(run.stdout)
    assert (run.returncode, result["author"], len(result["changes"])) == (0, "repair", 1)
    assert (tmp_path / "repaired.py").read_text() == KERNEL


def test_the_tuner_times_real_kernels_once(task, tmp_path):
    cache = tmp_path / "tuning.jsonl"
    options = "--tune-in-interpreter", "--schedules", 2, "--cache", cache, "--set", "width=8192", "--redo", "all"
    _, rows, _ = bench(task, "-o", tmp_path, *options)
    assert (rows["relu"]["status"], rows["relu"]["warnings"]) == ("pass", [])
    assert {variant["plan"] for variant in rows["relu"]["variants"]} == {"the library", "fused kernels"}
    measured = cache.read_text()
    steps = [line for line in map(json.loads, measured.splitlines()) if line["kind"] == "step"]
    assert {step["rank"] for step in steps if "ms" in step} == {0, 1}

    bench(task, "-o", tmp_path, *options)
    assert cache.read_text() == measured


@pytest.mark.parametrize("position", ["at", "self.at"])
def test_the_tuners_calls_do_not_advance_a_position_past_its_table(position, tmp_path):
    forward = f"at = rest[0]\nrow = self.table.index_select(0, {position})\n{position}.add_(1)\nreturn x.sin() * row"
    text = judge_cases.task(forward, "torch.rand(10, 100), torch.zeros(1, dtype=torch.long)", POSITION)
    (path := tmp_path / "decode.py").write_text(text)
    _, rows, _ = bench(path, "-o", tmp_path / "out", "--tune-in-interpreter", "--schedules", 2)
    assert rows["decode"]["status"] == "pass"
    assert [variant["error"] for variant in rows["decode"]["variants"]] == [None, None]


def test_torch_compile_works_on_a_task_that_the_sandbox_cannot_open(task, tmp_path):
    task.write_text(f"""{RELU}
import inspect
torch.compile(Model(), backend="eager")(torch.ones(1))
assert __file__ == {str(task)!r} and "relu" in inspect.getsource(Model) and "relu" in inspect.getsource(Model.forward)
""")
    (tmp_path / "kernel.py").write_text(KERNEL)
    run = kernelwright("judge", task, tmp_path / "kernel.py")
    assert run.returncode == 0, run.stdout


@pytest.mark.gpu
def test_bench_times_the_examples_against_their_peers(examples, tmp_path):
    run = kernelwright("bench", examples, "--only", "conv,linear", "--skip", "jax/*", "--schedules", 2, "-o", tmp_path)
    assert run.returncode == 0, run.stdout
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["with_rejections"] == 0
    assert summary["against"]["compile"]["timed"] == summary["tasks"]
