"""Reduces outputs, in slices, to the statistics from which the supervisor decides."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.linalg import vector_norm

from kernelwright.worker.tensors.layouts import bits_of

_SLICE = 1 << 26
_SMALL = 1 << 18
_ENOUGH_HISTORIES = 32  # elements that fall independently, so that a third value would have shown


def slices(*tensors: torch.Tensor, dtype: torch.dtype | None = None) -> Iterator[list[torch.Tensor]]:
    dtype = dtype or (torch.float64 if tensors[0].element_size() == 8 else torch.float32)
    step = _SLICE * 4 // dtype.itemsize
    flat = [tensor.reshape(-1) for tensor in tensors]
    for start in range(0, len(flat[0]), step):
        yield [tensor[start : start + step].to(dtype) for tensor in flat]


def _total_and_worst(*values: torch.Tensor) -> list[float]:
    return torch.stack([vector_norm(part, order) for part in values for order in (1, math.inf)]).tolist()


class _Size:
    def __init__(self, elements: int) -> None:
        self.elements, self.mean, self.worst = elements, 0.0, 0.0

    def add(self, total: float, worst: float) -> None:
        self.mean += total / self.elements
        self.worst = max(self.worst, worst)

    def plain(self) -> dict[str, float]:
        return {"mean": self.mean, "worst": self.worst}


def count_nonfinite(tensor: torch.Tensor) -> int:
    if not tensor.is_floating_point():
        return 0
    return sum(0 if part.sum().isfinite() else int((~part.isfinite()).sum()) for (part,) in slices(tensor))


def difference(got: torch.Tensor, wanted: torch.Tensor, tolerances: list[float]) -> dict[str, Any]:
    """`outside` counts, for each tolerance, the elements that `allclose` refuses. Integers differ by 1 or by 0."""
    if not wanted.is_floating_point():
        got, wanted = bits_of(got) != bits_of(wanted), torch.zeros_like(wanted, dtype=torch.bool)
    size, outside, unlike, worst_at = _Size(wanted.numel()), [0] * len(tolerances), 0, 0
    start = 0
    for ours, theirs in slices(got, wanted):
        gap = ours - theirs
        total, worst = _total_and_worst(gap)
        if not math.isfinite(total):
            alike = (ours == theirs) | (ours.isnan() & theirs.isnan())
            unlike += int((~gap.isfinite() & ~alike).sum())
            gap, theirs = gap.nan_to_num(0, 0, 0), theirs.nan_to_num(0, 0, 0)
            total, worst = _total_and_worst(gap.double())
        if worst > size.worst:
            worst_at = start + int(gap.abs_().argmax())
        size.add(total, worst)
        for index, tolerance in enumerate(tolerances):
            if worst > tolerance:
                outside[index] += int(torch.count_nonzero(gap.abs().sub_(theirs.abs(), alpha=tolerance) > tolerance))
        start += len(gap)
    return {"size": size.plain(), "outside": outside, "unlike_nonfinite": unlike, "worst_at": worst_at}


def excess(got: torch.Tensor, wanted: torch.Tensor) -> dict[str, float]:
    """The size of the difference, in as few passes as possible."""
    if not wanted.is_floating_point():
        return dict(difference(got, wanted, [])["size"])
    size = _Size(wanted.numel())
    for ours, theirs in slices(got, wanted):
        gap = ours - theirs
        total, worst = _total_and_worst(gap)
        if not math.isfinite(total):
            gap[(ours == theirs) | (ours.isnan() & theirs.isnan())] = 0
            total, worst = _total_and_worst(gap.nan_to_num(math.inf, math.inf, math.inf))
        size.add(total, worst)
    return size.plain()


def excesses(got: list[torch.Tensor], wanted: list[torch.Tensor]) -> list[dict[str, float]]:
    """`excess` for each pair. Small ones are reduced together, since launches would take longer than the work."""
    first = wanted[0]
    if first.is_floating_point() and 0 < first.numel() <= _SMALL and all(t.shape == first.shape for t in wanted):
        ((ours, theirs),) = slices(torch.stack(got), torch.stack(wanted))
        gaps = (ours - theirs).view(len(wanted), -1)
        sizes = torch.stack([vector_norm(gaps, order, dim=1) for order in (1, math.inf)], 1).tolist()
        if all(math.isfinite(total) for total, _ in sizes):
            return [{"mean": total / first.numel(), "worst": worst} for total, worst in sizes]
    return [excess(ours, theirs) for ours, theirs in zip(got, wanted, strict=True)]


def are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.is_complex():
        first, second = torch.view_as_real(first), torch.view_as_real(second)
    return excess(first, second)["worst"] == 0


def errors(truth: torch.Tensor, *others: torch.Tensor) -> list[dict[str, float]]:
    """The size of `truth`, then of each other tensor's error, over the elements where they are finite."""
    sizes = [_Size(truth.numel()) for _ in range(1 + len(others))]
    for exact, *parts in slices(truth, *others, dtype=torch.float64):
        gaps = [exact, *(part - exact for part in parts)]
        figures = _total_and_worst(*gaps)
        if not math.isfinite(sum(figures)):
            figures = _total_and_worst(*(gap.nan_to_num(0, 0, 0) for gap in gaps))
        for index, size in enumerate(sizes):
            size.add(*figures[2 * index : 2 * index + 2])
    return [size.plain() for size in sizes]


def sample(tensor: torch.Tensor, seed: int, count: int = 1 << 16) -> torch.Tensor:
    """A copy of the elements at places that depend only on `seed` and the tensor's size."""
    flat = tensor.reshape(-1)
    if len(flat) <= count:
        return flat.clone(memory_format=torch.contiguous_format)
    generator = torch.Generator(flat.device).manual_seed(seed)
    return bits_of(flat)[torch.randint(len(flat), (count,), generator=generator, device=flat.device)].view(flat.dtype)


class Range:
    """The least and the greatest value that each element of an integer output has had."""

    def __init__(self, first: torch.Tensor) -> None:
        self.low = self.high = first.long()

    def add(self, *others: torch.Tensor) -> None:
        for other in (tensor.long() for tensor in others if tensor.shape == self.low.shape):
            self.low, self.high = self.low.minimum(other), self.high.maximum(other)

    def count_outside(self, values: torch.Tensor) -> int:
        return int(((values.long() < self.low) | (values.long() > self.high)).count_nonzero())


def distances(samples: list[torch.Tensor]) -> list[list[float]]:
    """The mean absolute difference between every two samples."""
    rows = torch.stack(samples).double().nan_to_num(1e30, 2e30, -2e30)
    return [(rows - row).abs().mean(1).tolist() for row in rows]


def gap_from_two_outcomes(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> dict[str, float] | None:
    """If no element of `theirs` takes more than two values, as after dropout: how far `ours` are from the nearer."""
    draws = torch.stack(theirs).double()
    low, high = draws.aminmax(dim=0)
    has_both = low != high
    if not has_both.any() or not ((draws == low) | (draws == high)).all():
        return None
    if (draws == low)[:, has_both].int().unique(dim=1).shape[1] < _ENOUGH_HISTORIES:
        return None
    answers = torch.stack(ours).double()
    gaps = torch.minimum((answers - low).abs(), (answers - high).abs())[:, has_both].nan_to_num(math.inf)
    return {"mean": float(gaps.mean()), "worst": float(gaps.max())}
