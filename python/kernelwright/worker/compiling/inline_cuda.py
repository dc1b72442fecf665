"""Finds the plain errors in `load_inline`'s sources in a second or two. Reading PyTorch's headers takes half a minute.

nvcc reads each source with a sketch of those headers in their place. Only its first error counts, and only one that
the real headers cannot mend: bad syntax, or a name that they do not have either. All else is left to the real build.
"""

import re
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from kernelwright.compat.torch import extensions

_METHODS = "size stride numel dim ndimension element_size get_device is_cuda is_contiguous defined"
_TENSOR_METHODS = "contiguous view reshape to t transpose permute flatten squeeze unsqueeze clone zero_ fill_ options"
_TENSOR_METHODS += " device dtype scalar_type type sizes strides cuda expand"
_FUNCTIONS = "empty zeros ones full empty_like zeros_like ones_like full_like matmul TensorOptions dtype device"
_CONSTANTS = "kFloat kFloat32 kFloat16 kHalf kBFloat16 kDouble kFloat64 kInt kInt32 kLong kInt64 kBool kCUDA"


def _each(names: str, pattern: str) -> str:
    return "\n".join(pattern.replace("NAME", name) for name in names.split())


_SKETCH = f"""
#include <cfloat>
#include <cstdint>
#include <vector>
#include <cuda_fp16.h>
namespace at {{
struct Any {{ template <class T> Any(const T&); Any(std::initializer_list<int64_t>); Any(); }};
#define KW_ANY Any = Any(), Any = Any(), Any = Any(), Any = Any(), Any = Any()
struct Tensor {{
  template <class T = void> T* data_ptr() const;
  template <class T> T item() const;
  int64_t operator[](int64_t) const;
  bool operator==(Any) const;
  {_each(_METHODS, "int64_t NAME(KW_ANY) const;")}
  {_each(_TENSOR_METHODS, "Tensor NAME(KW_ANY) const;")}
}};
{_each(_FUNCTIONS, "Tensor NAME(KW_ANY);")}
{_each(_CONSTANTS, "extern const Tensor NAME;")}
namespace cuda {{ cudaStream_t getCurrentCUDAStream(); }}
}}
struct KwModule {{ void def(at::Any, at::Any, at::Any = at::Any()); }};
namespace torch {{ using namespace at; Any wrap_pybind_function(Any); }}
namespace c10 {{ using namespace at; }}
#define TORCH_CHECK(...) {{}}
#define PYBIND11_MODULE(name, module) void kw_module(KwModule& module)
"""
_TORCH_HEADER = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"](torch|ATen|c10|pybind11|THC)/.*', re.M)
_SKETCHED_MACROS = {"TORCH_CHECK", "TORCH_EXTENSION_NAME", "PYBIND11_MODULE"}
_ERROR = re.compile(r"^(?:(.*)\((\d+)\)|At end of source): (?:catastrophic )?error[^:]*: (.*)(\n .*)?", re.M)
_SYNTAX = re.compile(r'expected a "[;)\]{}]"|expected an expression|unrecognized token|missing closing quote')
_UNDEFINED = re.compile(r'identifier "(\w+)" is undefined')


def _nvcc(text: str, *flags: str) -> subprocess.CompletedProcess[str]:
    Path("sketch.cu").write_text(text)
    command = [str(extensions.nvcc()), "-std=c++17", *flags, "sketch.cu"]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def _sure_error(path: Path, flags: list[str]) -> str | None:
    """In nvcc's words, with the line that they are about."""
    source = path.read_text()
    if re.search(r"^\s*#\s*(if|elif)", source, re.M):  # what it leaves out may depend on the real headers
        return None
    sketch = f'{_SKETCH}\n#line 1 "{path.name}"\n{_TORCH_HEADER.sub("", source)}\n'
    error = _ERROR.search(_nvcc(sketch, "-cuda", *flags, "-o", "/dev/null").stderr)
    if not error or error[1] not in (path.name, None):
        return None
    if not (undefined := _UNDEFINED.fullmatch(error[3])) and not _SYNTAX.fullmatch(error[3]):
        return None
    folders = [f"-I{folder}" for folder in (*extensions.include_paths(), sysconfig.get_path("include"))]
    includes = "\n".join(re.findall(r"^\s*#\s*include.*", source, re.M))
    headers = _nvcc(includes, "-E", "-Xcompiler", "-dD", *flags, *folders)
    if headers.returncode != 0 or (undefined and re.search(rf"\b{undefined[1]}\b", headers.stdout)):
        return None
    macros = set(re.findall(r"^#define ((?!__)\w+)", headers.stdout, re.M)) - _SKETCHED_MACROS
    line = int(error[2] or 0)
    near = "\n".join(source.splitlines()[max(0, line - 3) : line or None])
    return None if not undefined and macros & set(re.findall(r"\w+", near)) else error[0]


def checked(build: extensions.Build) -> Any:
    """Builds, after the quick check."""
    flags = [flag for flag in build.flags if flag.startswith(("-D", "-I", "-std="))]
    for source in reversed(build.sources) if extensions.nvcc() else ():
        if error := _sure_error(Path(source), flags):
            raise RuntimeError(f"Error building extension '{build.name}': {error}")
    return build.run()
