"""Operators on complex tensors, which kernels compute on their parts."""

import random

import pytest
import torch
from emitted import DEVICE, Compiled
from operator_cases import SPECIAL, lines, normal, task_text
from torch.utils._pytree import tree_leaves

VIEWS = {"aten.view_as_real.default", "aten.view_as_complex.default"}
INPUTS = {
    "z": "torch.randn(4, 6, dtype=torch.complex64)",
    "w": "torch.randn(6, dtype=torch.complex64)",
    **normal(x=(4, 6), pairs=(4, 6, 2)),
    "i": "torch.tensor([3, 0, -1])",
}
CASES = {
    "arithmetic": """
        z * w; z + w; z.sub(w, alpha=3); z.add(w, alpha=2j); z / w; z * x; x / z; z + i[0]; z * 2; z * (1 - 2j); x * 1j
        z / 4; z + 0.5; -z; z.exp(); (1j * x).exp(); z * w.conj(); z.conj_physical(); z.abs(); z.angle()
        z.conj().imag + 1
        torch.polar(x.abs(), x[0]); torch.complex(x, x[:, :1]); z.to(torch.complex128) * w; x.to(torch.complex64)
    """,
    "views": """
        z[1:, ::2] * 2; z.T * 2; (z * w).T.contiguous(); (z * w).view(2, 12)[1] + 1; w.expand(3, 6) + 1; z[i] * w
        z.roll(2, 1); z.flip(0); torch.cat([z, x]); torch.stack([z, z * w], 1); torch.mul(*(z + 1).chunk(2)); z.tril()
        torch.where(x > 0, z, x); torch.zeros_like(z) + w; torch.full_like(z, 1j) * z; z.sum(0); (z * w).mean()
        torch.view_as_real(torch.view_as_complex(pairs) * w).flatten(1); (z * w).real * 2; (z * z).imag
    """,
}


def results_of(subject, compilation, inputs):
    with torch.no_grad():
        return [tree_leaves(it(*map(torch.clone, inputs))) for it in (subject.load(compilation), subject.model)]


def assert_as_eager(subject, compilation, inputs, **closeness):
    for got, wanted in zip(*results_of(subject, compilation, inputs), strict=True):
        assert got.stride() == wanted.stride()
        torch.testing.assert_close(got, wanted, **closeness)


@pytest.mark.parametrize("name", CASES)
def test_kernels_do_all_but_see_a_tensor_as_real_or_complex(name):
    subject = Compiled(task_text(INPUTS, lines(CASES[name])))
    compilation = subject.compile()
    assert set(compilation["library_calls"]) == VIEWS
    assert_as_eager(subject, compilation, subject.task.draw_inputs(DEVICE))


def test_the_library_takes_over_anywhere():
    calls = "torch.fft.ifft(torch.fft.fft(x).T * 2).T; (z * w).acos() * z; torch.fft.fft(z.T.conj() * 2); z ** 2 @ w"
    subject = Compiled(task_text(INPUTS, lines(calls)))
    inputs = subject.task.draw_inputs(DEVICE)
    for compilation in (subject.compile(), subject.compile({"module": "library"})):
        assert_as_eager(subject, compilation, inputs)


def test_arguments_may_be_conjugated_strided_and_overwritten():
    subject = Compiled(task_text(INPUTS, ["(z * w).real", "z.mul_(w).abs()", "pairs.add_(torch.view_as_real(z))"]))
    model = subject.load(subject.compile())
    z, w, *rest = subject.task.draw_inputs(DEVICE)
    given = [[z.clone(), w.repeat_interleave(2)[::2].conj(), *map(torch.clone, rest)] for _ in range(2)]
    with torch.no_grad():
        torch.testing.assert_close([model(*given[0]), given[0]], [subject.model(*given[1]), given[1]])


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_results_are_finite_wherever_eagers_are(scale):
    values = f"torch.view_as_complex(torch.cartesian_prod(*[{SPECIAL} * {scale}] * 2))"
    subject = Compiled(task_text({"z": values, "w": f"{values}.roll(30)"}, ["z.abs()", "z / w", "(z - 11.2).exp()"]))
    for found in zip(*results_of(subject, subject.compile(), subject.task.draw_inputs(DEVICE)), strict=True):
        got, wanted = (torch.view_as_real(it) if it.is_complex() else it for it in found)
        is_finite = wanted.isfinite()
        torch.testing.assert_close(got[is_finite], wanted[is_finite], rtol=1e-5, atol=1e-37)


def test_a_rotary_embedding_in_complex_numbers_is_one_kernel_at_any_length():
    turns = "self.turns = nn.Buffer(torch.polar(torch.ones(40, 8), torch.randn(40, 8)))"
    pairs = "torch.view_as_complex(q.float().reshape(*q.shape[:-1], -1, 2))"
    rotated = f"torch.view_as_real({pairs} * self.turns[: q.shape[1], None]).flatten(3).type_as(q)"
    text = task_text({"q": "torch.randn(2, 12, 3, 16).bfloat16()"}, [rotated], [turns])
    subject = Compiled(text, dynamic_axes=["q:0", "q:1"])
    compilation = subject.compile()
    assert (len(compilation["steps"]), compilation["library_calls"]) == (1, ["aten.view_as_real.default"])
    for shape in ((2, 12, 3, 16), (1, 33, 3, 16)):
        assert_as_eager(subject, compilation, [torch.randn(shape, device=DEVICE).bfloat16()])


STEPS = lines("""
    {a} * {b}; {a} + {b}; {a} - x; {a} * {b}.conj(); {a} / ({b}.abs() + 1); {a}.flip({d}); {a}.roll(1, {d}); {a}.T
    {a} * {b}.sum({d}, keepdim=True); torch.polar({a}.abs(), {b}.imag); torch.where(x > 0, {a}, {b}); {a}.conj()
    torch.fft.fft({a}, dim={d}, norm="ortho"); torch.cat([{a}[:2], {b}[2:]]); {a}.clone().mul_({b}); {a}.tanh()
    torch.view_as_complex(torch.view_as_real({a} * 1).flip(-1)); {a}.reshape(25).flip(0).view(5, 5)
""")


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    rng, names, statements = random.Random(seed), ["z", "w"], []
    for number in range(10):
        step = rng.choice(STEPS).format(a=names[-1], b=rng.choice(names), d=rng.randrange(2))
        statements.append(f"(v{number} := {step})")
        names.append(f"v{number}")
    square = "torch.randn(5, 5, dtype=torch.complex64)"
    results = [f"[{', '.join(statements)}] and {names[-1]} * 1", f"{rng.choice(names)}.abs()"]
    subject = Compiled(task_text({"z": square, "w": square, **normal(x=(5, 5))}, results))
    assert_as_eager(subject, subject.random_variant(rng), subject.task.draw_inputs(DEVICE), rtol=1e-3, atol=1e-3)
