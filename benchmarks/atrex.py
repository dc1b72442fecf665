"""Atrex-Bench's serving operators (github.com/alibaba/atrex-bench, Apache-2.0) as tasks, and a table of how they fare.

    python benchmarks/atrex.py tasks atrex-bench tasks
    kernelwright bench tasks --eval --peers graphs -o results
    python benchmarks/atrex.py table tasks results

Each operator is taken at the middle one of its shapes, by the bytes that it moves. Its roofline is the longer of two
times: those bytes at the memory's peak rate, and its operations at the peak rate for their type. Both counts are the
benchmark's own. `table` takes several folders of results, and of each task the last that passed.
"""

import argparse
import ast
import json
import statistics
from pathlib import Path
from typing import Any

from kernelwright import _core

# The benchmark passes everything by keyword, and a task by position.
ADAPTER = """

def by_position(method, values):
    formals = list(inspect.signature(method).parameters.values())[1:]
    while formals and formals[-1].name not in values:
        formals.pop()
    return [values.get(formal.name, formal.default) for formal in formals]


def get_init_inputs():
    return by_position(Model.__init__, {settings!r})


def get_inputs():
    return by_position(Model.forward, _make_inputs(**{sizes!r}))
"""


def statements_of(path: Path) -> list[ast.stmt]:
    body = ast.parse(path.read_text()).body
    return [it for it in body if not (isinstance(it, ast.ImportFrom) and it.module == "__future__")]


def write_tasks(checkout: Path, folder: Path) -> None:
    operators = sorted(path.parent for path in checkout.glob("data/*/reference.py"))
    if not operators:
        raise SystemExit(f"{checkout} has no data/*/reference.py")
    folder.mkdir(parents=True, exist_ok=True)
    work = {}
    for number, operator in enumerate(operators, 1):
        shapes = json.loads((operator / "shapes.json").read_text())
        counts = json.loads((operator / "roofline.json").read_text())["shapes"]
        moved = {key: it["semantic_Q_read_bytes"] + it["semantic_Q_write_bytes"] for key, it in counts.items()}
        ranked = sorted((key for key in shapes if key in moved), key=moved.__getitem__)
        key, name = ranked[len(ranked) // 2], f"{number}_{operator.name}"
        code = ast.unparse(
            ast.Module(statements_of(operator / "input.py") + statements_of(operator / "reference.py"), [])
        )
        adapter = ADAPTER.format(settings=shapes[key].get("init_kwargs") or {}, sizes=shapes[key]["input_kwargs"])
        (folder / f"{name}.py").write_text(f"from __future__ import annotations\nimport inspect\n{code}\n{adapter}")
        work[name] = {"bytes": moved[key], "flops": counts[key]["semantic_W_flops"]}
    (folder / "work.json").write_text(json.dumps(work, indent=1))


def roofline_us(work: dict[str, Any], chip: _core.Chip) -> float:
    rates = {"fp32": chip.float32_flops, "fp8_e4m3": 2 * chip.half_flops}
    computing: float = sum(count / rates.get(kind, chip.half_flops) for kind, count in work["flops"].items())
    return 1e6 * max(computing, float(work["bytes"]) / chip.memory_bytes_per_s)


def print_table(tasks: Path, folders: list[Path], chip: _core.Chip) -> None:
    rows: dict[str, Any] = {}
    for line in (line for folder in folders for line in (folder / "results.jsonl").read_text().splitlines()):
        row = json.loads(line)
        if row["status"] == "pass" or rows.get(row["task"], row)["status"] != "pass":
            rows[row["task"]] = row
    print(
        "| operator | ours, µs | best peer, µs | speedup | on the device, µs | roofline, µs | share |\n"
        + "|---" * 7
        + "|"
    )
    work, speedups = json.loads((tasks / "work.json").read_text()), []
    for name in work:
        row, label = rows.get(name, {"status": "not run"}), name.partition("_")[2]
        if row["status"] != "pass" or row["library_only"]:
            print(f"| {label} | {'library only' if row['status'] == 'pass' else row['status']} | | | | | |")
            continue
        peers = {"eager": row["reference_ms"], **row["peer_ms"]}
        best, ours, floor = min(peers, key=peers.__getitem__), 1e3 * row["candidate_ms"], roofline_us(work[name], chip)
        device = 1e3 * sum(kernel["ms"] for kernel in row["kernels"])
        speedups.append(1e3 * peers[best] / ours)
        print(
            f"| {label} | {ours:,.0f} | {1e3 * peers[best]:,.0f} ({best}) | {speedups[-1]:.2f}× | {device:,.1f} "
            f"| {floor:,.2f} | {floor / device:.1%} |"
        )
    print(f"\n{len(speedups)} of {len(work)} pass with kernels of their own.")
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"Over the best peer: {mean:.2f}× in the geometric mean, and {min(speedups):.2f}× at least.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    tasks, table = commands.add_parser("tasks"), commands.add_parser("table")
    tasks.add_argument("checkout", type=Path)
    tasks.add_argument("folder", type=Path)
    table.add_argument("folder", type=Path)
    table.add_argument("results", type=Path, nargs="+")
    table.add_argument("--chip", default="h100", help="that the results were measured on")
    options = parser.parse_args()
    if options.command == "tasks":
        write_tasks(options.checkout, options.folder)
    else:
        print_table(options.folder, options.results, _core.Chip(options.chip))


if __name__ == "__main__":
    main()
