"""Lets a task import and open what `--allow-read` names, as it would from the folder where the command ran."""

import contextlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

offered: dict[str, Any] = {"allowed": [], "origin": ""}


class _NamedModules:
    """Finds a package or module that was named by itself. The folder around it cannot be listed."""

    def __init__(self, files: dict[str, Path]) -> None:
        self.files = files

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self.files[name]) if name in self.files else None


def _link(path: Path, place: Path) -> None:
    if place == Path():
        for entry in path.iterdir():
            _link(entry, Path(entry.name))
    elif not os.path.lexists(place):
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(path)


def offer(allowed: list[str], origin: str) -> None:
    """Call it in the scratch folder. `allowed` are absolute, and `origin` is the command's folder."""
    offered.update(allowed=allowed, origin=origin)
    files: dict[str, Path] = {}
    for path in sorted(map(Path, allowed)):  # a folder comes before what is in it, so nothing is made through a link
        if (path / "__init__.py").is_file():
            files[path.name] = path / "__init__.py"
        elif path.is_dir():
            sys.path.append(str(path))
        elif path.suffix == ".py":
            files[path.stem] = path
        if Path(origin).is_relative_to(path):
            _link(Path(origin), Path())
        with contextlib.suppress(ValueError):
            _link(path, path.relative_to(origin))
    if files:
        sys.meta_path.append(_NamedModules(files))
