"""The syntax trees that capture has needed, for a worker that is sent the functions and cannot read their files."""

import ast
from dataclasses import dataclass
from types import CodeType
from typing import Any

Found = dict[tuple[str, int, bytes], ast.FunctionDef]
FOUND: Found = {}


def key_of(code: CodeType) -> tuple[str, int, bytes]:
    return code.co_qualname, code.co_firstlineno, code.co_code


def _learning(value: Any, found: Found) -> Any:
    FOUND.update(found)
    return value


@dataclass
class Accompanied:
    """Is unpickled as `value`. `found` may grow while that is pickled."""

    value: Any
    found: Found

    def __reduce__(self) -> tuple[Any, ...]:
        return _learning, (self.value, self.found)
