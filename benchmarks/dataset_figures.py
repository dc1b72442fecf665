"""Measures the figures of datasets and the corpus in docs/performance.md, each in a state folder of its own.

PYTHONPATH=python .venv/bin/python benchmarks/dataset_figures.py FOLDER import drkernel.parquet
PYTHONPATH=python .venv/bin/python benchmarks/dataset_figures.py FOLDER synth|wide|faults|corpus
"""

import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path

LARGE_ROWS = 72_000


def run(*arguments):
    """Prints what the command took, and gives its last JSON object."""
    start = time.monotonic()
    command = [sys.executable, "-m", "kernelwright", *map(str, arguments), "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "KERNELWRIGHT_HOME": "home"})
    result = json.loads(process.stdout.read().splitlines()[-1])
    usage = os.wait4(process.pid, 0)[2]
    print(
        f"{' '.join(command[3:-1])}: {time.monotonic() - start:.1f} s; without its workers, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of processor time and {usage.ru_maxrss / 1024:.0f} MiB"
    )
    return result


def repeat(sample):
    """One row group, without dictionaries, which would hold each repeated row once."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.read_table(sample)
    large = pa.concat_tables([table] * (LARGE_ROWS // len(table)))
    pq.write_table(large, "large.parquet", use_dictionary=False)
    print(f"large.parquet has {large.nbytes / 1e9:.2f} GB of values")


def measure_import(sample):
    # In a process of its own: a child's peak memory starts from its parent's.
    subprocess.run([sys.executable, __file__, ".", "repeat", sample], check=True)
    print(run("dataset", "import", "large.parquet"))
    run("dataset", "import", sample)
    run("dataset", "export", "verl", "--from", sample, "-o", "again.parquet")
    import pyarrow.parquet as pq

    print("the same table:", pq.read_table(sample).equals(pq.read_table("again.parquet")))


def measure_synth():
    for folder in ("tasks", "again"):
        print(run("dataset", "synth", "--count", 100, "--seed", 1, "--small", "-o", folder)["operators"], "operators")
    first, second = ({path.name: path.read_text() for path in Path(it).iterdir()} for it in ("tasks", "again"))
    print("the same tasks:", first == second)
    print(run("bench", "tasks", "--no-gpu")["summary"]["statuses"])
    print(run("dataset", "export", "chat", "-o", "chat.parquet"))


def measure_wide():
    for keys in (10_000, 100_000):
        row = {"python_code": "x", "triton_code": "y", **{f"k{i}": i for i in range(keys)}}
        Path(f"{keys}.jsonl").write_text(json.dumps(row))
        run("dataset", "import", f"{keys}.jsonl")


def measure_faults():
    print(run("dataset", "faults", "-o", "faults.parquet"))
    print(run("dataset", "verify", "faults.parquet"))


def measure_corpus():
    for package in ("jax", "torchvision"):
        result = run("corpus", "add", importlib.util.find_spec(package).submodule_search_locations[0], "-o", "tasks")
        print(result["kernels"], result["tasks"], "tasks of", len(result["modules"]), "modules")
    print([hit["name"] for hit in run("corpus", "search", "paged attention")["results"]])


if __name__ == "__main__":
    folder, figure, *files = sys.argv[1:]
    files = [os.path.abspath(file) for file in files]
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parents[1] / "python")
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    {
        "repeat": repeat,
        "import": measure_import,
        "synth": measure_synth,
        "wide": measure_wide,
        "faults": measure_faults,
        "corpus": measure_corpus,
    }[figure](*files)
