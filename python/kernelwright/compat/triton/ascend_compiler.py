"""The first stages of Triton-Ascend's compiler. It is imported only by the Python that has Triton-Ascend."""

from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget


def to_linalg(kernel: dict[str, Any], soc: str) -> str:
    backend = compiler.AscendBackend(GPUTarget("npu", soc, 0))
    options = backend.parse_options({})
    context = ir.context()
    ir.load_dialects(context)
    signature = {name: spelling for name, spelling in kernel["SIGNATURE"].items() if spelling != "constexpr"}
    source = triton.compiler.ASTSource(kernel["KERNEL"], signature, kernel["CONSTANTS"])
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    facts = dict(vars(options))
    linalg = compiler.ttir_to_linalg(compiler.make_ttir(module, facts, options), facts, options, named_ops=True)
    return str(compiler._parse_linalg_metadata(linalg, facts)[0])
