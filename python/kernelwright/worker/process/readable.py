"""The installed software that every worker may read. It leaves out the projects that Python can import."""

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys", "/dev/urandom", "/dev/random"]
_SYSTEM += [f"/etc/{name}" for name in ("ld.so.cache", "alternatives", "localtime", "passwd", "os-release")]
_SYSTEM += ["/etc/ascend_install.info", "/etc/hdcBasic.cfg"]
_ENVIRONMENT_PARTS = ("bin", "include", "lib", "lib64", "share", "pyvenv.cfg")
_FRAMEWORKS = ("kernelwright", "torch", "triton", "jax")  # which may be checkouts, installed as editable


def _is_installation(folder: Path) -> bool:
    libraries = [
        Path(sysconfig.get_path(name, vars={"platbase": sys.base_prefix})) for name in ("stdlib", "platstdlib")
    ]
    return bool({"site-packages", "dist-packages"} & set(folder.parts)) or any(map(folder.is_relative_to, libraries))


def _installed_in(folder: Path) -> set[Path]:
    """What `pip install --target` has put there."""
    records = map(importlib.metadata.PathDistribution, folder.glob("*.dist-info"))
    return {folder / file.parts[0] for record in records for file in record.files or () if file.parts[0].strip("./")}


def _tools() -> Iterator[Path]:
    yield Path(sys.base_prefix)
    if sys.prefix != sys.base_prefix:  # an environment may have been made in a project's own folder
        yield from (Path(sys.prefix, part) for part in _ENVIRONMENT_PARTS)
    for tool in (os.environ.get("CC", "gcc"), os.environ.get("CXX", "c++"), "nvcc"):
        if found := shutil.which(tool):
            yield Path(found).resolve().parents[1]
    yield Path(os.environ.get("CUDA_HOME", ""))
    for folder in map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        yield from folder.glob("*.so*")


def _ascend_tools() -> Iterator[Path]:
    for tool in filter(None, (os.environ.get("KERNELWRIGHT_ASCEND_PYTHON"), shutil.which("msprof"))):
        yield from (path.parent.parent for path in (Path(tool), Path(tool).resolve()))
    yield Path(os.environ.get("ASCEND_HOME_PATH", ""))


def _without(root: Path, private: list[Path]) -> list[Path]:
    """Landlock can only allow, so a folder that holds a private one is allowed entry by entry."""
    real = root.resolve()
    if real in private:
        return []
    if not any(folder.is_relative_to(real) for folder in private) or not os.access(real, os.R_OK):
        return [root]
    return [path for entry in real.iterdir() if not entry.is_symlink() for path in _without(entry, private)]


@functools.cache
def installed_software() -> list[str]:
    """Call it first in the fork server, so that each worker need not look again."""
    home = Path.home()
    folders = {entry: Path(entry).resolve() for entry in sys.path}
    projects = {entry: folder for entry, folder in folders.items() if not _is_installation(folder)}
    packages = [folder for entry, folder in folders.items() if entry not in projects]
    for folder in projects.values():
        packages += _installed_in(folder)
    for spec in filter(None, map(importlib.util.find_spec, _FRAMEWORKS)):
        packages += map(Path, spec.submodule_search_locations or ())
    cann = os.environ.get("ASCEND_HOME_PATH")  # its own script puts some of its folders on PYTHONPATH
    private = [it for entry, it in projects.items() if str(it) not in _SYSTEM and not (cann and entry.startswith(cann))]
    tools = [path for path in _tools() if path.is_absolute() and not home.is_relative_to(path)]
    roots = [part for root in (*map(Path, _SYSTEM), *tools) for part in _without(root, [*private, home])]
    roots += [path for path in (*packages, *_ascend_tools()) if path.is_absolute() and not home.is_relative_to(path)]
    return list(dict.fromkeys(map(str, roots)))


def of_proc() -> list[str]:
    """Other processes' command lines may hold secrets. On an NPU it is a child that needs its own entry."""
    if os.environ.get("KERNELWRIGHT_ASCEND_PYTHON"):
        return ["/proc"]
    return [f"/proc/{name}" for name in os.listdir("/proc") if not name.isdigit()]


def hide_projects() -> None:
    """Call it before the sandbox closes. A folder with installed packages stays on `sys.path`, listed beforehand."""
    for entry in [entry for entry in sys.path if not _is_installation(Path(entry).resolve())]:
        if any(Path(entry).glob("*.dist-info")):
            importlib.machinery.PathFinder.find_spec("_", [entry])
        else:
            sys.path.remove(entry)
