"""Rewrites a network's first convolution, whose three channels are too few for the library's fast kernels.

One whose windows tile its input, as a vision transformer's do, is a linear layer: the kernel that casts the images cuts
the patches out. One of stride 2 reads blocks of pixels as channels (space to depth), and gives two pixels at a time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from kernelwright.compat.torch.dynamo import traced_value

_FEWEST_IN_A_PATCH = 16  # pixels
_STRIDE, _BLOCK, _CHANNELS = 2, (2, 4), 4


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, is_contiguous: bool) -> torch.Tensor:
    patches = x.unflatten(3, (-1, weight.shape[3])).unflatten(2, (-1, weight.shape[2])).permute(0, 2, 4, 1, 3, 5)
    result = F.linear(patches.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)
    return result.contiguous() if is_contiguous else result


def _blocks(x: torch.Tensor, left: int, top: int, rows: int, columns: int) -> torch.Tensor:
    """Padded, and with each block of pixels as one."""
    (height, width), (channels, *sizes) = _BLOCK, x.shape[1:]
    padding = left, columns * width - left - sizes[1], top, rows * height - top - sizes[0], 0, _CHANNELS - channels
    x = F.pad(x, padding).unflatten(3, (columns, width)).unflatten(2, (rows, height))
    return x.permute(0, 2, 4, 3, 5, 1).flatten(3).permute(0, 3, 1, 2)


def _folded(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, padding: Any, sizes: Any) -> torch.Tensor:
    pixels = _BLOCK[1] // _STRIDE
    taps = -(-weight.shape[2] // _BLOCK[0]), -(-(weight.shape[3] + _BLOCK[1] - _STRIDE) // _BLOCK[1])
    x = _blocks(x, padding[1], padding[0], sizes[0] + taps[0] - 1, sizes[1] // pixels + taps[1] - 1)
    shifted = torch.cat([_blocks(weight, pixel * _STRIDE, 0, *taps) for pixel in range(pixels)])
    result = F.conv2d(x, shifted, None if bias is None else bias.repeat(pixels))
    return result.permute(0, 2, 3, 1).reshape(-1, *sizes, len(weight)).permute(0, 3, 1, 2)


def _replacement(node: Node) -> tuple[Any, ...] | None:
    """A function, and its arguments after the convolution's tensors."""
    if len(node.args) != 7 or node.kwargs:
        return None
    x, weight, result = (traced_value(it) for it in (*node.args[:2], node))  # type: ignore[arg-type]
    stride, padding, *rest = (tuple(it) if isinstance(it, list | tuple) else it for it in node.args[3:])
    is_fixed = x.dim() == 4 and all(isinstance(it, int) for it in (*x.shape[1:], *weight.shape))
    if not is_fixed or result.itemsize != 2 or rest != [(1, 1), 1] or not isinstance(padding, tuple):
        return None
    height, width = weight.shape[2:]
    is_whole = x.shape[2] % height == x.shape[3] % width == 0 and height * width >= _FEWEST_IN_A_PATCH
    if is_whole and (stride, padding) == ((height, width), (0, 0)):
        return _linear, result.is_contiguous()
    is_channels_last = not result.is_contiguous() and result.shape[3] * _STRIDE % _BLOCK[1] == 0
    if stride == (_STRIDE, _STRIDE) and x.shape[1] <= _CHANNELS and is_channels_last and len(padding) == 2:
        return _folded, padding, tuple(result.shape[2:])
    return None


def rewrite(module: GraphModule) -> None:
    """In the graph that Dynamo gives."""
    for node in module.graph.find_nodes(op="call_function", target=torch.conv2d):
        if replacement := _replacement(node):
            with module.graph.inserting_before(node):
                call = module.graph.call_function(replacement[0], (*node.args[:3], *replacement[1:]))
            node.replace_all_uses_with(call, propagate_meta=True)
            module.graph.erase_node(node)
    module.recompile()
