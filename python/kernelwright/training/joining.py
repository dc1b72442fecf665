"""Joins a frame and its segments' files into one. What they define alike is there once, and the rest is renamed."""

import ast
import io
import itertools
import tokenize

_OWN = {"Model", "ModelNew"}  # a segment's classes, which the judge must not take for the file's


def segment_name(number: int) -> str:
    return f"segment_{number + 1}"


def _defined(statement: ast.stmt) -> str | None:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return statement.name
    target = statement.targets[0] if isinstance(statement, ast.Assign) else getattr(statement, "target", None)
    return target.id if isinstance(target, ast.Name) else None


def _renamed(source: str, names: set[str], suffix: str) -> str:
    lines, tokens = source.split("\n"), list(tokenize.generate_tokens(io.StringIO(source).readline))
    for before, token in reversed(list(itertools.pairwise([tokens[-1], *tokens]))):
        if token.type == tokenize.NAME and token.string in names and before.string != ".":
            row, column = token.end
            lines[row - 1] = lines[row - 1][:column] + suffix + lines[row - 1][column:]
    return "\n".join(lines)


def _statements(source: str) -> list[tuple[ast.stmt, str]]:
    """Each with its text, and the comments before it."""
    body, lines = ast.parse(source).body, source.split("\n")
    ends = [0, *(statement.end_lineno or 0 for statement in body)]
    return [
        (it, "\n".join(lines[start:end]).strip("\n"))
        for it, (start, end) in zip(body, itertools.pairwise(ends), strict=True)
    ]


class _File:
    def __init__(self) -> None:
        self.imports: dict[str, None] = {}
        self.definitions: dict[str, str] = {}  # by their trees
        self.names: set[str] = set()

    def clashes(self, source: str) -> set[str]:
        found = {_defined(it) for it in ast.parse(source).body if ast.dump(it) not in self.definitions}
        return self.names & found

    def add(self, source: str) -> None:
        for statement, text in _statements(source):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self.imports[ast.unparse(statement)] = None
            elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
                self.definitions.setdefault(ast.dump(statement), text)
                self.names.update(filter(None, [_defined(statement)]))


def join(frame: str, segments: list[str]) -> str:
    """Each segment is an emitted file, or else the source of its model in PyTorch."""
    file = _File()
    file.add(frame)
    for number, source in enumerate(segments):
        is_emitted = "ModelNew" in map(_defined, ast.parse(source).body)
        names, suffix = set(_OWN), f"_in_{number + 1}"
        # Whatever uses a name that has changed is no longer alike.
        while clashes := file.clashes(renamed := _renamed(source, names, suffix)) - names:
            names |= clashes
        file.add(f"{renamed}\n{segment_name(number)} = {'ModelNew' if is_emitted else 'Model'}{suffix}().forward\n")
    head = f'"""{ast.get_docstring(ast.parse(frame))}"""\n\n' + "\n".join(file.imports)
    return "\n\n\n".join([head, *file.definitions.values()]) + "\n"
