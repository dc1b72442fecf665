"""Triton's compiler, and its cache on disk."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import triton
import triton.compiler
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.cache import FileCacheManager


def compile_file(path: str, capability: int, options: dict[str, Any]) -> Any:
    """From Triton's IR, for a GPU that need not be there."""
    return triton.compile(path, GPUTarget("cuda", capability, 32), options)


def ptxas_for(capability: int) -> str:
    """Triton has two, and which GPUs each serves differs between its releases."""
    return str(get_ptxas(capability).path)


def on_each_miss(scope_for: Callable[[Any], contextlib.AbstractContextManager[Any]]) -> None:
    """From now on, a kernel that is not in the cache is compiled inside `scope_for(source)`."""
    compile_kernel, make_ir = triton.compiler.compile, triton.compiler.ASTSource.make_ir
    scopes: list[contextlib.ExitStack] = []

    def compile_in_scope(*args: Any, **kwargs: Any) -> Any:
        scopes.append(contextlib.ExitStack())
        try:
            return compile_kernel(*args, **kwargs)
        finally:
            scopes.pop().close()

    def make_ir_in_scope(source: Any, *args: Any, **kwargs: Any) -> Any:
        if scopes:
            scopes[-1].enter_context(scope_for(source))
        return make_ir(source, *args, **kwargs)

    triton.compiler.compile, triton.compiler.ASTSource.make_ir = compile_in_scope, make_ir_in_scope


def look_first_in(folder: str) -> None:
    """From now on, a file that this other cache has is taken from there. Nothing is written to it."""

    class Layered(FileCacheManager):
        def get_file(self, filename: str) -> str | None:
            path = os.path.join(folder, self.key, filename)
            return path if os.path.exists(path) else super().get_file(filename)

    knobs.cache.manager_class = Layered
