"""The reference model, run so that every call starts from the same state."""

import contextlib
import copy
import math
import random
import secrets
from collections.abc import Iterator
from typing import Any

import torch

from kernelwright.worker import layouts, truth, variation
from kernelwright.worker.calls import Named, named_state, outputs_of, tensors_in, with_tensors
from kernelwright.worker.task import Task, seed_all

_MIN_ROWS = 4


def twin_of(model: torch.nn.Module) -> torch.nn.Module:
    """A copy with buffers of its own that shares the parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


class Reference:
    def __init__(self, task: Task, device: str) -> None:
        self.task, self.device = task, device
        self.model = task.build_model(device)
        self.updated: list[str] = []  # buffers that a call changes
        self.changes_inputs = False
        self._own_weights: list[tuple[torch.Tensor, torch.Tensor]] = []

    def survey(self, arguments: list[Any]) -> tuple[Named, bool]:
        """Learns what a call changes. Returns its outputs, and whether they are random."""
        if any(torch.nn.parameter.is_lazy(tensor) for _, tensor in named_state(self.model)):
            with self.task.blamed():
                self.model(*arguments)
        versions = [tensor._version for tensor in tensors_in(arguments)]
        before = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        seed_all(0)
        generators = self._generator_states()
        with self._state_kept(), self.task.blamed():
            outputs = [(name, self._detached(tensor)) for name, tensor in outputs_of(self.model(*arguments))]
            after = dict(self.model.named_buffers())
            self.updated = [name for name, old in before.items() if not torch.equal(after[name], old)]
        self.changes_inputs = versions != [tensor._version for tensor in tensors_in(arguments)]
        if self.updated and not self.changes_inputs:
            self._find_quiet_updates(arguments)
        return outputs, generators != self._generator_states()

    def _find_quiet_updates(self, arguments: list[Any]) -> None:
        """A running mean of zeros can be updated with zeros. From other values, it is seen to move."""
        buffers = dict(self.model.named_buffers())
        quiet = [
            name
            for name, it in buffers.items()
            if name not in self.updated and variation.is_varied(it) and not it.any()
        ]
        if not quiet:
            return
        with contextlib.suppress(Exception), self._state_kept():
            for name in quiet:
                buffers[name].fill_(1)
            self.model(*arguments)
            moved = {name for name, after in self.model.named_buffers() if name in quiet and (after != 1).any()}
            self.updated = [name for name in buffers if name in moved or name in self.updated]

    def run(self, arguments: Any, seed: int) -> Named:
        """The outputs, then the updated buffers."""
        if self.changes_inputs:
            arguments = layouts.remade(arguments, torch.clone)
        seed_all(seed)
        with self._state_kept(), self.task.blamed():
            outputs = [(name, self._detached(tensor)) for name, tensor in outputs_of(self.model(*arguments))]
            buffers = dict(self.model.named_buffers())
            return outputs + [(name, buffers[name].clone()) for name in self.updated]

    def run_in_float64(self, arguments: Any, seed: int) -> list[torch.Tensor]:
        tensors = tensors_in(arguments)
        working = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)
        wide = layouts.remade(arguments, truth.widened)
        with truth.in_float64(self.model, working):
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
        if not layouts.are_separate_and_dense(tensors):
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

    def set_weights(self, perturbed: bool, shared: set[str], seed: int) -> None:
        """Random weights that the candidate holds under no name of `shared` must stay as the seed made them."""
        for tensor, own in self._own_weights:
            tensor.copy_(own)
        self._own_weights = []
        seed_all(seed)
        for name, tensor in named_state(self.model) if perturbed else []:
            is_default = isinstance(tensor, torch.nn.Parameter) and variation.is_constant(tensor)
            if variation.is_varied(tensor) and (name in shared or is_default):
                self._own_weights.append((tensor, tensor.clone()))
                variation.perturb_weight(tensor)

    def _detached(self, output: torch.Tensor) -> torch.Tensor:
        """An output may be a view of an input or of the state, and those change."""
        return output.to(
            self.device, memory_format=torch.contiguous_format, copy=self._is_borrowed(output)
        ).contiguous()

    def _is_borrowed(self, output: torch.Tensor) -> bool:
        storage = output.untyped_storage()
        return not storage.resizable() or any(storage is tensor.untyped_storage() for tensor in self._changeable())

    def _changeable(self) -> list[torch.Tensor]:
        attributes = [value for module in self.model.modules() for value in vars(module).values()]
        return [*self.model.buffers(), *(value for value in attributes if isinstance(value, torch.Tensor))]

    @contextlib.contextmanager
    def _state_kept(self) -> Iterator[None]:
        attributes = [(module, dict(vars(module)), dict(module._buffers)) for module in self.model.modules()]
        contents = [(tensor, tensor.clone()) for tensor in self._changeable()]
        try:
            yield
        finally:
            for module, names, buffers in attributes:
                vars(module).clear()
                vars(module).update(names)
                module._buffers.update(buffers)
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
