"""Writes the table of the definitions that emitted files copy from Python files: see host/definitions.h.

usage: definitions.py OUTPUT FILE...

Each row has a name, its text, the names that the text reads, and whether it is an import. A definition comes after
those of the files that its own file imports.
"""

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = "kernelwright."


def is_own(node: ast.ImportFrom) -> bool:
    return node.level > 0 or (node.module or "").startswith(PACKAGE)


def own_imports(tree: ast.Module) -> set[str]:
    return {(it.module or "").rpartition(".")[2] for it in tree.body if isinstance(it, ast.ImportFrom) and is_own(it)}


def rows(text: str) -> Iterator[tuple[str, str, set[str], bool]]:
    lines = text.splitlines(keepends=True)
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import):
            yield from (
                (alias.asname or alias.name, f"import {ast.unparse(alias)}\n", set(), True) for alias in node.names
            )
        elif isinstance(node, ast.ImportFrom) and not is_own(node):
            for alias in node.names:
                yield alias.asname or alias.name, f"from {node.module} import {ast.unparse(alias)}\n", set(), True
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.AnnAssign):
            name = ast.unparse(node.target) if isinstance(node, ast.AnnAssign) else node.name
            first = min(it.lineno for it in (node, *getattr(node, "decorator_list", ())))
            read = {it.id for it in ast.walk(node) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Load)}
            yield name, "".join(lines[first - 1 : node.end_lineno]), read, False


def main(output: str, *paths: str) -> None:
    texts = {Path(path).stem: Path(path).read_text(encoding="utf-8") for path in sorted(paths)}
    order = graphlib.TopologicalSorter({name: sorted(own_imports(ast.parse(text))) for name, text in texts.items()})
    # Capture writes sizes with `math`.
    table: dict[str, tuple[str, set[str], bool]] = {"math": ("import math\n", set(), True)}
    for file in order.static_order():
        for name, text, read, is_import in rows(texts[file]):
            if table.setdefault(name, (text, read, is_import))[0] != text:
                sys.exit(f"{file}.py gives the name {name} a second meaning")
    with open(output, "w", encoding="utf-8") as out:
        for name, (text, read, is_import) in table.items():
            needs = ", ".join(f'"{other}"' for other in sorted(read & table.keys()))
            print(f'{{"{name}", R"text({text})text", {{{needs}}}, {str(is_import).lower()}}},', file=out)


if __name__ == "__main__":
    main(*sys.argv[1:])
