"""A network's memory and launches: channels last, concatenations in place, and kernels that ride on others."""

import random
import re

import pytest
import torch
from emitted import DEVICE, Compiled, small_chip
from fuzz import NETWORK_FAMILIES, check_seed
from operator_cases import lines, normal, task_text

LAYERS = lines("""
    self.a = nn.Conv2d(3, 8, 3, padding=1); self.b = nn.Conv2d(8, 8, 3, padding=1); self.c = nn.Conv2d(8, 6, 1)
    self.deep = nn.Conv2d(8, 8, 3, padding=1, groups=8); self.up = nn.ConvTranspose2d(8, 4, 2, 2)
    self.wide = nn.Conv2d(14, 4, 1); self.fc = nn.Linear(8, 5); self.n = nn.BatchNorm2d(8); self.m = nn.BatchNorm2d(8)
""")
NETWORKS = {
    "residual": ["self.fc((self.m(self.b(y := self.n(self.a(x)).relu())) + y).relu().mean((2, 3)))"],
    "depthwise": ["self.c(self.m(self.deep(F.max_pool2d(self.n(self.a(x)), 2))))"],
    "upsampled": ["self.up(self.a(x).softmax(1)).flatten(1)"],
    "positions": [
        "self.b(y := self.a(x)).flatten(2).argmax(2)",
        "F.max_pool2d(y, 3, 2, return_indices=True)",
        "y.argmax()",
    ],
    "dropout": ["self.b(F.dropout(self.a(x).relu(), 0.3))"],
    "branches": ["self.wide(torch.cat([self.b(y := self.a(x).relu()), self.c(y)], 1))"],
    "returned": ["torch.cat([self.c(y := self.a(x)).relu(), x, self.b(y)], 1)"],
}


def network(results, precision="tf32", layers=LAYERS, x=(2, 3, 6, 5), **options):
    return Compiled(task_text(normal(x=x), results, layers), precision, **options).use_shapes(None)


def calls_of(compilation):
    return re.findall(r"(?m)(?:= |^ +)((?:fused|run|pack|measure)_\w+)(?<!_kernel)\(", compilation["source"])


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_with_channels_last_follows_eager(name):
    compiled = network(NETWORKS[name], "float32" if name == "positions" else "tf32")
    compilation = compiled.compile()
    assert "channels" in compilation["decisions"]
    assert compiled.faults(compilation) == []
    assert compiled.faults(compiled.random_variant(random.Random(name))) == []


@pytest.mark.parametrize("name", ["depthwise", "branches"])
def test_frozen_weights_are_laid_out_once(name):
    compiled = network(NETWORKS[name], frozen=True)
    compilation = compiled.compile()
    launches = compilation["source"].partition("def launch_all")[2].partition("\n\n\n")[0]
    assert "_weight_packed" in launches and not re.search(r"weight_packed.* = ", launches)
    assert compiled.faults(compilation) == []


def test_only_the_first_convolution_has_its_input_copied():
    compilation = network(["self.c(self.b(self.b(self.a(x).relu()).relu()).relu())"]).compile()
    assert "new_empty((2, 6, 5, 8)" in compilation["source"]
    assert "new_empty((2, 8, 6, 5)" not in compilation["source"]
    assert len([call for call in calls_of(compilation) if not call.startswith("pack_")]) <= 4


def test_channels_last_with_any_batch_size():
    compiled = network(NETWORKS["residual"], dynamic_axes=["auto"])
    compilation = compiled.compile()
    assert "channels" in compilation["decisions"]
    assert compiled.use_shapes([(3, 3, 6, 5)]).faults(compilation) == []


def test_a_long_sum_over_taps_is_sliced():
    layers = ["self.a = nn.Conv2d(3, 520, 1)", "self.b = nn.Conv2d(520, 8, 3, padding=1)"]
    compiled = network(["self.b(self.a(x)).amax((2, 3))"], layers=layers, x=(1, 3, 3, 3))
    compilation = compiled.compile({"b": "arranged"})
    assert "new_empty((5, 1, 3, 3, 8)" in compilation["source"]
    assert compiled.faults(compilation) == []


def test_the_slices_of_a_long_sum_are_added_up_in_the_kernel_that_reads_them():
    compiled = network(["self.fc(x).relu()"], layers=["self.fc = nn.Linear(2048, 1000)"], x=(32, 2048))
    compilation = compiled.compile({"fc": "direct"})
    assert "new_empty((8, 32, 1000)" in compilation["source"]
    assert compilation["source"].count("num_warps=") == 2
    assert compiled.faults(compilation) == []


@pytest.mark.parametrize("nested", [False, True])
def test_a_dense_block_is_written_into_one_tensor(nested):
    layers = ["self.convs = nn.ModuleList(nn.Conv2d(3 + 4 * i, 4, 1) for i in range(5))"]
    more = "torch.cat([y, conv(y.relu())], 1)" if nested else "torch.cat(found := [*found, conv(y.relu())], 1)"
    compiled = network([f"(found := [y := x]) and [y := {more} for conv in self.convs][-1]"], layers=layers)
    compilation = compiled.compile()
    assert compilation["source"].partition("@triton.jit")[0].count(" = torch.empty(") == 1
    assert compiled.faults(compilation) == []
    assert compiled.faults(compiled.compile({"joins": "fused"})) == []


def test_many_pieces_need_no_library_call():
    compiled = network(["torch.stack([x[0] * i for i in range(18)], 1)", "torch.cat([x] * 17)"], x=(2, 3, 16))
    compilation = compiled.compile()
    assert (compilation["library_calls"], compiled.faults(compilation)) == ([], [])


def test_results_that_begin_alike_do_not_share_memory():
    compiled = network(["torch.cat([a := self.fc(x), b := x @ x.T[:, :5]])", "torch.cat([a, b, a + b])"], x=(6, 8))
    compilation = compiled.compile()
    assert "_place = " in compilation["source"]
    with torch.no_grad():
        first, second = compiled.load(compilation)(*compiled.inputs)
    assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()
    assert compiled.faults(compilation) == []


@pytest.mark.parametrize(
    ("result", "x", "layer"),
    [
        ("torch.cat([x[:, :8], self.a(x).relu()], 1)", (20, 64), "nn.Linear(64, 24, dtype=torch.float16)"),
        ("torch.cat([x, self.a(x).relu()], 1)", (2, 3, 9, 8), "nn.Conv2d(3, 8, 3, padding=1, dtype=torch.float16)"),
    ],
    ids=["matmul", "convolution"],
)
def test_templates_write_in_place(result, x, layer):
    compiled = Compiled(task_text({"x": f"torch.randn({x}).half()"}, [result], [f"self.a = {layer}"])).use_shapes(None)
    compilation = compiled.compile(chip=small_chip(2), target="cuda")
    assert "_place = " in compilation["source"] and "@triton.jit\ndef fused_a" not in compilation["source"]
    assert compiled.faults(compilation) == []


def test_running_statistics_take_no_launch_of_their_own():
    layers = [
        "self.all = nn.Sequential(*(m for _ in range(4) for m in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))))"
    ]
    compiled = network(["self.all(x)"], layers=layers, x=(4, 8, 16, 16))
    compilation = compiled.compile()
    assert len(calls_of(compilation)) <= 2 * 4 + 2
    assert (
        compilation["source"].count("    overwrite(updates)") == 1
        and ".copy_(" not in compilation["source"].partition("def launch_all")[2].partition("@triton.jit")[0]
    )
    assert compiled.faults(compilation) == []


@pytest.mark.parametrize("results", [["x.sum(2).T"], ["(y := x.sum(2, keepdim=True)).transpose(0, 1)", "y"]])
def test_a_split_sum_may_be_stored_transposed(results):
    compiled = network(results, x=(2, 3, 70000))
    assert compiled.faults(compiled.compile()) == []


@pytest.mark.parametrize("seed", [0, 1, 45, 321])
def test_random_networks(seed):
    check_seed(seed, 2000, families=NETWORK_FAMILIES)


def test_a_half_precision_product_is_stored_rounded():
    layers = ["self.fc = nn.Linear(32, 2048, dtype=torch.bfloat16)"]
    text = task_text({"x": "torch.randn(20, 32).bfloat16()"}, ["F.layer_norm(self.fc(x), (2048,))"], layers)
    compiled = Compiled(text).use_shapes(None)
    compilation = compiled.compile()
    assert re.findall(r"new_empty\(\(20, 2048\), dtype=torch\.(\w+)", compilation["source"]) == ["bfloat16"] * 2
    assert compiled.faults(compilation) == []


@pytest.mark.parametrize(
    ("ids", "hides_nothing"), [("(at.diff(prepend=at[:1] - 1) != 1).cumsum(0)", True), ("at // 20", False)]
)
def test_a_mask_that_hides_nothing_costs_the_attention_template_nothing(ids, hides_nothing):
    mask = f"((at := torch.arange(40, device=x.device))[:, None] >= at) & ((ids := {ids})[at][:, None] == ids[at])"
    text = task_text({"x": "torch.randn(3, 2, 2, 40, 64).half()"}, [f"F.scaled_dot_product_attention(*x, {mask})"])
    compiled = Compiled(text).use_shapes(None)
    assert ("kLabelled = false" in compiled.compile(target="cuda")["source"]) == hides_nothing
    assert compiled.faults(compiled.compile()) == []


def test_a_batch_norm_keeps_no_order_but_channels_last():
    layers = lines("self.flat = nn.BatchNorm1d(5); self.image = nn.BatchNorm2d(5)")
    results = ["self.flat(x[0].transpose(1, 2))", "self.image(x.permute(0, 3, 1, 2))", "self.image(x.transpose(1, 3))"]
    compiled = Compiled(task_text(normal(x=(2, 3, 4, 5)), results, layers))
    [x] = compiled.task.draw_inputs(DEVICE)
    with torch.no_grad():
        got, wanted = compiled.load(compiled.compile())(x), compiled.model(x)
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3, check_stride=True)


def test_rows_are_added_through_a_transposed_reshape():
    added = "x.sin().reshape(-1, 2).T.index_add_(0, (y[:, 0] > 0).long(), y)"
    compiled = Compiled(task_text(normal(x=(2, 5, 4), y=(3, 20)), [added]))
    assert compiled.use_inputs(compiled.task.draw_inputs(DEVICE)).faults(compiled.compile()) == []
