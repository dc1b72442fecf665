"""Captures a JAX task as the JSON that the compiler reads: its jaxpr, and how to write its interface."""

import ast
import copy
import enum
import inspect
import json
import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from kernelwright.capture import preamble
from kernelwright.capture.spelling import CaptureError, Names, literal
from kernelwright.pallas import device, jaxprs
from kernelwright.pallas.bridge import Outline
from kernelwright.pallas.leaves import is_array, leaves_of
from kernelwright.pallas.spelling import spelled_array, spelled_call
from kernelwright.pallas.task import JaxTask, load_task

_FILE_NAMES = (
    "jax",
    "jnp",
    "lax",
    "pl",
    "plgpu",
    "pltpu",
    "INTERPRET",
    "checked",
    "expect",
    "forward",
    "pallas_kernel",
)
_OWN_IMPORTS = ("import jax", "import jax.numpy as jnp")
_SHORT_NAMES = {
    "dot_general": "dot",
    "conv_general_dilated": "conv",
    "convert_element_type": "cast",
    "select_n": "select",
}
_LARGEST_SPELLED = 1 << 16


@dataclass
class _Tensor:
    aval: Any
    spelling: str | None = None  # of a literal
    number: int = -1


def _typed(aval: Any) -> dict[str, Any]:
    return {"shape": aval.shape, "dtype": aval.dtype.name}


def _data(value: Any) -> Any:
    """A parameter as `parse_source_graph` reads it; None for what no lowering needs."""
    if isinstance(value, np.generic | np.ndarray) and np.ndim(value) == 0:
        value = value.item()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": repr(float(value))}
    if isinstance(value, tuple | list):
        return [_data(item) for item in value]
    return value if isinstance(value, int | str | _Tensor) else None


class _Recorder:
    def __init__(self, task: JaxTask, names: Names) -> None:
        self.task, self.names = task, names
        self.inputs: list[tuple[dict[str, Any], _Tensor]] = []
        self.operators: list[tuple[dict[str, Any], list[_Tensor]]] = []
        self.tables: list[str] = []  # statements that define the arrays which the jaxpr holds
        self.globals: set[str] = set()  # the task's own that define such arrays
        self.unspelled: dict[str, None] = {}

    def input(self, name: str, expression: str, aval: Any) -> _Tensor:
        self.inputs.append(({"name": name, "expression": expression, **_typed(aval)}, _Tensor(aval)))
        return self.inputs[-1][1]

    def operator(self, name: str, values: dict[str, Any], results: list[_Tensor], **facts: Any) -> None:
        arguments = [{"name": key, "value": _data(value)} for key, value in values.items()]
        entry: dict[str, Any] = {
            "target": f"jax.{name}",
            "name": self.names.fresh(_SHORT_NAMES.get(name, name)),
            "arguments": arguments,
        }
        entry.update({"results": [_typed(result.aval) for result in results], "tuple": False, "random": False, **facts})
        self.operators.append((entry, results))

    def constant(self, value: Any, aval: Any) -> _Tensor:
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key) or math.prod(aval.shape) > 1:
            return self._table(value, aval)
        tensor = _Tensor(aval, spelled_array(value, aval.dtype))
        number = np.asarray(value, aval.dtype).reshape(-1)[:1].tolist() or [0]
        # A float32 keeps its shortest digits.
        number = [float(str(np.float32(number[0])))] if aval.dtype == np.float32 else number
        self.operator("literal", {"value": number[0], "variables": [], "call": tensor.spelling}, [tensor])
        return tensor

    def _table(self, value: Any, aval: Any) -> _Tensor:
        owned = vars(self.task.module)
        name = self.names.fresh("table")
        if found := next((key for key, it in owned.items() if _is_same(it, value)), None):
            self.globals.add(found)
            self.tables.append(f"{name} = jnp.asarray({found})\n")
        elif math.prod(aval.shape) <= _LARGEST_SPELLED and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
            self.tables.append(f"{name} = {spelled_array(value, aval.dtype)}\n")
        else:
            self.unspelled["large constant"] = None
        return self.input(name, name, aval)

    def apply(self, equation: Any, operands: list[_Tensor]) -> list[_Tensor]:
        variables = [operand for operand in operands if operand.spelling is None]
        places = iter(range(len(variables)))
        values = {"operands": operands, "variables": variables, "call": ""}
        try:
            values["call"] = spelled_call(equation, [it.spelling or f"{{{next(places)}}}" for it in operands])
        except CaptureError:
            self.unspelled[equation.primitive.name] = None
        for key, value in equation.params.items():
            values.update(value._asdict() if hasattr(value, "_asdict") else {key: value})
        asked = equation.params.get("precision")
        is_rough = self.task.precision == "tf32" and (asked is None or asked == (lax.Precision.DEFAULT,) * 2)
        results = [_Tensor(name.aval) for name in equation.outvars]
        facts = {"tuple": equation.primitive.multiple_results, "precision": "tf32" if is_rough else "float32"}
        self.operator(equation.primitive.name, values, results, **facts)
        return results


def _is_same(owned: Any, value: Any) -> bool:
    """A jaxpr holds a NumPy array in JAX's own dtype."""
    if not isinstance(owned, np.ndarray) or isinstance(value, jax.Array):
        return owned is value
    return jax.dtypes.canonicalize_dtype(owned.dtype) == value.dtype and np.array_equal(
        owned.astype(value.dtype), value
    )


def _signature(outline: Outline) -> tuple[str, list[tuple[str, Any]]]:
    """The parameters as Python, and each one's value. One that the task leaves at a default stays fixed at it."""
    signature = inspect.signature(outline.callee)
    bound = signature.bind(*outline.arguments).arguments
    texts, values = [], list(bound.items())
    for name, parameter in signature.parameters.items():
        default = None if parameter.default is parameter.empty else literal(parameter.default)
        if name in bound or default is not None:
            texts.append(
                ("*" if parameter.kind == parameter.VAR_POSITIONAL else "") + name + (f"={default}" if default else "")
            )
        if name not in bound and default is not None:
            values.append((name, parameter.default))
    return ", ".join(texts), values


def _result_pattern(tree: Any) -> str:
    """With {0}, {1}, ... for the arrays."""

    class Place(int):
        def __repr__(self) -> str:
            return f"<{int(self)}>"

    form = jax.tree.unflatten(tree, map(Place, range(tree.num_leaves)))
    text = repr(form).replace("{", "{{").replace("}", "}}")
    for place in range(tree.num_leaves):
        text = text.replace(f"<{place}>", f"{{{place}}}")
    return text


def _is_plain(form: Any) -> bool:
    items = form.values() if type(form) is dict else form if type(form) in (list, tuple) else None
    return form is None or type(form) is int or (items is not None and all(map(_is_plain, items)))


def _source(task: JaxTask, roots: set[str], keeps_call: bool) -> str:
    """The task's statements that `roots` need."""
    tree = copy.deepcopy(task.tree)
    preamble.drop_future_import(tree)
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name == task.entry_point and not keeps_call:
            preamble.drop_method(node, "__call__")
    needed = preamble.needed_statements(tree.body, roots | {"jax"})
    return preamble.unparsed([node for node in needed if keeps_call or ast.unparse(node) not in _OWN_IMPORTS])


def capture_task(task: JaxTask) -> str:
    """Raises TaskError."""
    with task.blamed():
        outline = task.outline(task.entry)
        traced = outline.trace()
        parameters, values = _signature(outline)
    is_class = isinstance(task.entry, type)
    names = Names([*_FILE_NAMES, *(key for key in vars(task.module) if key.startswith("table"))])
    recorder = _Recorder(task, names)
    leaves = leaves_of(outline.callee, "self") if is_class else []
    leaves += [leaf for name, value in values for leaf in leaves_of(value, name)]
    arguments = [
        recorder.input(names.fresh(path.removeprefix("self.")), path, leaf) for path, leaf in leaves if is_array(leaf)
    ]
    outputs = jaxprs.interpret(jaxprs.live(traced.jaxpr), arguments, recorder.apply, recorder.constant)
    if not _is_plain(jax.tree.unflatten(traced.out_tree, [0] * len(outputs))):
        recorder.unspelled["result of a class of its own"] = None

    tensors = [tensor for _, tensor in recorder.inputs] + [tensor for _, made in recorder.operators for tensor in made]
    for number, tensor in enumerate(tensors):
        tensor.number = number
    guards = [(path, literal(leaf)) for path, leaf in leaves if not is_array(leaf)]
    graph = {
        "preamble": _source(task, recorder.globals | ({task.entry_point} if is_class else set()), False)
        + "".join(recorder.tables),
        "base_class": task.entry_point,
        "parameters": parameters,
        "guards": [{"expression": path, "literal": text} for path, text in guards if text and "nan" not in text],
        "inputs": [entry for entry, _ in recorder.inputs],
        "operators": [entry for entry, _ in recorder.operators],
        "outputs": [tensor.number for tensor in outputs],
        "result": _result_pattern(traced.out_tree),
        "updates": [],
        "jax": {
            "is_class": is_class,
            "has_64_bits": bool(jax.config.jax_enable_x64),
            "reference": _source(task, {task.entry_point}, True),
            "unspelled": list(recorder.unspelled),
        },
    }
    return json.dumps(graph, default=lambda tensor: {"tensor": tensor.number})


def trace(task: dict[str, Any]) -> dict[str, Any]:
    device.start(on_gpu=False)
    return {"graph": capture_task(load_task(task)), "tf32_matmul": False, "tf32_convolution": False}
