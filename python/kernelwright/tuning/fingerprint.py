"""Reduces a step's results to a few numbers, by which C++ checks schedules against each other."""

import math

import torch

Fingerprint = list[list[float | None]]  # None for what is not finite

_SEGMENTS = 64
_SAMPLES = 256


def sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """About `count` elements, at an odd stride so that they do not all fall on one place in a tile."""
    flat = tensor.reshape(-1)
    return flat[:: flat.numel() // count | 1].double()


def _parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    flat = tensor.reshape(-1)
    parts = [torch.cat([sample(flat, _SAMPLES), flat[-_SEGMENTS:].double()])]
    if flat.is_floating_point() and flat.numel() > _SAMPLES:
        segments = flat[: flat.numel() // _SEGMENTS * _SEGMENTS].view(_SEGMENTS, -1)
        parts.append(torch.linalg.vector_norm(segments, dim=1, dtype=torch.promote_types(flat.dtype, torch.float32)))
    return parts


def of(tensors: list[torch.Tensor]) -> Fingerprint:
    parts = [part for tensor in tensors for part in _parts(tensor)]
    return [[number if math.isfinite(number) else None for number in part.tolist()] for part in parts]
