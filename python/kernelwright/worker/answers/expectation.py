"""The reference model, run so that every call starts from the same state."""

import contextlib
import copy
import inspect
import math
import random
import secrets
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from kernelwright.compat.torch.modules import buffers_of
from kernelwright.compat.torch.tensors import storage_id
from kernelwright.worker.answers import truth
from kernelwright.worker.answers.domains import DomainCheck
from kernelwright.worker.answers.survey import Survey, is_marked, marking_fresh_memory
from kernelwright.worker.calling.calls import Named, named_state, named_weights, outputs_of, tensors_in, with_tensors
from kernelwright.worker.calling.counters import numbers_in
from kernelwright.worker.loading.task import Task, TaskError, seed_all
from kernelwright.worker.tensors import comparison, layouts, variation
from kernelwright.worker.tensors.operators import ALLOCATORS, Enough

_MIN_ROWS = 4
_SMALL_BYTES = 16 << 20
_NEITHER = 0.25


def twin_of(model: torch.nn.Module, updated: list[str] | None = None) -> torch.nn.Module:
    """A copy with buffers of its own that shares the parameters, but for those named as `updated`."""
    shared: list[Any] = [it for name, it in model.named_parameters() if name not in (updated or ())]
    # These cannot be copied, and never change.
    shared += [
        it for layer in model.modules() for it in vars(layer).values() if isinstance(it, torch.finfo | torch.iinfo)
    ]
    return copy.deepcopy(model, {id(it): it for it in shared})


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return comparison.sample(tensor, 0, 4096).view(torch.uint8)


class Reference:
    def __init__(self, task: Task, device: str) -> None:
        self.task, self.device = task, device
        self.model = task.build_model(device)
        self.seeded: dict[str, torch.Tensor] = {}  # what the weights that are now perturbed were

        # What the survey finds.
        self.operators: set[str] = set()
        self.updated: list[str] = []  # buffers and parameters that a call changes
        self.changed: list[int] = []  # and the arguments' storages that it changes
        self.activated: list[int] = []  # those of them that only an in-place activation changes
        self.partly_written: list[int] = []  # outputs
        self.is_random = self.is_stateful = self.uses_choices = False
        self.counts = False  # whether every call changes an attribute that is a Python integer
        self._domains = DomainCheck()

    def survey(self, arguments: list[Any]) -> Named:
        """Learns what a call does, and returns its outputs. The arguments may be changed."""
        if any(torch.nn.parameter.is_lazy(tensor) for _, tensor in named_state(self.model)):
            with self.task.blamed():
                self.model(*arguments)
        storages = layouts.storages_in(arguments)
        samples = list(map(_sample, storages))
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        attributes = [dict(vars(module)) for module in self.model.modules()]
        parameters = {name: _sample(it) for name, it in named_weights(self.model)}
        numbers = numbers_in(self.model)
        seed_all(0)
        generators = self._generator_states()
        self._domains = DomainCheck()
        with self._state_kept(), self.task.blamed():
            with self._domains, Survey() as seen:
                result = outputs_of(self.model(*arguments))
            outputs = [(name, self._detached(tensor)) for name, tensor in result]
            self.updated = [
                name
                for name, it in named_state(self.model)
                if (name in buffers and not layouts.have_same_bits(it, buffers[name]))
                or (name in parameters and (seen.writes(it) or not torch.equal(_sample(it), parameters[name])))
            ]
            self.is_stateful = bool(self.updated) or self._has_changed_attributes(attributes, seen)
            self.counts = any(old.get(name) is not value for old, name, value in numbers)
        self.is_random = generators != self._generator_states()
        self.operators, self.uses_choices = seen.operators, seen.uses_choices([tensor for _, tensor in result])
        self.changed = [
            index
            for index, storage in enumerate(storages)
            if seen.writes(storage) or not torch.equal(_sample(storage), samples[index])
        ]
        self.activated = [index for index in self.changed if seen.only_activates(storages[index])]
        del result
        self.counts = self.counts and self._keeps_counting(arguments)
        if any(name in parameters for name in self.updated):
            self.model = self.task.build_model(self.device)
        if self.updated:
            self._find_quiet_updates(arguments)
        # Looking takes PyTorch's deterministic algorithms, which can be very slow on a large task.
        is_small = sum(tensor.nbytes for tensor in [*storages, *dict(outputs).values()]) < _SMALL_BYTES
        if is_small or len(outputs) > 1 or seen.operators & {*ALLOCATORS, "_grouped_mm", "_scaled_grouped_mm"}:
            self._find_partly_written(arguments, len(outputs))
        return outputs

    def _has_changed_attributes(self, before: list[dict[str, Any]], seen: Survey) -> bool:
        return any(map(seen.writes, self._changeable())) or any(
            old.get(name) is not value
            for module, old in zip(self.model.modules(), before, strict=False)
            for name, value in vars(module).items()
        )

    def _keeps_counting(self, arguments: list[Any]) -> bool:
        """As opposed to noting, once, the size of a table that it has made."""
        with contextlib.suppress(Exception), self._state_kept(), DomainCheck():
            self.model(*arguments)
            numbers = numbers_in(self.model)
            self.model(*arguments)
            return any(attributes.get(name) != value for attributes, name, value in numbers)
        return True

    def _find_quiet_updates(self, arguments: list[Any]) -> None:
        """A running statistic can be updated with the zeros or ones that it has. From other values, it moves."""
        buffers = dict(self.model.named_buffers())
        floats = {name: it for name, it in buffers.items() if it.is_floating_point() and it.element_size() > 1}
        quiet = [name for name, it in floats.items() if name not in self.updated and ((it == 0) | (it == 1)).all()]
        if not quiet:
            return
        with contextlib.suppress(Exception), self._state_kept():
            for name in quiet:
                buffers[name].fill_(_NEITHER)
            self.model(*arguments)
            moved = {name for name, after in self.model.named_buffers() if name in quiet and (after != _NEITHER).any()}
            self.updated = [name for name, _ in named_state(self.model) if name in moved or name in self.updated]

    def _find_partly_written(self, arguments: list[Any], count: int) -> None:
        with contextlib.suppress(TaskError):
            plain, marked = self.run(arguments, 0), self._run_marked(arguments, 0)
            for index, ((_, usual), (_, tensor)) in enumerate(zip(plain[:count], marked, strict=False)):
                if usual.shape == tensor.shape and (marks := is_marked(tensor)).any():
                    # Rounding may carry an integer to the end of its range, but not from far away.
                    gaps = (tensor.double() - usual.double()).nan_to_num(2)
                    if (marks & ~is_marked(usual) & (gaps > 1)).any():
                        self.partly_written.append(index)

    def _run_marked(self, arguments: Any, seed: int) -> Named:
        with warnings.catch_warnings(action="ignore"):
            return self.run(arguments, seed, marking_fresh_memory())

    def unwritten(self, arguments: Any, seed: int) -> dict[int, torch.Tensor]:
        """For each output that has any, the elements that hold whatever the memory held."""
        marked = self._run_marked(arguments, seed) if self.partly_written else []
        return {index: is_marked(marked[index][1]) for index in self.partly_written}

    @property
    def has_indices(self) -> bool:
        return self._domains.checks > 0

    def takes(self, arguments: Any) -> bool:
        """Whether every index that they lead to is in range."""
        return not self.has_indices or self.runs_under(arguments, DomainCheck(self._domains))

    def runs_under(self, arguments: Any, mode: AbstractContextManager[Any]) -> bool:
        try:
            self.run(arguments, 0, mode)
        except Enough:
            pass
        except TaskError:
            return False
        return True

    def run(self, arguments: Any, seed: int, mode: AbstractContextManager[Any] | None = None) -> Named:
        """The outputs, then the storages of the arguments that it changes, then the updated state."""
        if self.changed:
            arguments = layouts.remade(arguments, torch.clone)
        storages = layouts.storages_in(arguments) if self.changed else []
        seed_all(seed)
        with self._state_kept(), self.task.blamed():
            with mode or contextlib.nullcontext():
                result = self.model(*arguments)
            outputs = [(name, self._detached(tensor)) for name, tensor in outputs_of(result)]
            state = dict(named_state(self.model)) if self.updated else {}
            changed = [self.argument_on(arguments, storages, index) for index in self.changed]
            return outputs + changed + [(name, state[name].clone()) for name in self.updated]

    def names_of(self, arguments: Any) -> list[str]:
        """For each tensor among them, the parameter of `forward` that it is passed in."""
        declared = inspect.signature(self.model.forward).parameters.values()
        names = [it.name for it in declared if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
        names += [f"{position + 1}" for position in range(len(names), len(arguments))]
        return [f"argument {name}" for name, value in zip(names, arguments, strict=False) for _ in tensors_in(value)]

    def argument_on(self, arguments: Any, storages: list[torch.Tensor], index: int) -> tuple[str, torch.Tensor]:
        """A storage, under the name of the first argument that is on it, and in its shape if it has one."""
        tensors, storage = tensors_in(arguments), storages[index]
        at = [storage_id(tensor) for tensor in tensors].index(storage_id(storage))
        fills = tensors[at].is_contiguous() and tensors[at].numel() == len(storage)
        return self.names_of(arguments)[at], outputs_of(storage.view(tensors[at].shape) if fills else storage)[0][1]

    def run_in_float64(
        self, arguments: Any, seed: int, mode: AbstractContextManager[Any] | None = None
    ) -> list[torch.Tensor]:
        floats = (it for it in tensors_in(arguments) if it.is_floating_point() and it.element_size() > 1)
        working = next((tensor.dtype for tensor in floats), torch.float32)
        wide = layouts.remade(arguments, truth.widened)
        with mode or contextlib.nullcontext(), truth.in_float64(self.model, working):
            return [tensor for _, tensor in self.run(wide, seed)]

    def run_rows_in_float64(
        self, arguments: Any, expected: list[torch.Tensor], share: float, needed: set[int]
    ) -> tuple[torch.Tensor, list[torch.Tensor]] | None:
        """The truth for about `share` of the batch, `needed` included, if rows prove to be independent."""
        tensors = tensors_in(arguments)
        batch = len(tensors[0]) if tensors and tensors[0].dim() else 0
        count = max(_MIN_ROWS, math.ceil(share * batch))
        if self.updated or 2 * count > batch or any(output.shape[:1] != (batch,) for output in expected):
            return None
        if self.partly_written or not layouts.are_separate_and_dense(tensors):
            return None
        drawn = torch.randint(batch, (count - 2,), generator=torch.Generator().manual_seed(secrets.randbits(60)))
        rows = torch.cat([torch.tensor([0, batch - 1, *needed]), drawn]).unique().to(self.device)
        batched = [index for index, tensor in enumerate(tensors) if tensor.shape[:1] == (batch,)]

        def run_on(chosen: torch.Tensor, sliced: list[int]) -> list[torch.Tensor]:
            parts = [layouts.ordered_like(t, t[chosen]) if index in sliced else t for index, t in enumerate(tensors)]
            return self.run_in_float64(with_tensors(arguments, parts), 0)

        half = len(rows) // 2
        for sliced in (batched, [0])[: len(batched)]:
            with contextlib.suppress(Exception):
                # A row that depends on its neighbours or on its position comes out differently in a smaller batch.
                found, again = run_on(rows, sliced), run_on(rows[half:], sliced)
                if all(
                    ours.shape == (len(rows), *theirs.shape[1:]) and _same(ours[half:], fewer)
                    for ours, fewer, theirs in zip(found, again, expected, strict=True)
                ):
                    return rows, found
        return None

    def restore_weights(self, only_integers: bool = False) -> bool:
        """Whether any had been perturbed."""
        state = dict(named_state(self.model))
        names = [name for name in self.seeded if not (only_integers and variation.is_varied(state[name]))]
        for name in names:
            state[name].copy_(self.seeded.pop(name))
        return bool(names)

    def perturb_weights(self, shared: set[str], baked: set[str], shifts: bool) -> None:
        """Random weights that the candidate holds under no name of `shared` must stay as the seed made them."""
        for name, tensor in named_state(self.model):
            is_float = variation.is_varied(tensor)
            is_counter = tensor.numel() == 1 and tensor.element_size() >= 4 and not is_float
            if name in baked or tensor.dtype == torch.bool or is_counter or not tensor.numel():
                continue
            is_weight = isinstance(tensor, torch.nn.Parameter) or tensor.element_size() == 1
            if name in shared or (is_weight and variation.is_constant(tensor)):
                self.seeded[name] = tensor.clone()
                variation.perturb_weight(tensor, shifts) if is_float else variation.perturb_integers(tensor)

    @contextlib.contextmanager
    def with_weights(self, values: dict[str, torch.Tensor]) -> Iterator[None]:
        originals = [(tensor, tensor.data, values[name]) for name, tensor in named_state(self.model) if name in values]
        try:
            for tensor, _, value in originals:
                tensor.data = value
            yield
        finally:
            for tensor, data, _ in originals:
                tensor.data = data

    def _detached(self, output: torch.Tensor) -> torch.Tensor:
        """An output may be a view of an input or of the state, and those change."""
        return output.to(
            self.device, memory_format=torch.contiguous_format, copy=self._is_borrowed(output)
        ).contiguous()

    def _is_borrowed(self, output: torch.Tensor) -> bool:
        storage = output.untyped_storage()
        held = [*self._changeable(), *(it for _, it in named_weights(self.model))]
        return not storage.resizable() or any(storage is tensor.untyped_storage() for tensor in held)

    def _changeable(self) -> list[torch.Tensor]:
        attributes = [value for module in self.model.modules() for value in vars(module).values()]
        updated = [it for name, it in self.model.named_parameters() if name in self.updated] if self.updated else []
        return [*self.model.buffers(), *updated, *(value for value in attributes if isinstance(value, torch.Tensor))]

    @contextlib.contextmanager
    def _state_kept(self) -> Iterator[None]:
        attributes = [(module, dict(vars(module)), dict(buffers_of(module))) for module in self.model.modules()]
        contents = [(tensor, tensor.clone()) for tensor in self._changeable()]
        try:
            yield
        finally:
            for module, names, buffers in attributes:
                vars(module).clear()
                vars(module).update(names)
                buffers_of(module).update(buffers)
            for tensor, content in contents:
                if tensor.shape == content.shape and 0 not in tensor.stride():
                    tensor.copy_(content)

    def _generator_states(self) -> list[bytes]:
        states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if self.device == "cuda" else [])]
        return [state.numpy().tobytes() for state in states] + [repr(random.getstate()).encode()]


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape or not first.is_floating_point():
        return torch.equal(first, second)
    scale = first.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(first, second, rtol=0, atol=1e-11 * scale + 1e-14, equal_nan=True)
