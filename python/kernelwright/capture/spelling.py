"""Spells values, attribute paths and names as Python."""

import builtins
import cmath
import itertools
import keyword
import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from kernelwright import _core
from kernelwright.compat.torch import trees
from kernelwright.compat.torch.modules import LAYERS

Guard = tuple[str, str]


class CaptureError(Exception):
    """The module does something that a fixed graph cannot."""


class ControlFlowError(CaptureError):
    """It is sound all the same, and can be compiled in pieces."""


def literal(value: Any) -> str | None:
    """Python that equals `value` and needs only torch, if there is any."""
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if isinstance(value, complex) and not cmath.isfinite(value):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if value is ...:
        return "..."
    if value is None or type(value) in (bool, int, complex, str, bytes, torch.dtype):
        return repr(value)
    if isinstance(value, dict):
        pairs = [(literal(key), literal(item)) for key, item in value.items()]
        return None if any(None in pair for pair in pairs) else "{" + ", ".join(f"{k}: {v}" for k, v in pairs) + "}"
    if isinstance(value, list | tuple):
        items = [text for item in value if (text := literal(item)) is not None]
        return sequence(items, isinstance(value, tuple)) if len(items) == len(value) else None
    return None


def sequence(items: list[str], is_tuple: bool) -> str:
    if not is_tuple:
        return f"[{', '.join(items)}]"
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def guard(expression: str, value: Any) -> Guard:
    """A check that `expression` is still `value`, or as much like it as its text or its type can tell."""
    if (text := literal(value)) is not None and 'float("nan")' not in text:
        return expression, text
    if isinstance(value, torch.Tensor | torch.device):
        return f"{expression} is None", "False"
    # A tensor's values and device may change, so its text is no part of a check.
    if trees.tree_any(torch.is_tensor, value):
        mapped = f"{trees.IN_EMITTED_CODE}.tree_map_only(torch.Tensor, torch.is_tensor, {expression})"
        return guard(mapped, trees.tree_map_only(torch.Tensor, torch.is_tensor, value))
    if not any(it in repr(value) for it in (" at 0x", "tensor(")) and not isinstance(value, type | set | frozenset):
        return f"repr({expression})", repr(repr(value))
    if hasattr(value, "__name__"):
        return f"{expression}.__name__", repr(value.__name__)
    if isinstance(value, set | frozenset):
        return f"sorted(map(repr, {expression}))", repr(sorted(map(repr, value)))
    settings = {name: item for name, item in getattr(value, "__dict__", {}).items() if literal(item) is not None}
    if settings:
        return sequence([f"{expression}.{name}" for name in settings], True), str(literal(tuple(settings.values())))
    return f"type({expression}).__name__", repr(type(value).__name__)


def attribute(root: torch.nn.Module, path: str) -> str:
    """Python for the attribute with this dotted path: "self.layers[0].weight"."""
    text = "self"
    owner: Any = root
    for name in filter(None, path.split(".")):
        if name.isidentifier() and not keyword.iskeyword(name):
            text += f".{name}"
        elif isinstance(owner, torch.nn.Sequential | torch.nn.ModuleList) and name in vars(owner)[LAYERS]:
            text += f"[{list(vars(owner)[LAYERS]).index(name)}]"
        else:
            text = f"{text}[{name}]" if type(owner) is list else f"getattr({text}, {name!r})"
        owner = owner[int(name)] if type(owner) is list else getattr(owner, name, None)
    return text


def stem(wish: str) -> str:
    """An ASCII identifier like it."""
    word = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_") or "value"
    return f"layer_{word}" if word[0].isdigit() else word


def short_name(path: str, most: int) -> str:
    """For a part that may be one of many like it: the last names of its path, after any number. It may be empty."""
    names = list(itertools.takewhile(lambda name: name and not name.isdigit(), reversed(path.split("."))))
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", "_".join(reversed(names[:most])))
    return stem(words.lower()) if names else ""


class Names:
    """Hands out distinct ASCII identifiers that hide nothing the emitted `forward` needs."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = {*taken, *keyword.kwlist, *vars(builtins), "self", "device", "torch", "triton", "tl"}
        self.counts: Counter[str] = Counter()
        self.taken.update(_core.host_names())

    def fresh(self, wish: str) -> str:
        name = word = stem(wish)
        while name in self.taken:
            self.counts[word] += 1
            name = f"{word}_{self.counts[word]}"
        self.taken.add(name)
        return name
