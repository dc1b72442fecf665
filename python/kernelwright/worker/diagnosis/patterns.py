"""Says where the wrong elements of an output lie, and how they relate to the right ones."""

import math
from typing import Any

import torch

from kernelwright.worker.tensors import comparison
from kernelwright.worker.tensors.layouts import bits_of

_MOST_SORTED = 1 << 24


def _agrees(got: torch.Tensor, wanted: torch.Tensor, threshold: float) -> torch.Tensor:
    if not wanted.is_floating_point():
        return bits_of(got) == bits_of(wanted)
    parts = [torch.isclose(a, b, rtol=0, atol=threshold, equal_nan=True) for a, b in comparison.slices(got, wanted)]
    return torch.cat(parts).view(wanted.shape)


def _region(places: torch.Tensor) -> dict[str, Any]:
    axes = []
    for axis, extent in enumerate(places.shape):
        hit = places.view(math.prod(places.shape[:axis]), extent, -1).any(2).any(0).view(torch.uint8)
        first, last = int(hit.argmax()), extent - 1 - int(hit.flip(0).argmax())
        axes.append({"extent": extent, "first": first, "last": last})
    return {
        "count": int(places.count_nonzero()),
        "first": int(places.view(-1).view(torch.uint8).argmax()),
        "axes": axes,
    }


def _example(got: torch.Tensor, wanted: torch.Tensor, at: int) -> dict[str, Any]:
    index = [at // math.prod(got.shape[axis + 1 :]) % extent for axis, extent in enumerate(got.shape)]
    values = [tensor.reshape(-1)[at].item() for tensor in (got, wanted)]
    digits = next((n for n in (4, 6, 9) if len({f"{value:.{n}g}" for value in values}) == 2), 17)
    texts = [f"{value:.{digits}g}" if isinstance(value, float) else str(value) for value in values]
    return {"index": index, "got": texts[0], "wanted": texts[1]}


class Gauge:
    """The mean distance from an answer, over a sample of the elements where it and the reference are finite."""

    def __init__(self, got: torch.Tensor, wanted: torch.Tensor) -> None:
        self._shape = got.shape
        ours, theirs = (comparison.sample(tensor, 0).double() for tensor in (got, wanted))
        self._finite = ours.isfinite() & theirs.isfinite()
        self.got, self.wanted = ours[self._finite], theirs[self._finite]
        self.gap = self._distance(self.wanted)

    def _distance(self, values: torch.Tensor) -> float:
        return float((self.got - values).abs().nan_to_num(math.inf).mean()) if len(values) else math.inf

    def distance(self, other: torch.Tensor) -> float:
        fits = other.shape == self._shape
        return self._distance(comparison.sample(other, 0).double()[self._finite]) if fits else math.inf

    def fits(self) -> dict[str, Any]:
        factor = float(self.got @ self.wanted / (self.wanted @ self.wanted))
        offset = float((self.got - self.wanted).mean())
        return {
            "factor": {"value": factor, "leftover": self._distance(factor * self.wanted)},
            "offset": {"value": offset, "leftover": self._distance(self.wanted + offset)},
        }


def pattern(got: torch.Tensor, wanted: torch.Tensor, thresholds: list[float]) -> dict[str, Any] | None:
    """Of the elements that are off by more than the first of `thresholds` that any passes."""
    got, wanted = torch.atleast_1d(got, wanted)
    for threshold in thresholds:
        if (wrong := ~_agrees(got, wanted, threshold)).any():
            break
    else:
        return None
    region, gauge = _region(wrong), Gauge(got, wanted)
    is_small = 1 < wanted.numel() <= _MOST_SORTED
    sorted_values = [tensor.reshape(-1).double().sort().values for tensor in (got, wanted) if is_small]
    poisoned = _region(wrong & (bits_of(got) == -1))
    places = dict.fromkeys(
        [(poisoned if poisoned["count"] else region)["first"], comparison.difference(got, wanted, [])["worst_at"]]
    )
    return {
        "wrong": region,
        "poisoned": poisoned,
        "zero": _region(wrong & (bits_of(got) << int(got.is_floating_point()) == 0)),
        "nonfinite": max(0, comparison.count_nonfinite(got) - comparison.count_nonfinite(wanted)),
        "examples": [_example(got, wanted, at) for at in places if wrong.view(-1)[at]],
        "transposed": is_small
        and wanted.dim() >= 2
        and bool(_agrees(got.reshape(-1), wanted.mT.reshape(-1), threshold).all()),
        "permuted": is_small and bool((sorted_values[0] - sorted_values[1]).abs().mean() < gauge.gap / 1000),
        "gap": gauge.gap,
        **gauge.fits(),
    }
