"""Explains a wrong answer by making mistakes in the reference, and measuring how near each comes to that answer."""

import contextlib
import functools
import linecache
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelwright.compat.torch.modes import TorchDispatchMode
from kernelwright.compat.torch.operators import formals_of
from kernelwright.compat.torch.trees import tree_map_only
from kernelwright.worker.answers.trial import Trial
from kernelwright.worker.calling.calls import named_state, tensors_in, with_tensors
from kernelwright.worker.diagnosis import mistakes
from kernelwright.worker.diagnosis.patterns import Gauge
from kernelwright.worker.loading import sources
from kernelwright.worker.tensors.operators import by_name, name_of

Hypothesis = tuple[dict[str, Any], Callable[[], list[torch.Tensor]]]

_MOST_CALLS = 200
_MOST_OPERANDS = 24
_CERTAIN = 2e-3  # of the answer's distance from the reference


@dataclass
class _Call:
    operator: Any
    given: mistakes.Given  # its tensors have no values
    result: Any
    source: str


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if len(self.calls) < _MOST_CALLS:
            hollow = functools.partial(torch.empty_like, device="meta")
            given, made = tree_map_only(torch.Tensor, hollow, (by_name(func, args, kwargs or {}), result))
            place = sources.running_line()
            self.calls.append(_Call(func, given, made, linecache.getline(*place).strip() if place else ""))
        return result


class _Mutant(TorchDispatchMode):
    def __init__(self, numbers: list[int], mistake: mistakes.Mistake) -> None:
        super().__init__()
        self._numbers, self._mistake, self._count = numbers, mistake, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._count += 1
        if self._count - 1 not in self._numbers:
            return func(*args, **(kwargs or {}))

        def call(given: mistakes.Given) -> Any:
            declared = formals_of(func)
            named = {it.name: given[it.name] for it in declared if it.kwarg_only}
            return func(*(given[it.name] for it in declared if not it.kwarg_only), **named)

        return self._mistake.make(call, by_name(func, args, kwargs or {}))


def _misread(tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    if tensor.dim() >= 2 and min(tensor.shape[-2:]) > 1:
        rows, columns = tensor.shape[-2:]
        yield "transposed_operand", tensor.reshape(*tensor.shape[:-2], columns, rows).mT.contiguous()
    if tensor.is_floating_point():
        yield "missing_term", torch.zeros_like(tensor)
    yield "missing_factor", torch.ones_like(tensor)
    if tensor.numel() and not tensor.is_contiguous():
        yield "ignored_strides", tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def _of_operands(trial: Trial) -> Iterator[Hypothesis]:
    reference = trial.reference

    def with_weights(values: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        with reference.with_weights(values):
            return trial.run()

    def seeded(names: list[str]) -> Hypothesis:
        values = {name: reference.seeded[name] for name in names}
        return {"kind": "seeded_weights", "operands": names}, functools.partial(with_weights, values)

    for name, tensor in named_state(reference.model)[:_MOST_OPERANDS]:
        with contextlib.suppress(RuntimeError):
            for kind, values in _misread(tensor.detach()):
                yield {"kind": kind, "operands": [name]}, functools.partial(with_weights, {name: values})
    biases = {name: torch.zeros_like(tensor) for name, tensor in named_state(reference.model) if "bias" in name}
    if len(biases) > 1:
        yield {"kind": "missing_term", "operands": list(biases)}, functools.partial(with_weights, biases)
    yield from (seeded([name]) for name in list(reference.seeded)[:_MOST_OPERANDS])
    if len(reference.seeded) > 1:
        yield seeded([name for name in reference.seeded if "bias" not in name])
        yield seeded(list(reference.seeded))
    tensors = tensors_in(trial.arguments)
    for at, name in enumerate(reference.names_of(trial.arguments)[:_MOST_OPERANDS]):
        with contextlib.suppress(RuntimeError):
            for kind, values in _misread(tensors[at]):
                arguments = with_tensors(trial.arguments, [*tensors[:at], values, *tensors[at + 1 :]])
                if tensors[at].is_floating_point() or reference.takes(arguments):
                    yield {"kind": kind, "operands": [name]}, functools.partial(trial.run, None, arguments)


def _of_operators(trial: Trial) -> Iterator[Hypothesis]:
    trial.run(recorder := _Recorder())
    calls = recorder.calls

    def making(numbers: list[int], mistake: mistakes.Mistake) -> Hypothesis:
        call = calls[numbers[0]]
        facts = {"kind": mistake.kind, "operator": name_of(call.operator).strip("_"), "source": call.source}
        return {**facts, "numbers": mistake.numbers}, lambda: trial.run(_Mutant(numbers, mistake))

    for number, call in enumerate(calls):
        yield from (making([number], it) for it in mistakes.omissions_of(call.operator, call.given, call.result))
    alike: defaultdict[Any, list[int]] = defaultdict(list)  # one kernel, with its one mistake, may serve them all
    for number, call in enumerate(calls):
        alike[call.operator, call.given.get("dtype")].append(number)
    for numbers in alike.values():
        for chosen in [numbers, *([number] for number in numbers if len(numbers) > 1)]:
            first = calls[chosen[0]]
            yield from (making(chosen, mistake) for mistake in mistakes.particular_to(first.operator, first.given))


def nearest_mistakes(trial: Trial, output: int, seconds: float) -> list[dict[str, Any]]:
    """Those that come nearer to the answer than the reference does, each with the distance that is `leftover`."""
    gauge, found = Gauge(trial.got[output], trial.expected[output]), []
    kinds = (_of_operands, _of_operators) if gauge.got.any() else (_of_operators,)  # any factor could make it zero
    deadline = time.monotonic() + seconds
    with sdpa_kernel(SDPBackend.MATH), contextlib.suppress(Exception):  # which shows attention's operators
        for facts, run in (each for source in kinds for each in source(trial)):
            if time.monotonic() > deadline or not 0 < gauge.gap < float("inf"):
                break
            with contextlib.suppress(Exception):
                if (leftover := gauge.distance(run()[output])) < gauge.gap / 2:
                    found.append({**facts, "leftover": leftover})
                    if leftover < _CERTAIN * gauge.gap:
                        break
    return found
