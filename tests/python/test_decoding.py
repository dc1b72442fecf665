"""The kernels of a decoding step: matmuls of few rows, and attention of few queries over a cache."""

import pytest
from emitted import Compiled, small_chip
from operator_cases import lines, normal, task_text

DECODER = """import torch
import torch.nn.functional as F
from torch import nn

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(512), nn.RMSNorm(512)
        self.qkv, self.out = nn.Linear(512, 768, False), nn.Linear(512, 512, False)
        self.gate, self.up, self.down = (nn.Linear(512, 512, False) for _ in range(3))
        for name in ("keys", "values"):
            self.register_buffer(name, torch.randn({batch}, 2, 300, 64))

    def forward(self, x, at, mask):
        q, k, v = (it.unflatten(1, (-1, 1, 64)) for it in self.qkv(self.first(x)).split([512, 128, 128], 1))
        self.keys.index_copy_(2, at, k.roll(32, 3) * 0.5)
        self.values[:, :, at] = v
        y = F.scaled_dot_product_attention(q.roll(32, 3) * 0.5, self.keys, self.values, mask, enable_gqa=True)
        x = x + self.out(y.flatten(1))
        return x + self.down(F.silu(self.gate(h := self.second(x))) * self.up(h))

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()]).bfloat16()

    def forward(self, x, at):
        for layer in self.layers:
            x = layer(x, at, torch.arange(300, device=x.device)[None] <= at)
        return x

def get_inputs():
    return [torch.randn({batch}, 512).bfloat16(), torch.tensor([170])]
"""


@pytest.mark.parametrize("batch", [1, 5])
def test_a_decoding_step_copies_no_cache_and_overlaps_its_launches(batch):
    compiled = Compiled(DECODER.format(batch=batch), frozen=True).use_shapes(None)
    compilation = compiled.compile(chip=small_chip(8))
    assert batch > 1 or any("second, gate, silu, up" in line for line in compilation["explanation"])
    assert f"empty(({batch}, 2, 300, 64)" not in compilation["source"]
    assert "launch_pdl=True" in compilation["source"]
    assert compiled.faults(compilation) == []


MASKS = lines("""
    None; keys <= at; (keys > at - 90) & (keys <= at); keys < 0; keys % 200 == 0
    (keys >= at - 70 * torch.arange(4, device=q.device)[:, None, None])
""")


@pytest.mark.parametrize("heads", [1, 4], ids=["grouped", "one query"])
def test_attention_may_be_split_over_its_keys_and_skip_those_that_are_masked(heads):
    inputs = {**normal(q=(1, 4, 1, 16), k=(1, heads, 420, 16)), "at": "torch.tensor([[290]])"}
    calls = [f"F.scaled_dot_product_attention(q + {i}, k, -k, {mask}, enable_gqa=True)" for i, mask in enumerate(MASKS)]
    compiled = Compiled(
        task_text(inputs, ["(keys := torch.arange(420, device=q.device)[None]) + 1", *calls])
    ).use_shapes(None)
    steps = compiled.compile(chip=small_chip(8))["schedules"]
    chosen = []
    for turn in range(3):
        chosen += [names[min(turn, len(names) - 1)] for names in steps.values()]
        assert (
            compiled.faults(compiled.compile(None, dict(zip(steps, chosen[-len(steps) :], strict=True)), small_chip(8)))
            == []
        )
    assert any("parts" in name and "skipping" in name for name in chosen)


def test_a_sliding_window_skips_the_blocks_that_it_hides():
    window = "((at := torch.arange(256, device=x.device))[:, None] - at).abs() < 20"
    inputs = {"x": "torch.randn(3, 1, 1, 256, 16)"}
    compiled = Compiled(task_text(inputs, [f"F.scaled_dot_product_attention(*x, {window})"])).use_shapes(None)
    compilation = compiled.compile(chip=small_chip(8))
    assert "first_seen" in compilation["source"] and compiled.faults(compilation) == []
