"""Times the CUDA C++ templates beside their peers on a Hopper GPU, and measures everyone's error against float64.

python benchmarks/hopper.py [attention] [forward] [backward] [swiglu] [rope] [norm] [matmul] [linear] [padded]
"""

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from kernelwright import _core, live_module, ops
from kernelwright.capture import capture_module
from kernelwright.ops import definitions

ROUNDS = 3
Contestants = dict[str, Callable[[], Any]]
# A name; the contestants, ours first; the part of a result that is checked, and its truth; operations or bytes.
Race = tuple[str, Contestants, Callable[[Any], Tensor], Tensor, float]


def draw(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def peers(function: Callable[..., Any], *arguments: Any) -> Contestants:
    compiled = torch.compile(function, dynamic=False)
    return {"eager": lambda: function(*arguments), "compile": lambda: compiled(*arguments)}


def copy_of(size: int) -> Contestants:
    source = draw(size // 4)
    target = torch.empty_like(source)
    return {"copy": lambda: target.copy_(source)}


def attention(length: int) -> Race:
    q, k, v = draw(3, 16384 // length, 16, length, 128)

    def by(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    contestants = {
        "ours": lambda: ops.attention(q, k, v, causal=True),
        "cudnn": lambda: by(SDPBackend.CUDNN_ATTENTION),
        "flash2": lambda: by(SDPBackend.FLASH_ATTENTION),
    }
    truth = definitions.attention(*(it[-1:, -1:].double() for it in (q, k, v)), True, 128**-0.5)
    return f"attention {length}", contestants, lambda out: out[-1:, -1:], truth, 2.0 * q.numel() * length


class Heads(NamedTuple):
    """Attention in training. Its tensors are views of [batch, position, head], as a model's are."""

    batch: int
    heads: int
    key_heads: int
    length: int
    size: int
    kind: str = "causal"  # or "full", "dropout" (causal too), "ordered" (likewise), "padded", "packed" or "biased"

    def mask(self) -> Tensor | None:
        at = torch.arange(self.length, device="cuda")
        if self.kind == "biased":
            return draw(self.batch, 1, self.length, self.length)
        if self.kind == "packed":  # documents of about 500 tokens
            number = (torch.rand(self.batch, 1, 1, self.length, device="cuda") < 0.002).cumsum(-1)
            return (number == number.mT) & (at <= at[:, None])
        ends = torch.randint(self.length // 2, self.length, (self.batch, 1, 1, 1), device="cuda")
        return at < ends if self.kind == "padded" else None


def training(shape: Heads, is_backward: bool) -> Race:
    """Operations are counted as if a mask hid nothing. Under dropout each has a mask of its own, and so no error."""
    counts = (shape.heads, shape.key_heads, shape.key_heads, shape.heads)
    *leaves, gradient = (draw(shape.batch, shape.length, it, shape.size).transpose(1, 2) for it in counts)
    mask, dropout = shape.mask(), 0.1 * (shape.kind == "dropout")
    causal = mask is None and shape.kind != "full"

    def contestant(backend: SDPBackend | None, q: Tensor, k: Tensor, v: Tensor, rows: slice) -> Callable[[], Tensor]:
        given, part = [it[rows].detach().requires_grad_() for it in (q, k, v)], None if mask is None else mask[rows]
        part = part.to(q.dtype) if part is not None and part.is_floating_point() else part

        @torch.enable_grad()
        def attend() -> Any:
            if backend is None:
                return ops.attention(*given, causal=causal, mask=part, dropout=dropout)
            with sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(*given, part, dropout, causal, enable_gqa=True)

        def differentiate() -> Tensor:
            torch.use_deterministic_algorithms(shape.kind == "ordered" and backend != SDPBackend.MATH)
            found = torch.autograd.grad(out, given, gradient[rows, : q.shape[1]], retain_graph=True)[0]
            torch.use_deterministic_algorithms(False)
            return found

        out = attend()
        return differentiate if is_backward else attend

    libraries = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash2": SDPBackend.FLASH_ATTENTION}
    if shape.kind == "ordered" or mask is not None:  # cuDNN has no fixed order, and FlashAttention takes no mask
        del libraries["flash2" if mask is not None else "cudnn"]
    contestants = {who: contestant(it, *leaves, slice(None)) for who, it in {"ours": None, **libraries}.items()}
    truth = contestant(SDPBackend.MATH, *(it[:, :1].double() for it in leaves), slice(1))().detach()
    work = (10.0 if is_backward else 4.0) * gradient.numel() * shape.length / (1 + causal)
    name = f"{'backward' if is_backward else 'forward'} {' '.join(map(str, shape))}"
    return name, contestants, lambda out: out[:1, :1], truth * (torch.nan if dropout else 1), work


def forward(shape: Heads) -> Race:
    return training(shape, is_backward=False)


def backward(shape: Heads) -> Race:
    return training(shape, is_backward=True)


def swiglu(tokens: int) -> Race:
    x, gate, up = (draw(rows, 4096, dtype=torch.float8_e4m3fn) for rows in (tokens, 14336, 14336))
    scale = torch.tensor(0.125, device="cuda")

    def plain(x: Tensor, gate: Tensor, up: Tensor, scale: Tensor) -> Tensor:
        a, b = (torch._scaled_mm(x, weight.t(), scale, scale, out_dtype=torch.bfloat16) for weight in (gate, up))
        return functional.silu(a) * b

    contestants = {"ours": lambda: ops.swiglu_fp8(x, gate, up, scale, scale, scale), **peers(plain, x, gate, up, scale)}
    a, b = (x[-256:].double() @ weight.double().T / 64 for weight in (gate, up))
    return f"swiglu {tokens}", contestants, lambda out: out[-256:], functional.silu(a) * b, 4.0 * tokens * gate.numel()


def rope(length: int) -> Race:
    q, k, (cos, sin) = draw(8, 32, length, 128), draw(8, 8, length, 128), draw(2, length, 64)

    def plain(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        return [x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin for x in (q, k)]

    size = 2 * (q.nbytes + k.nbytes)
    contestants = {"ours": lambda: ops.rope(q, k, cos, sin), **peers(plain, q, k, cos.repeat(1, 2), sin.repeat(1, 2))}
    truth = definitions.rope(k[-1:].double(), cos.double(), sin.double(), None, False)
    return f"rope {length}", {**contestants, **copy_of(size)}, lambda out: out[1][-1:], truth, size


def norm(hidden: int) -> Race:
    (x, residual), (weight, bias) = draw(2, 2**27 // hidden, hidden), draw(2, hidden)

    def plain(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        total = residual + 0.5 * x
        return functional.layer_norm(total, total.shape[-1:], weight, bias), total

    contestants = {"ours": lambda: ops.add_layer_norm(x, residual, weight, bias, alpha=0.5)}
    truth, _ = plain(x[-64:].double(), residual[-64:].double(), weight.double(), bias.double())
    others = {**peers(plain, x, residual, weight, bias), **copy_of(4 * x.nbytes)}
    return f"norm {hidden}", {**contestants, **others}, lambda out: out[0][-64:], truth, 4 * x.nbytes


class Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Tensor) -> Tensor:
        return self.function(*arguments)


def compiled(target: str, function: Callable[..., Tensor], *arguments: Tensor) -> Callable[[], Tensor]:
    capture = capture_module(Function(function), list(arguments))
    capture.update(preamble="\nModel = torch.nn.Module\n", base_class="Model", guards=[], built_for=[], checks=[])
    source = _core.compile_capture(json.dumps(capture), _core.Chip("h100"), {}, {}, target)["source"]
    model = live_module.load(source).ModelNew()
    return lambda: model(*arguments)


def matmul(distribution: str) -> Race:
    a, b = (getattr(torch, distribution)(rows, 8192, device="cuda") for rows in (1024, 8192))
    ours, triton = (compiled(target, functional.linear, a, b) for target in ("cuda", "triton"))
    contestants = {"ours": ours, "cublas": lambda: a @ b.T, "our triton": triton}
    return f"matmul {distribution}", contestants, lambda out: out, a.double() @ b.double().T, 2.0 * len(a) * b.numel()


def linear(sizes: tuple[int, int, int]) -> Race:
    rows, columns, depth = sizes
    x, weight, bias = draw(rows, depth), draw(columns, depth), draw(columns)
    contestants = {
        "ours": compiled("cuda", functional.linear, x, weight, bias),
        "cublas": lambda: functional.linear(x, weight, bias),
    }
    truth = functional.linear(x[-32:].double(), weight.double(), bias.double())
    return f"{rows}x{columns}x{depth}", contestants, lambda out: out[-32:], truth, 2.0 * rows * weight.numel()


def padded(length: int) -> Race:
    """Each sequence has from half of the keys to all of them."""
    q, k, v = draw(3, 64, 12, length, 64)
    seen = torch.arange(length, device="cuda") < torch.randint(length // 2, length, (64, 1, 1, 1), device="cuda")
    attend = functional.scaled_dot_product_attention
    contestants = {"ours": compiled("cuda", attend, q, k, v, seen), "eager": lambda: attend(q, k, v, seen)}
    truth = attend(*(it[-1:].double() for it in (q, k, v)), seen[-1:])
    return f"padded {length}", contestants, lambda out: out[-1:], truth, 4.0 * q.numel() * length


TRAINED = (
    Heads(8, 12, 12, 1024, 64),
    Heads(4, 32, 8, 2048, 64),
    Heads(64, 12, 12, 197, 64, "full"),
    Heads(4, 32, 32, 4096, 64, "full"),
    Heads(16, 16, 16, 1024, 128),
    Heads(4, 32, 8, 4096, 128),
    Heads(1, 16, 16, 16384, 128),
    Heads(4, 16, 16, 4096, 128, "full"),
    Heads(8, 12, 12, 1024, 64, "dropout"),
    Heads(4, 16, 16, 4096, 128, "dropout"),
    Heads(32, 12, 12, 512, 64, "padded"),
    Heads(4, 16, 16, 4096, 128, "packed"),
    Heads(8, 12, 12, 1024, 64, "biased"),
)
SUITES: dict[Callable[[Any], Race], tuple[Any, ...]] = {
    attention: (1024, 4096, 16384),
    backward: (*TRAINED, Heads(4, 32, 8, 2048, 64, "ordered"), Heads(4, 32, 8, 4096, 128, "ordered")),
    forward: TRAINED,
    swiglu: (16, 512, 8192),
    rope: (4096,),
    norm: (1024, 4096, 16384, 65536),
    matmul: ("rand", "randn"),
    linear: ((26304, 2304, 768), (6400, 768, 3072), (4096, 4096, 4096), (539, 768, 3072), (32, 2048, 8192)),
    padded: (411,),
}


def back_to_back(call: Callable[[], Any]) -> float:
    return float(do_bench(call, warmup=10, rep=50, return_mode="median"))


def behind_the_host(call: Callable[[], Any]) -> float:
    """The device waits before each call, so that autograd's time on the host, which may be longer, is left out."""
    cache = torch.empty(256 << 20, dtype=torch.int8, device="cuda")
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(9)]
    call()
    for start, end in spans:
        torch.cuda._sleep(2_000_000)
        cache.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans)


def run(race: Race, timer: Callable[[Callable[[], Any]], float]) -> Iterator[str]:
    """Contestants take turns. A time is the median over the rounds of the timer's median, with a cold L2."""
    name, contestants, checked, truth, work = race
    times: dict[str, list[float]] = {who: [] for who in contestants}
    for _ in range(ROUNDS):
        for who, call in contestants.items():
            times[who].append(timer(call))
    ours = statistics.median(times["ours"])
    for who, call in contestants.items():
        ms = statistics.median(times[who])
        error = "" if who == "copy" else f"  error {(checked(call()).double() - truth).norm() / truth.norm():.2e}"
        yield f"{name:38}{who:11}{ms:8.4f} ms {work / ms / 1e9:8.2f} T/s  ours is {ms / ours:.3f}x{error}"


def main() -> None:
    torch.set_grad_enabled(False)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "cuDNN", torch.backends.cudnn.version())
    for suite, settings in SUITES.items():
        for setting in settings if suite.__name__ in sys.argv[1:] or not sys.argv[1:] else ():
            print(
                *run(suite(setting), behind_the_host if suite in (forward, backward) else back_to_back),
                sep="\n",
                flush=True,
            )


if __name__ == "__main__":
    main()
