"""The first stages of Triton-Ascend's compiler. It is imported only by the Python that has Triton-Ascend."""

from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))  # of the Triton that it is built on


def _own_dialects() -> list[Any]:
    """From 3.2.1, its driver loads these beside Triton's."""
    names = vars(triton.compiler.compiler)
    return [names[name] for name in ("buffer_ir", "ascend_ir") if name in names]


def to_linalg(kernel: dict[str, Any], soc: str) -> str:
    target = GPUTarget("npu", soc, 0)
    backend = compiler.AscendBackend(target)
    options = backend.parse_options({"compile_on_910_95": soc.startswith(("Ascend950", "Ascend910_95"))})
    context = ir.context()
    for owner in (ir, *_own_dialects(), backend):
        owner.load_dialects(context)
    if RELEASE < (3, 5):
        signature = {name: spelling for name, spelling in kernel["SIGNATURE"].items() if spelling != "constexpr"}
        arguments = [options, backend.get_codegen_implementation()]
    else:
        signature, arguments = kernel["SIGNATURE"], [target, options, backend.get_codegen_implementation(options)]
    source = triton.compiler.ASTSource(kernel["KERNEL"], signature, kernel["CONSTANTS"])
    module = source.make_ir(*arguments, backend.get_module_map(), context)
    facts = dict(vars(options))
    linalg = compiler.ttir_to_linalg(compiler.make_ttir(module, facts, options), facts, options, named_ops=True)
    return str(compiler._parse_linalg_metadata(linalg, facts)[0])
