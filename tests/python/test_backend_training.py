"""What the back end changes in a training graph, each against eager."""

import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from emitted import Compiled, small_chip
from functorch.compile import aot_function, make_boxed_func, min_cut_rematerialization_partition, nop
from operator_cases import task_text
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint
from unjudged import unjudged

from kernelwright.backend import backend, building, linear_loss, losses, patches, recomputing
from kernelwright.compat.torch import dynamo

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS = 24
pytestmark = pytest.mark.filterwarnings("error:.*(Kernelwright|unverified)")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    building._known.clear()
    torch.manual_seed(0)


def weights(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options).requires_grad_()


def in_parts(function):
    rules = recomputing.RULES_ON_A_GPU
    return aot_function(function, nop, partition_fn=min_cut_rematerialization_partition, decompositions=rules)


def step(function, *arguments):
    """Its results, the gradients of their squares, and what it saved for those."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        results = function(*arguments)
    total = sum(it.float().square().sum() for it in (results if isinstance(results, tuple) else [results]))
    return results, torch.autograd.grad(total, [it for it in arguments if it.requires_grad]), saved


def plain_loss(x, weight, bias, labels):
    return F.cross_entropy(F.linear(x, weight).float().view(-1, WORDS), labels.view(-1))


def shifted_loss(x, weight, bias, labels):
    logits = F.linear(x, weight, bias)[..., :-1, :].contiguous()
    return F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="sum", label_smoothing=0.1)


def loss_and_logits(x, weight, bias, labels):
    logits = F.linear(x.tanh(), weight, bias)
    return F.cross_entropy(logits.transpose(1, 2), labels) * 3, logits


def loss_after_a_break(x, weight, bias, labels):
    logits = F.linear(x.tanh(), weight, bias)
    torch._dynamo.graph_break()
    return F.cross_entropy(logits.view(-1, WORDS), labels.view(-1)), logits


def logits_changed_after_a_break(x, weight, bias, labels):
    logits = F.linear(x.tanh(), weight)
    torch._dynamo.graph_break()
    logits[1] /= 2
    return F.cross_entropy(logits.view(-1, WORDS), labels.view(-1)), logits


def loss_of_changed_input(x, weight, bias, labels):
    logits = F.linear(hidden := x * 2, weight.detach())
    hidden.zero_()
    return F.cross_entropy(logits.view(-1, WORDS), labels.view(-1)) + weight.sum()


@pytest.mark.parametrize(
    ("loss", "is_dynamic", "chunks"),
    [
        (plain_loss, True, 3),
        (shifted_loss, False, 3),
        (loss_and_logits, False, 3),
        (loss_of_changed_input, False, 0),
        (loss_after_a_break, True, 3),
        (logits_changed_after_a_break, False, 0),
    ],
)
def test_the_last_layer_and_its_loss_take_some_rows_at_a_time(loss, is_dynamic, chunks, monkeypatch):
    monkeypatch.setattr(losses, "_FEWEST_LOGITS", 1)
    monkeypatch.setattr(losses, "_FEWEST_WORDS", 1)
    monkeypatch.setattr(linear_loss, "_MOST_ROWS", 8)
    monkeypatch.setattr(linear_loss, "_ROWS_AT_A_TIME", 4)
    products, multiply = [], linear_loss._multiply
    monkeypatch.setattr(linear_loss, "_multiply", lambda *it, **how: products.append(multiply(*it, **how)))
    labels = torch.randint(WORDS, (3, 7), device=DEVICE).index_fill(1, torch.tensor([2], device=DEVICE), -100)
    bias = weights(WORDS).requires_grad_(loss in (shifted_loss, loss_and_logits, loss_after_a_break))
    arguments, compiled = (weights(3, 7, 5), weights(WORDS, 5), bias, labels), torch.compile(loss, backend=backend)
    if is_dynamic:
        list(map(torch._dynamo.mark_dynamic, (arguments[0], labels), (1, 1)))
    with unjudged():
        for _ in range(2):
            *found, saved = step(compiled, *arguments)
            torch.testing.assert_close(found, step(loss, *arguments)[:2], rtol=1e-4, atol=1e-4)
    assert len(products) == 2 * 2 * chunks
    assert any(it.numel() == 21 * WORDS for it in saved) == (chunks == 0)


def test_the_rows_of_the_loss_are_one_pass_of_the_template():
    inputs = "torch.randn(3, 1104).mul(5).bfloat16(), torch.tensor([1103, -100, 0])"
    task = linear_loss.row_task(torch.empty(0, dtype=torch.bfloat16), 1104, -100, 0.0)
    text = f"{task.source}\ndef get_inputs(): return [{inputs}]\ndef get_init_inputs(): return []\n"
    subject = Compiled(text, "float32", dynamic_axes=task.free_axes).use_shapes(None)
    compilation = subject.compile(chip=small_chip(2), target="cuda")
    assert "Reduction::kSoftmax;" in compilation["source"] and not subject.faults(compilation)


def with_memory(argument):
    """As another back end's kernels need it."""
    assert not isinstance(argument, torch.Tensor) or argument.untyped_storage().data_ptr()
    return argument


def test_returned_logits_are_computed_when_they_are_read_from_the_weights_of_their_step(monkeypatch):
    monkeypatch.setattr(losses, "_FEWEST_LOGITS", 1)
    arguments = weights(3, 7, 5), weights(WORDS, 5), weights(WORDS), torch.randint(WORDS, (3, 7), device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16), unjudged():
        loss, logits = torch.compile(loss_and_logits, backend=backend)(*arguments)
        wanted = loss_and_logits(*arguments)[1].detach()
        loss.backward()
    torch.optim.SGD(arguments[:3], 10).step()
    assert (logits.shape, logits.dtype, logits.requires_grad) == (wanted.shape, wanted.dtype, True)
    assert logits.computed is None
    assert torch.compile(lambda x, y: y * x.shape[0], backend=backend)(logits, 2) == 6 and logits.computed is None
    with torch.inference_mode():
        torch.testing.assert_close(logits.float(), wanted.float())
    plain = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(lambda *it: graph(*map(with_memory, it))))
    squared = torch.compile(lambda x: x[:, 1:].float().square(), backend=plain, fullgraph=True)
    torch.testing.assert_close([squared(logits), squared(logits[1:])], [squared(wanted), squared(wanted[1:])])
    assert pickle.loads(pickle.dumps(logits)).tolist() == logits.tolist() == wanted.tolist()
    logits[0] /= 2
    assert torch.equal(logits.detach()[0], wanted[0] / 2)


@pytest.mark.parametrize(
    ("shape", "window"), [((2, 3, 8, 7), (3, 2, 1)), ((2, 3, 7, 2), (3, 1, 1)), ((3, 9, 300), ((3, 2), (4, 2), 0))]
)
def test_a_max_pool_in_parts_is_eagers_and_saves_only_small_indices(shape, window):
    x = torch.randn(shape, device=DEVICE).round().index_fill(-2, torch.arange(2, device=DEVICE), -torch.inf)
    x = (x.to(memory_format=torch.channels_last) if shape[-1] == 7 else x).requires_grad_()

    def pool(x):
        best, indices = F.max_pool2d(x, *window, return_indices=True)
        return best, indices.float()

    best, indices = in_parts(pool)(x)
    torch.testing.assert_close((best, indices), pool(x), check_stride=True)
    assert all(it.itemsize <= 2 for it in best.grad_fn.saved_tensors)
    gradient = torch.randn_like(best)
    torch.testing.assert_close(torch.autograd.grad(best, x, gradient), torch.autograd.grad(pool(x)[0], x, gradient))


@pytest.mark.parametrize("window", [(2,), (3, 2, 1), ((2, 3), (3, 1), 1, False, True, 5), (3, 1, 1, False, False)])
def test_an_average_pools_backward_pass_in_parts_is_eagers(window):
    def pool(x):
        return F.avg_pool2d(x, *window)

    x = weights(2, 3, 9, 7)
    torch.testing.assert_close(step(in_parts(pool), x)[:2], step(pool, x)[:2])


def test_a_batch_norm_in_parts_is_eagers():
    def norm(x, weight, bias, mean, variance):
        return F.batch_norm(x, mean, variance, weight, bias, True, 0.3).relu()

    given, running = (weights(4, 3, 5), weights(3), weights(3)), torch.rand(2, 3, device=DEVICE)
    ours, eagers = ([it.clone() for it in running] for _ in range(2))
    torch.testing.assert_close(
        (step(in_parts(norm), *given, *ours)[:2], ours), (step(norm, *given, *eagers)[:2], eagers)
    )


def test_dropout_follows_the_seed():
    x, dropout = weights(200, 300), in_parts(lambda x: torch.native_dropout(x.T, 0.3, True)[0])
    torch.manual_seed(1)
    first, (gradient,), saved = step(dropout, x)
    second = dropout(x)
    torch.manual_seed(1)
    assert torch.equal(dropout(x), first)
    assert [it.dtype for it in saved] == [torch.bool]
    torch.testing.assert_close((first, gradient), (x.T * (first != 0) / 0.7, 2 * first.T / 0.7))
    stays = torch.stack([first, second, first.roll(1, 0), first.roll(1, 1)]).flatten(1).ne(0).float()
    assert (stays.mean(1) - 0.7).abs().max() < 0.01
    assert (stays.corrcoef() - torch.eye(4, device=DEVICE)).abs().max() < 0.02


def test_checkpointing_draws_the_same_dropout_in_kernels(monkeypatch):
    monkeypatch.setattr(recomputing, "RULES", recomputing.RULES_ON_A_GPU)

    def layer(x):
        return checkpoint(lambda y: torch.native_dropout(y.exp(), 0.4, True)[0].square(), x, use_reentrant=False)

    x, compiled, found = weights(9, 16), torch.compile(layer, backend=backend), []
    with unjudged():
        for _ in range(2):
            torch.manual_seed(1)
            found.append(step(compiled, x)[:2])
    torch.testing.assert_close(found[1], found[0])
    torch.testing.assert_close(found[1][1][0], 4 * found[1][0].square())
    assert 0.4 < found[1][0].ne(0).float().mean() < 0.8


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first = torch.nn.LayerNorm(48), torch.nn.Linear(48, 48)
        self.gate, self.up, self.down = (torch.nn.Linear(48, 48, bias=False) for _ in range(3))

    def forward(self, x):
        x = x + self.first(x)
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def stem():
    layers = torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.MaxPool2d(3, 2, 1), torch.nn.BatchNorm2d(8)
    return torch.nn.Sequential(*layers, torch.nn.Mish())


@pytest.mark.parametrize(
    ("make", "shape", "joined"),
    [(Block, (3, 50, 48), "mm_add_sub_mul_sum"), (stem, (5, 8, 14, 12), "mish_backward_sum")],
)
def test_gradients_that_follow_from_the_same_tensors_share_kernels(make, shape, joined):
    model, x = make().to(DEVICE), torch.randn(shape, device=DEVICE)
    x = (x.to(memory_format=torch.channels_last) if x.dim() == 4 else x).requires_grad_()
    compiled = torch.compile(model, backend=backend)
    with unjudged():
        found = [step(lambda x, *_: compiled(x), x, *model.parameters())[:2] for _ in range(2)][1]
    wanted = step(lambda x, *_: model(x), x, *model.parameters())[:2]
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=2e-3, check_stride=True)
    assert any(f"fused_{joined}" in vars(it.file) for it in building._known.values())


def test_a_large_gelu_saves_only_its_input(monkeypatch):
    monkeypatch.setattr(dynamo, "_FEWEST_RECOMPUTED", 100)

    def mlp(x, up, down):
        return F.linear(F.dropout(F.gelu(F.linear(x, up)), 0.0), down)

    arguments, compiled = (weights(2, 5, 4), weights(13, 4), weights(4, 13)), torch.compile(mlp, backend=backend)
    with unjudged():
        *found, saved = [step(compiled, *arguments) for _ in range(2)][1]
    torch.testing.assert_close(found, step(mlp, *arguments)[:2], rtol=1e-3, atol=1e-3)
    assert [it.numel() for it in saved].count(130) == 1


def test_a_shared_embedding_adds_its_gradient_in_place():
    def tied(weight, bias, tokens):
        with torch.autocast(DEVICE, torch.bfloat16):
            return F.linear(F.embedding(tokens, weight, padding_idx=1).tanh(), weight, bias)

    arguments = weights(WORDS, 8), weights(WORDS), torch.randint(4, (3, 7), device=DEVICE)
    compiled = torch.compile(tied, backend=backend)
    with unjudged():
        step(compiled, *arguments)
        with torch.profiler.profile() as profile:
            found = step(compiled, *arguments)[:2]
    torch.testing.assert_close(found, step(tied, *arguments)[:2], rtol=2e-2, atol=0.5)
    assert "aten::index_add_" in {it.name for it in profile.events()}


@pytest.mark.parametrize(
    ("window", "layout", "becomes"),
    [
        ((4, 4), torch.contiguous_format, "_linear"),
        ((4, 4), torch.channels_last, "_linear"),
        ((7, 2, 3), torch.channels_last, "_folded"),
        (((2, 3), 2, (0, 1)), torch.channels_last, "_folded"),
        ((3, 2), torch.channels_last, "conv2d("),
        ((7, 2, 3), torch.contiguous_format, "conv2d("),
    ],
)
def test_a_first_convolution_is_rewritten_with_eagers_results(window, layout, becomes):
    def checking(graph, inputs):
        patches.rewrite(graph)
        assert becomes in graph.code
        return graph

    layer = torch.nn.Conv2d(3, 5, *window, device=DEVICE, dtype=torch.float16)
    arguments = weights(2, 3, 8, 12, dtype=torch.float16).to(memory_format=layout), *layer.parameters()
    found, wanted = (
        step(lambda x, *_, it=it: it(x), *arguments) for it in (torch.compile(layer, backend=checking), layer)
    )
    torch.testing.assert_close(found[0], wanted[0], rtol=2e-3, atol=2e-3, check_stride=True)
    torch.testing.assert_close(found[1], wanted[1], rtol=1e-2, atol=5e-2)


@pytest.mark.gpu
def test_a_segment_is_launched_directly_but_not_on_misaligned_arguments():
    def function(x, total):
        return x.softmax(1).T, total.add_(x.sum(0)) * 2

    compiled, totals = torch.compile(function, backend=backend, mode="max-autotune-no-cudagraphs"), torch.zeros(2, 64)
    ours, eagers = (it.cuda() for it in totals)
    with unjudged():
        for start in (0, 0, 0, 0, 4, 1, 0):
            x = torch.randn(9000, device="cuda")[start : start + 8192].view(128, 64)
            torch.testing.assert_close(compiled(x, ours), function(x, eagers), rtol=1e-4, atol=1e-4, check_stride=True)
    assert all(it.direct.by_layouts for it in building._known.values())


@pytest.mark.parametrize("seed", range(10))
def test_the_gradients_of_a_convolution_are_kernels(seed):
    rng = random.Random(seed)
    rank, groups, is_transposed = 1 + seed % 3, rng.choice([1, 2, 4]), seed % 4 == 3
    taps, stride, dilation = ([rng.randint(1, most) for _ in range(rank)] for most in (3, 3, 2))
    padding, further = ([rng.randrange(it) for it in limits] for limits in (taps, stride))
    settings = [stride, padding, dilation, is_transposed, further if is_transposed else [0] * rank, groups]
    shapes = (
        [2, 4, *(rng.randint(5, 7) for _ in range(rank))],
        [*((4, 8 // groups) if is_transposed else (8, 4 // groups)), *taps],
    )
    shapes = torch.convolution(*map(torch.empty, shapes), None, *settings).shape, *shapes
    layout = ".contiguous(memory_format=torch.channels_last)" if rank == 2 else ""
    inputs = {name: f"torch.randn({list(shape)}){layout}" for name, shape in zip("gxw", shapes, strict=True)}
    call = f"torch.ops.aten.convolution_backward(g, x, w, [8], *{settings}, [True] * 3)"
    compiled = Compiled(task_text(inputs, [call])).use_shapes(None)
    compilation = compiled.compile()
    assert compilation["library_calls"] == [] and compiled.faults(compilation) == []


@pytest.mark.parametrize("budget", [0, 10])
def test_only_a_tuned_step_has_segments_for_the_gradients_of_a_convolution(budget):
    def function(x, weight, bias):
        return F.conv2d(x.tanh(), weight, bias, 2, 1).sin()

    arguments = weights(2, 4, 6, 6), weights(8, 4, 3, 3), weights(8)
    compiled = torch.compile(function, backend=backend, options={"budget": budget})
    with unjudged(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(2):
            torch.testing.assert_close(
                step(compiled, *arguments)[:2], step(function, *arguments)[:2], rtol=1e-3, atol=1e-3
            )
    own = [it for it in building._known.values() if "convolution_backward" in it.task.source and it.emitted]
    assert len(own) == (2 if budget else 0)
