"""A decoding step on a paged cache, whose attention gathers the pages as it reads them."""

import math
import re

import pytest
from emitted import Compiled

PAGED = """import torch
import torch.nn.functional as F

class Model(torch.nn.Module):
    def forward(self, q, k, v, keys, values, table, lengths):
        page, slot = table.gather(1, lengths[:, None] // 16)[:, 0], lengths % 16
        keys[{write}], values[{write}] = k, v
        k, v = ({read} for it in (keys, values))
        mask = torch.arange(k.shape[2], device=q.device) <= lengths[:, None, None, None]
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

def get_inputs():
    tensors = [torch.randn(shape).half() for shape in [(3, 8, 1, 32), (3, 2, 32), (3, 2, 32), {cache}, {cache}]]
    return [*tensors, torch.randperm(70)[:60].view(3, 20).int(), torch.tensor([300, 5, 130])]
"""
SLOTS = "(table[..., None] * 16 + torch.arange(16, device=q.device)).flatten(1)"
LAYOUTS = {
    "heads in a slot": ((70, 16, 2, 32), "page, slot", "it[table].flatten(1, 2).transpose(1, 2)"),
    "slots in a head": ((70, 2, 16, 32), "page, :, slot", "it[table].transpose(1, 2).flatten(2, 3)"),
    "flat": ((1120, 2, 32), "page * 16 + slot", f"it[{SLOTS}].transpose(1, 2)"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_page_is_copied(layout):
    cache, write, read = LAYOUTS[layout]
    compiled = Compiled(PAGED.format(cache=cache, write=write, read=read)).use_shapes(None)
    compilation = compiled.compile()
    shapes = re.findall(r"new_empty\(\((.*?)\)", compilation["source"])
    assert max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes) < 3 * 320 * 2 * 32
    assert compiled.faults(compilation) == []
