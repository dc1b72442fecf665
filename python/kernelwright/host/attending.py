"""Attention over padded keys, where it is left to PyTorch."""

import torch


def attention_among(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    is_real: torch.Tensor,
    is_seen: torch.Tensor | None,
    scale: float | None,
) -> torch.Tensor:
    """Keys that are not real count for nothing, whatever they hold."""
    key, value = (torch.where(is_real.mT, it, 0) for it in (key, value))
    mask = is_real if is_seen is None else is_real & is_seen
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
