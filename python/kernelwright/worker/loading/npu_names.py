"""Lets code that was written for an NPU run where there is none: it gets the device that code for CUDA gets."""

import ast
import re
import sys
from types import ModuleType
from typing import Any

import torch

_MENTION = re.compile(r"\b(torch_|is_)?npu\b")
_DEVICE = re.compile(r"npu(:\d*)?")

has_npu = False


class Unsupported(Exception):
    """The judge knows this by its name as no fault of the candidate's."""


class _AsCuda(ast.NodeTransformer):
    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str) and _DEVICE.fullmatch(node.value):
            node.value = node.value.replace("npu", "cuda")
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr == "is_npu" or (node.attr == "npu" and ast.unparse(node.value) == "torch"):
            node.attr = node.attr.replace("npu", "cuda")
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "npu":
            node.func.attr = "cuda"
        return self.generic_visit(node)


def _missing(name: str) -> Any:
    if name.startswith("npu_") or name == "profiler":
        raise Unsupported(f"torch_npu.{name} needs an NPU")
    raise AttributeError(f"module 'torch_npu' has no attribute {name!r}")


def _stand_in_for_torch_npu() -> None:
    root, contrib, transfer = map(ModuleType, ("torch_npu", "torch_npu.contrib", "torch_npu.contrib.transfer_to_npu"))
    vars(contrib).update(transfer_to_npu=transfer)
    vars(root).update(npu=torch.cuda, contrib=contrib, __getattr__=_missing)
    sys.modules.update({module.__name__: module for module in (root, contrib, transfer)})
    sys.modules["torch_npu.npu"] = torch.cuda


def as_run_here(tree: ast.Module, text: str) -> ast.Module:
    """Changes `tree` in place: to copy a network's takes longer than to compile it."""
    if has_npu or not _MENTION.search(text):
        return tree
    if "torch_npu" in text:  # every emitted file names the device, and may be loaded in the user's own process
        _stand_in_for_torch_npu()
    renamed: ast.Module = _AsCuda().visit(tree)
    return renamed
