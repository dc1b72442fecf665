"""Compiles Triton kernels for a GPU that is not there."""

from types import SimpleNamespace
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import driver
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction, compute_cache_key

SKIPPED_BY_AUTOTUNING = (OutOfResources, CompileTimeAssertionFailure, PTXASError)

_compiling_run = JITFunction.run


def install(capability: int) -> None:
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )


def compile_kernel(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], shared_bytes: int | None) -> Any:
    """Compiles to machine code within `shared_bytes`; without that limit, runs only the front end, which is quick."""
    if shared_bytes is None:
        _check_source(kernel, args, dict(kwargs))
        return None
    compiled = _compiling_run(kernel, *args, grid=None, warmup=True, **kwargs)
    if compiled.metadata.shared > shared_bytes:
        raise OutOfResources(compiled.metadata.shared, shared_bytes, "shared memory")
    return compiled


def _check_source(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _, keys, target, backend, binder = kernel.device_caches[0]
    bound, specialization, given = binder(*args, **kwargs)
    key = compute_cache_key(keys, specialization, given)
    checked = vars(kernel).setdefault("checked", set())
    if key in checked:
        return
    options, signature, constants, attributes = kernel._pack_args(backend, kwargs, bound, specialization, given)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = kernel.ASTSource(kernel, signature, constants, attributes)
    source.make_ir(target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context)
    checked.add(key)
