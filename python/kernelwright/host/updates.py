"""Gives tensors the values that `forward` leaves in them."""

import torch


def writable(tensor: torch.Tensor, updates: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    """What kernels write in its place: itself, unless it has other strides than they were built for."""
    dense = tensor.contiguous()
    updates += [] if dense is tensor else [(tensor, dense)]
    return dense


def overwrite(updates: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copies each value into its target, with one launch for each dtype."""
    for dtype in {target.dtype: None for target, _ in updates}:
        pairs = [pair for pair in updates if pair[0].dtype == dtype]
        torch._foreach_copy_([target for target, _ in pairs], [value for _, value in pairs])
