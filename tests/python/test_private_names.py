"""A new release of PyTorch, Triton or JAX may move any private name, so they are all kept in `compat`."""

import ast
import re
from pathlib import Path

import pytest

import kernelwright

PACKAGE = Path(kernelwright.__file__).parent
# The last two are copied into emitted files, which cannot import Kernelwright.
EXEMPT = ("compat", "host", "cuda_launch.py")
# These have no underscore, but no promise either.
INSIDES = re.compile(r"triton\.(runtime|compiler|backends|tools|language\.(core|semantic))\b|torch\.fx\.experimental\b")
OF_PYTHON = {"_exit", "_getframe", "_make", "_asdict", "_replace", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    """The names that a file gives its own globals, methods and attributes, and that it lists in `__slots__`."""
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.FunctionDef(name=name):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name
            case ast.Constant(value=str(name)) if name.startswith("_kernelwright"):
                yield name


def private_names(tree, own=OF_PYTHON):
    """ATen's operators are a vocabulary that saved programs depend on, with an underscore or without."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                paths = [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names):
                paths = [f"{module}.{alias.name}" for alias in names]
            case ast.Attribute(value=value, attr=name) if not ast.unparse(value).endswith("aten"):
                paths = [f"{ast.unparse(value)}.{name}"] if isinstance(value, ast.Name | ast.Attribute) else []
                if is_private(name) and name not in own:
                    yield node.lineno, name
                paths = [path for path in paths if INSIDES.fullmatch(path)]
            case ast.Call(func=ast.Name(id="getattr" | "setattr" | "hasattr"), args=[_, ast.Constant(str(name)), *_]):
                paths = []
                if is_private(name) and name not in own:
                    yield node.lineno, name
            case ast.Constant(value=str(text)) if re.fullmatch(r"\w+(\.\w+)+", text):
                paths = [text]
            case _:
                paths = []
        for path in paths:
            package, *parts = path.split(".")
            if package in ("torch", "triton", "jax") and (INSIDES.match(path) or any(map(is_private, parts))):
                yield node.lineno, path


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch._dynamo", ["torch._dynamo"]),
        ("from torch.utils import _pytree", ["torch.utils._pytree"]),
        ("from triton.runtime.jit import JITFunction", ["triton.runtime.jit.JITFunction"]),
        ("triton.runtime.driver.active", ["triton.runtime"]),
        ("import_module('jax._src.core')", ["jax._src.core"]),
        ("x.untyped_storage()._cdata", ["_cdata"]),
        ("getattr(layer, '_forward_hooks', None)", ["_forward_hooks"]),
        ("import triton.language as tl; torch.ops.aten._to_copy; os._exit(0); x.__name__", []),
    ],
)
def test_private_names_are_recognised(source, names):
    assert [name for _, name in private_names(ast.parse(source))] == names


def test_only_compat_has_private_names():
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    trees = {path: ast.parse((PACKAGE / path).read_text()) for path in paths if path.parts[0] not in EXEMPT}
    assert len(trees) > 50
    own = OF_PYTHON | {name for tree in trees.values() for name in defined_in(tree)}
    found = [f"{path}:{line}: {name}" for path, tree in trees.items() for line, name in private_names(tree, own)]
    assert not found, "move these to python/kernelwright/compat:\n" + "\n".join(found)
