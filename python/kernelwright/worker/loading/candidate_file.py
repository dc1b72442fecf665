"""Loads a candidate from its text."""

import itertools
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelwright.worker.loading import sources

_numbers = itertools.count()


class MissingClass(Exception):
    pass


def load(text: str, name: str, names: dict[str, Any] | None = None) -> ModuleType:
    """Runs `text` as a new module with `names` predefined. Triton reads kernels from a file, so it is saved as one."""
    module_name = f"kernelwright_candidate_{next(_numbers)}"
    path = os.path.abspath(f"{module_name}.py")
    Path(path).write_text(text, encoding="utf-8")
    return sources.execute(sources.parse(text, name), text, name, path, module_name, names or {})


def find_class(module: ModuleType, entry_point: str, names: dict[str, Any], name: str) -> Any:
    """The candidate's own class, which is none of the `names` that it was loaded with."""
    for wanted in (f"{entry_point}New", "ModelNew"):
        if callable(found := getattr(module, wanted, None)) and found is not names.get(wanted):
            return found
    raise MissingClass(f"{name} defines no class {entry_point}New")
