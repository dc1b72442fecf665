"""Files that serve any batch size and sequence length."""

import json

import pytest
import torch
from command_line import kernelwright as run
from emitted import DEVICE, Compiled, small_chip
from fuzz import NETWORK_FAMILIES, VIEW_FAMILIES, check_sizes
from operator_cases import lines, normal, task_text

import kernelwright
from kernelwright import _core
from kernelwright.worker.loading.task import TaskError


def dynamic(inputs, expressions, constructor=(), axes=("auto",)):
    return Compiled(task_text(inputs, expressions, constructor), dynamic_axes=axes)


def faults_at(compiled, compilation, *all_shapes):
    return [fault for shapes in all_shapes for fault in compiled.use_shapes(shapes).faults(compilation)]


def test_random_modules_at_other_sizes():
    assert sum(map(check_sizes, range(10))) >= 10


def test_random_networks_at_other_sizes():
    assert sum(check_sizes(seed, 3000, families=NETWORK_FAMILIES) for seed in (14, 15)) >= 2


def test_random_views_at_other_sizes():
    assert sum(check_sizes(seed, 3000, families=VIEW_FAMILIES) for seed in range(6)) >= 6


def test_views_that_run_backwards_over_regrouped_sizes():
    cases = lines("""
        x.reshape(x.shape[1], -1)[-1].exp(); x.reshape(x.shape[1], -1).flip(0); x.transpose(0, 2).flatten(1).flip(1)
        F.pad(x.transpose(0, 2).flatten(1)[..., :-1], (1, 0)); x.flatten().flip(0).unfold(0, 2, 1).exp()
    """)
    compiled = dynamic(normal(x=(5, 6, 4)), cases, axes=["x:0", "x:1"])
    compilation = compiled.compile()
    assert compilation["library_calls"] == []
    assert faults_at(compiled, compilation, [[5, 6, 4]], [[2, 3, 4]], [[7, 2, 4]]) == []


def test_a_product_under_padding_reads_inside_its_operands():
    padded = "F.pad((x.reshape(3, -1).log_softmax(0) @ w).reshape(w.shape[1], -1).T.flatten(), (4, -1))"
    compiled = dynamic(normal(x=(4, 3, 7, 8), w=(224, 7)), [padded])
    compilation = compiled.compile({"matmul": "fma"})
    assert compilation["library_calls"] == []
    assert faults_at(compiled, compilation, None, *compiled.other_shapes) == []


def test_a_concatenation_of_regrouped_sizes_reads_inside_its_parts():
    compiled = dynamic(normal(x=(8, 7, 5)), ["torch.cat([(v := x.mean(2).reshape(-1, x.shape[0])), v.tanh()], 1)"])
    assert faults_at(compiled, compiled.compile(), None, *compiled.other_shapes) == []


def test_the_variance_of_nothing_but_padding():
    compiled = dynamic(normal(x=(8, 7)), ["F.pad(x, (1, 2))[:, 0].var(0, unbiased=False)"], axes=["x:0"])
    assert faults_at(compiled, compiled.compile(), [[8, 7]], [[300, 7]]) == []


@pytest.mark.parametrize("counts_padding", [False, True])
def test_an_average_that_overhangs_any_length_is_a_kernel(counts_padding):
    pool = f"F.avg_pool1d(self.conv(x), 3, 2, 1, ceil_mode=True, count_include_pad={counts_padding})"
    compiled = dynamic(normal(x=(2, 4, 10)), [pool], ["self.conv = nn.Conv1d(4, 4, 3, padding=1)"])
    compilation = compiled.compile()
    assert compilation["library_calls"] == []
    assert faults_at(compiled, compilation, [[2, 4, 10]], [[3, 4, 7]], [[1, 4, 4]]) == []


def test_a_decoder_block_is_all_kernels_at_any_batch_and_length():
    constructor = lines("""
        self.embed = nn.Embedding(50, 32); self.place = nn.Embedding(200, 32); self.norm = nn.LayerNorm(32)
        self.qkv = nn.Linear(32, 96); self.out = nn.Linear(32, 32)
    """)
    block = """(lambda h: h + self.out(F.scaled_dot_product_attention(
        *self.qkv(self.norm(h)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4), is_causal=True
    ).transpose(1, 2).flatten(2)))(self.embed(x) + self.place(torch.arange(x.shape[1], device=x.device)))"""
    compiled = dynamic({"x": "torch.randint(50, (3, 20))"}, [f"(y := {block})", "y[:, -1]", "y.mean(1)"], constructor)
    compilation = compiled.compile()
    assert compilation["library_calls"] == []
    assert compilation["decisions"]["scaled_dot_product_attention.scores"]
    assert faults_at(compiled, compilation, [[3, 20]], [[1, 1]], [[2, 131]], [[17, 2]]) == []


@pytest.mark.parametrize("strategy", ["direct", "packed"])
def test_images_keep_their_size_and_batch_norm_counts_the_batch(strategy):
    constructor = ["self.conv = nn.Conv2d(8, 16, 3, padding=1)", "self.norm = nn.BatchNorm2d(16)"]
    compiled = dynamic(normal(x=(1, 8, 6, 6)), ["F.max_pool2d(self.norm(self.conv(x)).relu(), 2)"], constructor)
    compilation = compiled.compile({"conv": strategy})
    assert ("pack_x" in compilation["source"]) == (strategy == "packed")
    assert compilation["library_calls"] == []
    assert faults_at(compiled, compilation, [[1, 8, 6, 6]], [[37, 8, 6, 6]]) == []
    with pytest.raises(ValueError, match="shape"):
        compiled.load(compilation)(torch.rand(4, 8, 7, 6, device=DEVICE))


def test_sizes_that_follow_from_others():
    cases = lines("""
        F.conv1d(x, w, stride=2); torch.cat([x[..., :1], x], 2).softmax(2); x[..., 1:] - x[..., :-1]
        x.flip(2).cumsum(2)
        F.avg_pool1d(x, 3, 2, 1, count_include_pad=False); x.var(2) * x.shape[0]; x.mT @ x; x @ x.mT; F.max_pool1d(x, 2)
    """)
    compiled = dynamic(normal(x=(2, 4, 9), w=(4, 4, 3)), cases, axes=["x:0", "x:-1"])
    compilation = compiled.compile()
    assert compilation["library_calls"] == []
    assert (
        faults_at(compiled, compilation, *([shape, [4, 4, 3]] for shape in [[1, 4, 3], [3, 4, 70], [2, 4, 10]])) == []
    )


@pytest.mark.parametrize(
    ("expression", "served", "refused"),
    [
        ("self.conv(x[..., 2:])", [3, 40], 2),
        ("x[..., 1:-1].exp() - x[..., :-2]", [3, 40], 2),
        ("x[..., 2::3].exp()", [3, 5, 6, 40], 2),
        ("self.conv(x[..., :3])", [3, 40], 2),
        ("self.conv(x[..., -3:])", [3, 40], 2),
        ("self.conv(x[..., :16])", [1, 15], 17),
    ],
)
def test_a_slice_of_a_run_time_size_is_a_kernel(expression, served, refused):
    compiled = dynamic(normal(x=(2, 4, 9)), [expression], ["self.conv = nn.Conv1d(4, 4, 3, padding=2)"])
    compilation = compiled.compile()
    assert compilation["library_calls"] == []
    assert faults_at(compiled, compilation, *([[1, 4, length]] for length in served)) == []
    if torch.__version__ >= "2.12" and expression.endswith((":3])", "-3:])")):  # which traces these on both sides
        assert faults_at(compiled, compilation, [[2, 4, refused]]) == []
        return
    with pytest.raises(ValueError, match="built for sizes with"):
        compiled.load(compilation)(torch.rand(2, 4, refused, device=DEVICE))


@pytest.mark.parametrize("expression", ["x[..., :5].exp()", "x[..., -12:].exp()", "x[x > 0][2:].sum()"])
def test_a_slice_that_may_be_cut_short_serves_sizes_on_both_sides(expression):
    compiled = dynamic(normal(x=(2, 4, 9)), [expression])
    assert faults_at(compiled, compiled.compile(), [[2, 4, 1]], [[3, 4, 20]]) == []


@pytest.mark.parametrize("expression", ["x[:, 1:2] + x", "x * x[:, 1:2]"])
def test_a_slice_of_one_position_is_broadcast(expression):
    compiled = dynamic(normal(x=(2, 9)), [expression])
    compilation = compiled.compile()
    assert compilation["library_calls"] == []
    assert faults_at(compiled, compilation, [[2, 9]], [[3, 2]]) == []


def test_a_size_from_data_that_is_broadcast_stays_unknown():
    inputs = {"x": "torch.tensor([2.0, -1, -1, -1, -1])", "y": "torch.rand(5)"}
    compiled = Compiled(task_text(inputs, ["(a := x[x > 0]) + y + (a * 2).sum()", "y * a + a.exp().sum()"]))
    assert faults_at(compiled, compiled.compile(), None) == []


def test_what_depends_on_a_size_in_another_way_stays_in_the_library():
    cases = ["x.roll(3, 1) + 1", "x * x.shape[1] ** -0.5", "F.adaptive_avg_pool1d(x, 3)"]
    compiled = dynamic(normal(x=(2, 9)), cases)
    compilation = compiled.compile()
    assert "aten.roll.default" in compilation["library_calls"]
    assert faults_at(compiled, compilation, [[1, 2]], [[3, 20]]) == []


@pytest.mark.parametrize(
    ("expression", "refused"),
    [
        ("x + 1 if x.shape[0] > 4 else x", 3),
        ("x + 1 if x.shape[0] != 1 else x", 1),
        ("x.sum(1, True).squeeze()", 1),
        ("(x @ x.T)[:-1][-1]", 1),
    ],
)
def test_a_size_that_would_take_another_path_is_refused(expression, refused):
    compiled = dynamic(normal(x=(6, 3)), [expression], axes=["x:0"])
    model = compiled.load(compiled.compile())
    assert len(model(torch.rand(9, 3, device=DEVICE))[0]) == 9
    with pytest.raises(ValueError, match="built for sizes with"):
        model(torch.rand(refused, 3, device=DEVICE))


@pytest.mark.parametrize(
    ("expression", "axes", "need"),
    [
        ("x + 1 if x.shape[0] != 1 else x", ["auto"], "batch != 1"),
        ("x.squeeze()", ["x:0"], "batch != 1"),
        ("x + torch.ones(2, 1, device=x.device)", ["auto"], r"x to have the shape \[2, 3\]"),
    ],
)
def test_an_example_that_its_own_file_would_refuse_is_refused(expression, axes, need):
    with pytest.raises(TaskError, match=f"would need {need}: give a larger example"):
        dynamic(normal(x=(1, 3)), [expression], axes=axes)


def test_an_axis_of_one_that_forward_cannot_take_at_two_stays_fixed():
    compiled = dynamic(normal(x=(1, 5), w=(1,)), ["F.layer_norm(x.sin().sum(1, True), w.shape, w) + x"])
    assert faults_at(compiled, compiled.compile(), [[1, 9], [1]]) == []


def test_a_piece_of_another_rank_is_left_to_pytorchs_error():
    compiled = Compiled(task_text(normal(x=(3, 2, 2), y=(2, 2)), ["x.slice_scatter(y, 0, 0, 2).sin()"]))
    assert compiled.compile()["library_calls"] == ["aten.slice_scatter.default"]


def test_a_size_of_one_is_served_where_the_test_for_it_changes_nothing():
    attended = "F.scaled_dot_product_attention(x, x, x, is_causal=bool(x.shape[1] > 1))"
    expanded = "(x + (w if x.shape[0] == 1 else w.expand(x.shape[0], -1, -1))).cumsum(1)"
    compiled = dynamic(normal(x=(1, 5, 16), w=(1, 1, 16)), [attended, expanded], axes=["x:0", "x:1"])
    shapes = [[shape, [1, 1, 16]] for shape in ([1, 1, 16], [3, 1, 16], [1, 7, 16], [2, 3, 16])]
    assert faults_at(compiled, compiled.compile(), *shapes) == []


def test_a_size_of_one_is_refused_where_it_matters_only_at_other_sizes():
    compiled = dynamic(normal(x=(4, 5)), ["x + 1 if x.shape[1] == 1 and x.shape[0] > 100 else x.exp()"])
    with pytest.raises(ValueError, match="built for sizes with"):
        compiled.load(compiled.compile())(torch.rand(200, 1, device=DEVICE))


def test_a_product_over_two_sizes_that_are_equal_by_a_condition():
    compiled = dynamic(normal(x=(2, 4, 12), w=(6, 3)), ["F.avg_pool1d(x, 2) @ w"])
    compilation = compiled.compile()
    assert compilation["library_calls"] == []
    assert faults_at(compiled, compilation, None, [[1, 2, 41], [20, 5]]) == []


def test_numbers_made_of_sizes_have_64_bits():
    cases = ["x.long() + x.numel() * 2**28", "torch.arange(0, x.shape[0] * 2**29, 2**29, device=x.device)"]
    compiled = dynamic(normal(x=(6, 4)), cases)
    compilation = compiled.compile()
    assert compilation["library_calls"] == []
    assert faults_at(compiled, compilation, [[9, 4]]) == []


def test_masks_and_gathers_that_follow_from_positions_are_folded():
    steps = "torch.diff((p := torch.arange(x.shape[1], device=x.device)), prepend=p[:1] - 1)"
    compiled = dynamic(normal(x=(3, 9)), [f"torch.where(({steps} != 1).cumsum(0) == 0, x, 0)[:, p].exp()"])
    assert [word for word in ("where", "scan", "gather") if word in _core.graph_text(compiled.capture)] == []
    assert faults_at(compiled, compiled.compile(), [[3, 9]], [[1, 1]], [[2, 40]]) == []


def test_a_sum_moves_ahead_of_a_convolution_at_any_size():
    compiled = dynamic(normal(x=(4, 8, 20, 20)), ["self.conv(x).mean((2, 3))"], ["self.conv = nn.Conv2d(8, 32, 3)"])
    assert ", 32, 18, 18]" not in _core.graph_text(compiled.capture)
    assert ", 32, 18, 18]" in _core.graph_text(compiled.capture, rewritten=False)
    assert faults_at(compiled, compiled.compile(), [[1, 8, 20, 20]], [[7, 8, 20, 20]]) == []


def test_sizes_beyond_32_bits_and_empty_ones_are_refused():
    compiled = dynamic(normal(x=(6, 4)), ["x.exp()"], axes=["x:0"])
    model = compiled.load(compiled.compile())
    with pytest.raises(ValueError, match=r"batch \* 4 <= 2000000000"):
        model(torch.ones(1, 4, device=DEVICE).expand(2**29, 4))
    with pytest.raises(ValueError, match="not empty"):
        model(torch.ones(0, 4, device=DEVICE))


@pytest.mark.parametrize(("axis", "cause"), [("x:1", "fix it at 3"), ("y:0", "names no tensor"), ("x:2", "not among")])
def test_an_axis_that_cannot_be_dynamic_is_named(axis, cause):
    with pytest.raises(TaskError, match=cause):
        dynamic(normal(x=(6, 3)), ["self.linear(x)"], ["self.linear = nn.Linear(3, 2)"], [axis])


def test_a_dynamic_axis_that_is_empty_in_the_example_is_named():
    with pytest.raises(TaskError, match="x:0 is empty in the example"):
        dynamic(normal(x=(0, 3)), ["x.exp()"], axes=["x:0"])


def test_optimize_judges_other_sizes(examples, tmp_path):
    result = json.loads(
        run("optimize", examples / "linear_relu.py", "--dynamic", "-o", tmp_path / "a.py", "--json").stdout
    )
    assert (result["status"], result["warnings"]) == ("pass", [])
    assert sum(note.startswith("also passes with inputs of") for note in result["notes"]) == 2


def test_dynamic_shapes_in_python():
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softmax(1)).to(DEVICE)
    shapes = {"input": {1: torch.export.Dim("length")}}
    fast = kernelwright.optimize(module, torch.randn(2, 5, 8, device=DEVICE), dynamic_shapes=shapes, budget=2)
    x = torch.randn(2, 40, 8, device=DEVICE)
    torch.testing.assert_close(fast(x), module(x))
    assert len(fast.builds) == 1
    with pytest.raises(kernelwright.UserError, match="an entry for each of input"):
        kernelwright.optimize(module, x, dynamic_shapes={"x": {0: torch.export.Dim.AUTO}})


def test_a_second_pass_runs_backwards_over_two_run_time_sizes():
    text = task_text(normal(x=(4, 3, 5, 24), w=(3,)), ["F.batch_norm(x, None, None, w, w, True)"])
    compiled = Compiled(text, dynamic_axes=["x:0", "x:2"])
    compilation = compiled.compile(chip=small_chip(1))
    assert "step_back" in compilation["source"]
    assert compiled.use_shapes([(7, 3, 40, 24), (3,)]).faults(compilation) == []


def test_sizes_are_named_for_their_axes_and_arguments():
    text = task_text(normal(x=(2, 3, 5, 7), y=(2, 9), z=(11, 13)), ["x.exp()", "y.sin()", "z.cos()"])
    axes = ["x:0", "x:2", "x:3", "y:1", "z:0", "z:1"]
    names = [it["name"] for it in json.loads(Compiled(text, dynamic_axes=axes).capture)["sizes"]]
    assert names == ["batch", "height", "width", "length", "z_batch", "z_length"]
