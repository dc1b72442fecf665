"""What a caller sees of a compiled module beside its values: strides, shared memory, state, errors."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from emitted import DEVICE, Compiled
from fuzz_calls import check_calls
from operator_cases import lines, normal, task_text
from torch import nn

import kernelwright


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def compiled_function(function, *example, **options):
    return kernelwright.compile(Function(function), example, **options)


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def channels_last(*shape):
    return randn(*shape).contiguous(memory_format=torch.channels_last)


def emitted(inputs, expressions, constructor=()):
    compiled = Compiled(task_text(inputs, expressions, constructor))
    return compiled.load(compiled.compile()), compiled.model


@pytest.mark.parametrize("seed", range(12))
def test_random_calls(seed):
    check_calls(seed)


def test_a_copy_that_eager_makes_of_a_channels_last_argument_is_what_is_overwritten():
    fast = compiled_function(lambda x: x.flatten(1).relu_() * 2, channels_last(2, 3, 2, 4))
    for x, is_overwritten in [(channels_last(2, 3, 2, 4), False), (randn(2, 3, 2, 4), True)]:
        before = x.clone()
        assert torch.equal(fast(x), before.flatten(1).relu() * 2)
        assert torch.equal(x, before.relu() if is_overwritten else before)


def test_views_read_memory_as_eager_does():
    def views(image, vector):
        rows = image.permute(0, 2, 3, 1).view(-1, 3).softmax(1)
        pairs = torch.view_as_complex(image.reshape(6, 2, 4).transpose(1, 2).contiguous())
        return rows, pairs.abs(), vector.as_strided((2, 2), (2, 1), 1) + 1, image.exp().as_strided((5,), (2,))

    example = channels_last(2, 3, 2, 4), randn(30)[10:]
    fast = compiled_function(views, *example)
    for arguments in (example, (example[0], randn(30)[3:23])):
        torch.testing.assert_close(fast(*arguments), views(*arguments))


@torch.library.custom_op("as_eager::raw_attention", mutates_args=())
def raw_attention(x: torch.Tensor) -> torch.Tensor:
    """Takes its operand to be contiguous, as a kernel of one's own may."""
    return x.as_strided(x.shape, torch.empty(x.shape).stride()).clone()


raw_attention.register_fake(lambda x: x.new_empty(x.shape))


def test_a_library_call_gets_the_contiguous_operand_that_it_counts_on():
    def calls(table, bags):
        own = [raw_attention(it.contiguous()) + 1 for it in (table[:, 0], table.T, table[0, 0].expand(3))]
        return *own, F.embedding_bag(bags, table)

    example = randn(10, 4), torch.randint(10, (5, 6), device=DEVICE)[:, ::2]
    torch.testing.assert_close(compiled_function(calls, *example)(*example), calls(*example))


def test_integer_ranges_drop_their_fractions_as_in_eager():
    def ranges(end):
        options = {"dtype": torch.int64, "device": end.device}
        return torch.arange(2.1, -2.9, -1.0, **options) + end, torch.linspace(4.3, end, 50, **options)

    end = torch.tensor(-3, device=DEVICE)
    torch.testing.assert_close(compiled_function(ranges, end)(end), ranges(end))


@pytest.mark.filterwarnings("ignore:Kernelwright compiles a call in pieces")
def test_a_seed_that_forward_sets_holds():
    def noisy(x):
        torch.manual_seed(5)
        return x + torch.rand_like(x)

    x = randn(8)
    torch.testing.assert_close(compiled_function(noisy, x)(x), noisy(x))


def test_a_sparse_argument_is_compiled_in_pieces():
    with pytest.warns(UserWarning, match="in pieces: .* torch.sparse_coo"):
        compiled_function(torch.sparse.mm, randn(3, 3).to_sparse(), randn(3, 2))


def test_pytorchs_own_samples_of_operators_whose_rules_mislead():
    names = [f"nn.functional.{it}" for it in ("embedding_bag", "multi_margin_loss", "multilabel_margin_loss")]
    script = Path(__file__).with_name("operator_samples.py")
    subprocess.run([sys.executable, script, "--layout=gaps", "--most=10", *names], check=True)


def test_a_complex_number_that_is_not_finite():
    def masked(z):
        return z.masked_fill(z.real > 0, complex("-inf+nanj"))

    z = torch.complex(randn(6), randn(6))
    torch.testing.assert_close(compiled_function(masked, z)(z), masked(z), equal_nan=True)


def test_a_detached_view_keeps_its_gaps():
    def views(x):
        return x.exp().diagonal().detach(), x.sin()[::2].data

    x = randn(4, 4)
    torch.testing.assert_close(compiled_function(views, x)(x), views(x), check_stride=True)


def test_results_have_eagers_strides_whatever_the_arguments_have():
    conv = nn.Conv2d(4, 4, 1).to(DEVICE)

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = conv

        def forward(self, x):
            return x.relu(), self.conv(x), x.mT * 2, x.contiguous() + 1, x.exp()[:, ::2], x.sum(0).expand(3, -1, -1, -1)

    fast = kernelwright.compile(Branches(), channels_last(2, 4, 5, 6))
    with torch.no_grad():
        for x in (channels_last(2, 4, 5, 6), randn(2, 4, 5, 6), randn(2, 4, 5, 12)[..., ::2]):
            torch.testing.assert_close(fast(x), Branches()(x), check_stride=True, rtol=2e-3, atol=2e-3)


def test_a_file_takes_other_strides_where_they_do_not_show_and_refuses_them_where_they_do():
    model, eager = emitted(normal(x=(6, 6), y=(6, 6)), ["(x @ y).relu()", "x.exp() + y"])
    for arguments in [(randn(6, 6).T, randn(6).expand(6, 6)), (randn(6, 12)[:, ::2], randn(6, 6).T)]:
        torch.testing.assert_close(model(*arguments), eager(*arguments), check_stride=True, rtol=2e-3, atol=2e-3)
    model, _ = emitted(normal(x=(6, 6)), ["x.reshape(-1).mul_(2).sum()"])
    with pytest.raises(ValueError, match=r"built for x that is contiguous, and it has strides \(1, 6\)"):
        model(randn(6, 6).T)


def test_one_tensor_as_two_arguments():
    def triple_and_add(a, b):
        return a.mul_(3) + b

    for example in [(randn(6),) * 2, (randn(6), randn(6))]:
        fast, a, b = compiled_function(triple_and_add, *example), randn(6), randn(6)
        assert torch.allclose(fast(a.clone(), b), 3 * a + b)
        assert torch.allclose(fast(*(a.clone(),) * 2), 6 * a)
        pairs = torch.stack([a, b], 1)
        assert torch.allclose(fast(*pairs.unbind(1)), 3 * a + b)
        ours, eagers = pairs.flatten().clone(), pairs.flatten().clone()
        assert torch.allclose(fast(ours[:6], ours[2:8]), triple_and_add(eagers[:6], eagers[2:8]))
        assert torch.equal(ours, eagers)
    model, _ = emitted(normal(a=(6,), b=(6,)), ["a.mul_(3) + b"])
    with pytest.raises(ValueError, match="overwrites a, which shares its memory with b"):
        model(a, a)


def test_a_write_shows_through_every_input_that_overlaps_it():
    layers = ["self.register_buffer('all', torch.randn(3, 4))", "self.register_buffer('row', self.all[1])"]
    model, eager = emitted(
        normal(x=(4,)), ["self.all.sum() + self.row.add_(x) + self.all[1]", "self.all.mul_(2).sum(0)"], layers
    )
    for x in randn(2, 4):
        torch.testing.assert_close(model(x), eager(x))
    model.row = model.all[2]
    with pytest.raises(ValueError, match=r"self\.all and self\.row lying as the example did"):
        model(x)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: (y := x.T.exp(), y.as_strided([2], [3]).neg_())[0],
        lambda x: (y := x.exp(), y[1:].as_strided([2], [3]).neg_())[0],
        lambda x: x.as_strided([3], [2], 1).add_(x[0, :3].clone()) * x.sum(),
    ],
)
def test_writes_through_as_strided(write):
    eagers = (ours := randn(4, 6)).clone()
    torch.testing.assert_close(compiled_function(write, randn(4, 6)[1:, :4])(ours[1:, :4]), write(eagers[1:, :4]))
    torch.testing.assert_close(ours, eagers)


def test_a_result_that_is_a_view_of_an_argument_or_of_another_result_stays_one():
    def views(x):
        doubled = x.relu_() * 2
        return x, x[1], doubled, doubled.T, x.clone()

    x = randn(3, 5)
    same, row, doubled, transposed, clone = compiled_function(views, randn(3, 5))(x)
    row.fill_(7), doubled.fill_(9)
    assert same is x and (x[1] == 7).all() and (transposed == 9).all() and not (clone == 7).any()


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", randn(4, 6))
        self.history = [randn(4, 6), randn(4, 6)]

    def forward(self, x):
        before = self.state
        self.state = self.seen = (before + x).tanh()
        self.history = [self.history[1], self.history[0] + x]
        return before, self.state * self.history[0]


def test_the_previous_state_is_what_is_returned():
    eager = Stateful()
    fast = kernelwright.compile(copy.deepcopy(eager), randn(4, 6))
    inputs = [randn(4, 6) for _ in range(3)]
    torch.testing.assert_close([fast(x) for x in inputs], [eager(x) for x in inputs])
    torch.testing.assert_close((fast.seen, fast.history), (eager.seen, eager.history))


class Lazy(nn.Module):
    def __init__(self, first, later):
        super().__init__()
        self.kept, self.first, self.later = None, first, later

    def forward(self, x):
        self.kept = self.first(x) if self.kept is None else self.later(self.kept)
        return x + self.kept


def test_a_cache_is_computed_anew_and_state_that_starts_as_none_is_refused():
    def positions(x):
        return torch.arange(x.shape[0], device=x.device)

    x = randn(4)
    assert torch.equal(kernelwright.compile(Lazy(positions, lambda kept: kept), x)(x), x + positions(x))
    for first, later in [(torch.sin, lambda kept: kept), (positions, lambda kept: kept + 1), (torch.rand_like, abs)]:
        with pytest.raises(kernelwright.UserError, match=r"reads self.kept and assigns"):
            kernelwright.compile(Lazy(first, later), x)


def test_a_changed_list_is_followed_and_a_hook_that_collects_is_refused():
    cache = [randn(3)]
    compiled_function(lambda cache: cache.append(cache[0] * 2), cache)(cache)
    assert len(cache) == 2 and torch.equal(cache[1], cache[0] * 2)
    model, collected, x = nn.Sequential(nn.Tanh(), nn.Sigmoid()), [], randn(3)
    hook = model[0].register_forward_hook(lambda layer, inputs, output: collected.append(output.detach()))
    with pytest.raises(kernelwright.UserError, match="a hook keeps a tensor"):
        kernelwright.compile(model, x)
    hook.remove()
    for part in (model, model[0]):
        part.register_forward_hook(lambda layer, inputs, output: output * 2)
    torch.testing.assert_close(kernelwright.compile(model, x)(x), model(x))


INDEXING = lines("""
    F.embedding(at, table); table[at]; table[:, at]; table.long()[at, at]; table.index_select(1, at); F.one_hot(at, 5)
    table.gather(1, at[None]); table.scatter(1, at.expand(5, 3), 1.0); F.cross_entropy(table[:3], at)
    F.nll_loss(table[:3], at, table[0]); (table @ table)[at]; table.take(at * 5)
""")


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device would end the process's other tests")
@pytest.mark.parametrize("expression", INDEXING)
def test_an_index_out_of_range_is_an_error_where_eager_has_one(expression):
    model, eager = emitted({"table": "torch.randn(5, 5)", "at": "torch.tensor([0, 4, 2])"}, [expression])
    table = randn(5, 5)
    for positions in ([4, 0, 1], [0, -5, 1], [0, 1, 5], [-6, 1, 2], [0, 2**40, 1], [1, -100, 1]):
        at = torch.tensor(positions)
        try:
            wanted = eager(table, at)
        except (IndexError, RuntimeError):
            with pytest.raises(IndexError, match="out of range"):
                model(table, at)
        else:
            torch.testing.assert_close(model(table, at), wanted)


BAD_INDEX = """
import sys, torch, kernelwright
table, at = torch.randn(7, 64, device="cuda"), torch.tensor([0, 6, 1], device="cuda")
if sys.argv[1] == "rope":
    q = torch.randn(1, 2, 3, 128, device="cuda")
    call = lambda at: kernelwright.ops.rope(q, q, table, table, at)
else:
    call = kernelwright.compile(torch.nn.Embedding.from_pretrained(table), at)
call(at), torch.cuda.synchronize(), print("served", flush=True)
call(at + 1), torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("what", ["embedding", "rope"])
def test_an_index_out_of_range_is_an_assertion_on_the_device(what):
    done = subprocess.run([sys.executable, "-c", BAD_INDEX, what], capture_output=True, text=True, check=False)
    assert done.stdout.startswith("served") and "device-side assert" in done.stderr, done.stderr


class Configuration:
    def __init__(self):
        self.gain, self.unused = 2.0, 0


class Adapter(nn.Module):
    offset = 0.5

    def __init__(self):
        super().__init__()
        self.scaling, self.active, self.config = {"a": 1.0, "b": 2.0}, ["a"], Configuration()

    def forward(self, x):
        return x * sum(self.scaling[name] for name in self.active) * self.config.gain + self.offset


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.1)) for _ in range(3)])
        self.head, self.norm, self.adapter = nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), Adapter()
        self.head.weight = self.layers[0][0].weight
        self.scale, self.squash = 2.0, lambda x: x.tanh()

    def forward(self, x):
        return self.squash(self.adapter(self.norm(self.head(self.layers(x))))) * self.scale


FOLLOWED = lines("""
    m.layers[1][0] = nn.Linear(8, 8, device=DEVICE); m.head.weight = nn.Parameter(randn(8, 8))
    m.layers[2][0].weight = m.head.weight; m.adapter.config.unused = 1; m.head.weight.data = randn(8, 8).T
    m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}, assign=True); m.layers[0][0].bias.mul_(2)
    m.register_forward_hook(lambda layer, inputs, output: output + 1); m.adapter.active = ["a"]
""")
NAMED = {
    "m.layers[1][1] = nn.ReLU()": r"layers.1.1 \(class\) = 'LeakyReLU', not 'ReLU'",
    "m.layers[2][1].negative_slope = 0.3": r"layers.2.1.negative_slope = 0.1, not 0.3",
    "m.scale = 3.0": "scale = 2.0, not 3.0",
    "m.layers.append(nn.Tanh())": "layers._modules = 3, not 4",
    "m.head.bias = nn.Parameter(randn(8))": "head.bias = None",
    "m.head.register_forward_hook(lambda *it: None)": r"head \(hooks\)",
    "m.norm.register_forward_pre_hook(lambda *it: None)": r"norm \(hooks\)",
    "m.head.forward = lambda x: x": r"head \(overrides\)",
    "m.norm.train()": "norm.training = False, not True",
    "m.adapter.scaling['a'] = 4.0": "adapter.scaling",
    "m.adapter.active.append('b')": "adapter.active",
    "m.adapter.config.gain = 1.0": "adapter.config.gain = 2.0, not 1.0",
    "m.adapter.offset = 1.0": "adapter.offset = 0.5, not 1.0",
    "m.squash = lambda x: x.sin()": "squash has been replaced",
    "nn.utils.parametrize.register_parametrization(m.head, 'weight', nn.Tanh())": r"head \(class\)",
}


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_file_follows_a_change_to_the_module_or_names_it(freeze):
    x = randn(5, 8)
    built = kernelwright.compile(Network().to(DEVICE).eval(), x, freeze=freeze)
    for change in [*FOLLOWED, *NAMED]:
        fast = copy.deepcopy(built)
        for _ in range(3 if DEVICE == "cuda" else 1):
            fast(x)
        exec(change, globals(), {"m": fast})
        if change in NAMED:
            ((file,),) = (form.loaded for form in fast._kernelwright.forms.values())
            with pytest.raises(ValueError, match=NAMED[change]):
                file.run([x], x.device)
        else:
            wanted = Network.forward(fast, x) + ("hook" in change)
            torch.testing.assert_close(fast(x), wanted, rtol=2e-3, atol=2e-3, msg=change)
            assert len(fast.builds) == 1, change


def test_a_change_to_the_original_module_counts_and_undoing_it_does_too():
    module, x = Network().to(DEVICE).eval(), randn(5, 8)
    fast = kernelwright.compile(module, x)
    for module.scale in (1.0, 2.0, 1.0):
        torch.testing.assert_close(fast(x), module(x), rtol=2e-3, atol=2e-3)
    assert len(fast.builds) == 2
    with nn.modules.module.register_module_forward_hook(lambda *it: it[2] + 1), pytest.warns(match="hooks"):
        torch.testing.assert_close(fast(x), module(x), rtol=2e-3, atol=2e-3)


def test_a_file_checks_a_module_that_changed_before_its_first_call():
    layers = ["self.net = nn.Sequential(nn.Linear(4, 4), nn.Softmax(1))"]
    model, _ = emitted(normal(x=(4, 4)), ["self.net(x)"], layers)
    with torch.autocast(DEVICE), pytest.raises(ValueError, match="autocast"):
        model(randn(4, 4))
    model.net[1].dim = 0
    with pytest.raises(ValueError, match=r"self.net.1.dim = 1, not 0"):
        model(randn(4, 4))


def test_statistics_that_come_to_be_shared_are_refused():
    model, _ = emitted(
        normal(x=(4, 3)), ["self.b(self.a(x))"], ["self.a, self.b = nn.BatchNorm1d(3), nn.BatchNorm1d(3)"]
    )
    model(randn(4, 3))
    model.b = model.a
    with pytest.raises(ValueError, match="shares its memory"):
        model(randn(4, 3))


def test_a_compiled_module_can_be_pickled():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()).to(DEVICE), randn(2, 4)
    restored = pickle.loads(pickle.dumps(kernelwright.compile(module, x)))
    assert isinstance(restored, nn.Sequential) and "triton" in restored.kernelwright["source"]
    torch.testing.assert_close(restored(x), F.gelu(module[0](x)), rtol=2e-3, atol=2e-3)
