"""The build back end: scikit-build-core, with a compiler and libraries from conda-forge in place of the system's.

So `pip install` needs no system package, and what it builds is the wheel for any Linux with glibc 2.28.
`pip install -C toolchain=system` builds with what is installed instead, for that machine alone.
"""

import asyncio
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist  # noqa: F401

Settings = dict[str, str | list[str]]

GLIBC = "2.28"
SUBDIR = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}.get(platform.machine())
TOOLS = [
    f"clangxx_impl_{SUBDIR}=21",
    f"libgcc-devel_{SUBDIR}=12",
    f"libstdcxx-devel_{SUBDIR}=12",
    f"sysroot_{SUBDIR}={GLIBC}",
    "pkg-config",
    "python=3.11",
]
LIBRARIES = [
    "cli11=2.3",  # later ones lay out the help anew
    "cpp-httplib=0.43",
    "fmt=9.1",
    "libcurl=8",
    "libgit2=1",
    "libseccomp=2",
    "libsqlite=3",
    "nlohmann_json=3.11",
    "openssl=3",
    "zlib",
]
# Some builds of libcurl and SQLite link to ICU, which needs a newer C++ library than the oldest.
UNWANTED = ["icu<0"]
OLDEST_CXX_LIBRARY = ["libstdcxx-ng=7.5"]
# OpenSSL and Kerberos read settings and load modules from the prefix that they were installed to. Other users could
# make a folder of that name where the build's was, but not this one.
PREFIX_OF_COPIES = "/usr/lib/kernelwright"


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    is_portable, settings = _without_toolchain(config_settings)
    fetching = ["py-rattler==0.30.*", "auditwheel==6.*", "patchelf>=0.17"] if is_portable else []
    return build.get_requires_for_build_wheel(settings) + fetching


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Settings | None = None) -> str:
    return build.prepare_metadata_for_build_wheel(metadata_directory, _without_toolchain(config_settings)[1])


def build_wheel(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    is_portable, settings = _without_toolchain(config_settings)
    # The pip that fetches tree-sitter would look for setuptools where the outer one found this file.
    for variable in [name for name in os.environ if "_BACKEND_PATH" in name]:
        del os.environ[variable]
    if not is_portable:
        return build.build_wheel(wheel_directory, settings, metadata_directory)
    folder = Path("build/toolchain").resolve()
    asyncio.run(_fetch(folder))
    settings["cmake.toolchain-file"] = str(Path(__file__).with_name("Portable.cmake"))
    settings["cmake.define.BUNDLED_LICENCES"] = str(folder / "licences")
    with tempfile.TemporaryDirectory() as scratch:
        linked = Path(scratch, build.build_wheel(scratch, settings, metadata_directory))
        repaired = _with_libraries(linked, folder / "copies/lib")
        shutil.copy(repaired, wheel_directory)
    return repaired.name


def _without_toolchain(config_settings: Settings | None) -> tuple[bool, Settings]:
    settings = dict(config_settings or {})
    toolchain = settings.pop("toolchain", "conda-forge" if SUBDIR else "system")
    if toolchain not in ("conda-forge", "system"):
        sys.exit(f"toolchain must be conda-forge or system, not {toolchain}")
    return toolchain == "conda-forge", settings


async def _fetch(folder: Path) -> None:
    import rattler

    async def solve(specs: list[str]) -> list[rattler.RepoDataRecord]:
        glibc = rattler.GenericVirtualPackage(
            rattler.PackageName("__glibc"), rattler.Version(GLIBC), rattler.BuildString("0")
        )
        others = [package.into_generic() for package in rattler.VirtualPackage.detect()]
        machine = [glibc, *(package for package in others if package.name != glibc.name)]
        return await rattler.solve(["conda-forge"], specs, virtual_packages=machine, constraints=UNWANTED)

    try:
        packages = await solve(TOOLS + LIBRARIES)
        await rattler.install(packages, folder / "tools", show_progress=False)
        await rattler.install(
            packages, folder / "copies", show_progress=False, alternative_target_prefix=PREFIX_OF_COPIES
        )
        await rattler.install(await solve(OLDEST_CXX_LIBRARY), folder / "oldest", show_progress=False)
        linked = {package.name for package in await solve(LIBRARIES)}
    except Exception as error:  # rattler's have no common base
        sys.exit(
            f"cannot fetch the compiler from conda-forge: {error}\n"
            "To build with the system's, run `make packages` and give pip `-C toolchain=system`."
        )
    installed = map(rattler.PrefixRecord.from_path, sorted(folder.glob("copies/conda-meta/*.json")))
    _gather_licences([package for package in installed if package.name in linked], folder / "licences")


def _gather_licences(packages: list[Any], folder: Path) -> None:
    """Each package's own texts, and the name of its archive, whose recipe says where the source is."""
    shutil.rmtree(folder, ignore_errors=True)
    for package in packages:
        place, info = folder / package.name.source, package.extracted_package_dir / "info"
        place.mkdir(parents=True)
        if (info / "licenses").exists():
            shutil.copytree(info / "licenses", place, dirs_exist_ok=True)
        (place / "ORIGIN").write_text(f"conda-forge's {package.file_name}, under {package.license}\n")


def _with_libraries(wheel: Path, libraries: Path) -> Path:
    """A copy of `wheel` that holds the libraries it needs. auditwheel refuses one that asks more of the system."""
    folder = wheel.with_name("repaired")
    tag = f"manylinux_{GLIBC.replace('.', '_')}_{platform.machine()}"
    subprocess.run(
        [sys.executable, "-m", "auditwheel", "repair", "--plat", tag, "--only-plat", "-w", folder, wheel],
        env={**os.environ, "AUDITWHEEL_LD_LIBRARY_PATH": str(libraries)},
        check=True,
    )
    return next(folder.iterdir())
