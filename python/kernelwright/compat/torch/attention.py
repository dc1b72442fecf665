"""The operators that autograd takes attention as, and what they do that PyTorch does not document."""

import math

import torch
from torch import Tensor

_LIBRARIES = ("flash_attention", "flash_attention_for_cpu", "cudnn_attention", "efficient_attention")
FORWARD = tuple(getattr(torch.ops.aten, f"_scaled_dot_product_{name}").default for name in _LIBRARIES)
BACKWARD = tuple(getattr(torch.ops.aten, f"_scaled_dot_product_{name}_backward").default for name in _LIBRARIES)
FLASH = (FORWARD[0], BACKWARD[0])
FLASH_STATE = 6  # which of its results is the generator's state
_WORD = 0xFFFFFFFF


def as_fused_kernels_read(bias: Tensor) -> Tensor:
    """On a GPU they take scores as powers of two, where the lowest numbers overflow."""
    return bias.masked_fill(bias.float() < -2.3e38, -torch.inf)


def kept_by_dropout(state: Tensor, heads: Tensor, queries: int, keys: int, probability: float) -> Tensor:
    """The weights that FlashAttention keeps, [*heads.shape, queries, keys]. `heads` count through the batch.

    `state` has the generator's seed and offset, as int64. Each weight gets a byte of Philox 4x32 with seven rounds.
    """
    seed, offset = state[0], state[1]
    lane = torch.arange(32, device=state.device)
    start = offset + heads[..., None, None, None] * 32 + lane
    rows, columns = (torch.arange(-(-count // by), device=state.device) for count, by in ((queries, 16), (keys, 32)))
    words = torch.broadcast_tensors(start & _WORD, start >> 32 & _WORD, rows[:, None, None], columns[:, None])
    for turn in range(7):
        a, b = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        first, second = seed + turn * 0x9E3779B9, (seed >> 32) + turn * 0xBB67AE85
        words = [it & _WORD for it in (b >> 32 ^ words[1] ^ first, b, a >> 32 ^ words[3] ^ second, a)]
    most = math.floor((1 - probability) * 255)
    kept = torch.stack([word >> shift & 255 <= most for word in words for shift in (0, 8, 16, 24)], -1)
    # A lane's number and a byte's place each give part of the query and part of the key.
    kept = kept.reshape(-1, len(rows), len(columns), 8, 4, 4, 2, 2).permute(0, 1, 6, 3, 2, 5, 4, 7)
    return kept.reshape(*heads.shape, 16 * len(rows), 32 * len(columns))[..., :queries, :keys]
