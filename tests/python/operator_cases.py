"""Expressions that together use every lowered operator, in groups that share their inputs.

Exporting costs far more than evaluating, so each group becomes one task that returns all of its expressions.
"""

import itertools
import random

SPECIAL = 'torch.tensor([float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 1, -1, 0.5, 2.5, -3, 30, -30, 100])'


def lines(text):
    """Expressions are separated by semicolons or line breaks."""
    return [part.strip() for line in text.splitlines() for part in line.split(";") if part.strip()]


def task_text(inputs, expressions, constructor=()):
    return "\n".join(
        [
            "import torch\nimport torch.nn.functional as F\nfrom torch import nn\ninf = float('inf')\n",
            "class Model(nn.Module):\n    def __init__(self):\n        super().__init__()",
            *(f"        {statement}" for statement in constructor),
            f"    def forward(self, {', '.join(inputs)}):\n        return [",
            *(f"            {expression}," for expression in expressions),
            f"        ]\n\ndef get_inputs():\n    return [{', '.join(inputs.values())}]\n",
        ]
    )


def normal(**shapes):
    return {name: f"torch.randn({list(shape)})" for name, shape in shapes.items()}


FUNCTIONS = lines("""
    -x; x.abs(); x.exp(); x.expm1(); x.log(); x.log1p(); x.log2(); x.log10(); x.exp2(); x.sqrt(); x.rsqrt()
    x.sin(); x.cos(); x.tan(); x.asin(); x.acos(); x.atan(); x.sinh(); x.cosh(); x.tanh(); x.atanh(); x.erf()
    x.floor(); x.ceil(); x.trunc(); x.round(); x.frac(); x.sign(); x.reciprocal(); x.square(); x.logit(0.01)
    x.isnan(); x.isinf(); x.isfinite(); x.nan_to_num(); x.nan_to_num(1.0, 2.0, 3.0); x / 3; x / 0; 2 / x; 1 - x
    x ** 0; x ** 1; x ** 2; x ** 3; x ** 7; x ** -1; x ** -2; x ** 0.5; x ** -0.5; x ** 1.7; x ** 11; 1.5 ** x
    x.clamp(-1, 2); x.clamp(2, -1); x.clamp_min(0.2); x.clamp_max(0.2); x > 0.5; x <= 0; x != x; x.logical_not()
    x.asinh(); x.acosh(); (x * 1e30).asinh(); (x * 1e30).acosh(); x.erfc(); x.signbit(); x.round(decimals=2) == 0.5
    (x * 9).round(decimals=-1); (x / 8).round(decimals=1) == 0.3
""")

ACTIVATIONS = lines("""
    x.relu(); F.relu6(x); x.sigmoid(); F.silu(x); F.mish(x); F.hardsigmoid(x); F.hardswish(x); F.logsigmoid(x)
    F.selu(x); F.elu(x, 0.7); F.celu(x, 0.7); F.softplus(x); F.softplus(x, 2, 3); F.softsign(x); F.tanhshrink(x)
    F.leaky_relu(x); F.leaky_relu(x, 2.0); F.leaky_relu(x, -0.5); F.hardtanh(x, -2, 0.5); F.threshold(x, 0.5, 7)
    F.hardshrink(x); F.softshrink(x); F.gelu(x.clamp_max(99), approximate="tanh"); F.gelu(x.clamp_max(99))
""")

PAIRS = lines("""
    x + y; x - y; x * y; x / y; torch.add(x, y, alpha=3); torch.rsub(x, y, alpha=2); torch.maximum(x, y)
    torch.min(x, y); torch.fmax(x, y); torch.fmin(x, y); x == y; x != y; x < y; x <= y; x > y; x >= y
    x.logical_and(y); x.logical_or(y); x.logical_xor(y); torch.where(x > y, x, y); x.clamp(y, y + 1)
""")

DIVISIONS = lines("""
    x // y; x % y; x.fmod(y); x.div(y, rounding_mode="trunc"); x.div(y, rounding_mode="floor"); x // 3; x % -3; 7 % y
    x % 3; x // -3
""")

REDUCTIONS = lines("""
    x.sum(); x.sum(1); x.sum((0, 2), keepdim=True); x.mean(); x.mean(-1); x.prod(1); x.max(); x.min(); x.amax((0, 1))
    x.amin(2); x.max(1); x.min(2, keepdim=True); x.max(0).values; x.argmax(); x.argmin(1); x.argmax(2, keepdim=True)
    x.var(); x.var(1, unbiased=False); x.std((0, 2)); x.var(2, correction=2); torch.var_mean(x, 1); torch.std_mean(x)
    (x > 0).any(); (x > 0).all(1); (x > 0).sum(2); (x > 0).max(1); x.any(dim=(0, 1)); x.cumsum(1); x.cumprod(-1)
    x.softmax(1); x.log_softmax(-1); x.logsumexp((0, 2)); F.softmin(x, 0); x.norm(); x.norm(1, dim=1); x.norm(3, dim=0)
    x.norm(inf, dim=2); x.norm(0); F.normalize(x); x[:1].softmax(0); x[:1].logsumexp(0); x[:1].max(0); x[:1].cumsum(0)
    x[:1].var(0, unbiased=False); x[1, 1, 1].sum(0); x[1, 1, 1].softmax(0); x.sum(dtype=torch.float64)
""")

GROUPS = {
    "functions": ({"x": f"torch.cat([torch.randn(20), {SPECIAL}])"}, FUNCTIONS),
    "activations": ({"x": f"torch.cat([torch.randn(20) * 3, {SPECIAL}])"}, ACTIVATIONS),
    "float pairs": (
        {"x": f"{SPECIAL}[:, None]", "y": SPECIAL},
        PAIRS
        + DIVISIONS
        + lines("""
            x ** y; x.atan2(y); x.xlogy(y); x.masked_fill(y > 0, -inf); x.hypot(y); (x * 1e30).hypot(y * 1e30)
            x.copysign(y); 1 / x.copysign(-0.0)
        """),
    ),
    "integer pairs": (
        {"x": "torch.arange(-7, 8)[:, None]", "y": "torch.tensor([-5, -2, -1, 1, 3], dtype=torch.int32)"},
        PAIRS
        + DIVISIONS
        + lines("""
            x & y; x | y; x ^ 5; ~x; x << y.abs(); x >> 1; x ** 3; x.abs(); x.sign(); x.floor(); x.relu(); x.sqrt()
            x.sum(); x.cumsum(0); y.prod(); x.max(0); y.argmin(); x.isnan(); x.to(torch.uint8); (x * 50).to(torch.int8)
        """),
    ),
    "promotion": (
        {
            "b": "torch.rand(9) < 0.5",
            "u": "torch.randint(255, (9,), dtype=torch.uint8)",
            "i": "torch.randint(-9, 9, (9,), dtype=torch.int8)",
            "h": "torch.randn(9, dtype=torch.float16)",
            "g": "torch.randn(9, dtype=torch.bfloat16)",
            "d": "torch.tensor(0.3, dtype=torch.float64)",
        },
        lines("""
            b + b; b * ~b; b + 1; b * 0.5; b < ~b; b == 1; b & (i > 0); b.cumsum(0); u + i; u + 200; u > i; u / 2
            i * 1.5; i > 0.5; i + d; h + d; h + g; h * i; h > 0.1; g == g.float(); g * 0.1; g.exp(); g.sum(); h.mean()
            g.softmax(0); h.max(0); h.to(torch.int32); h.bool(); h.view(torch.int16); g.float().view(torch.int32)
            torch.where(b, h, 2); torch.where(b, 1, 2.5); torch.cat([h, g, i]); (d * 1e5).half(); d.sigmoid()
            h.float().bfloat16().float(); u.amax(); F.layer_norm(g, [9]); g @ g; F.pairwise_distance(u, u.flip(0))
            i.signbit(); h.signbit(); i.copysign(h)
        """),
    ),
    "ternary": (
        normal(x=(3, 4, 2), y=(4, 1), z=(2,)),
        lines("""
            x.addcmul(y, z, value=2); x.addcdiv(y, z); x.lerp(y, 0.3); x.lerp(y, z); F.prelu(x, y[:, 0])
            F.prelu(z, z[:1]); F.glu(x, 1); x.masked_fill(y > 0, z[0]); x.clamp(max=y); F.cosine_similarity(x, y)
            x.dist(y, 3); (x + 1).as_strided((3, 3), (2, 5), 1)
        """),
    ),
    "reductions": (normal(x=(3, 5, 4)), REDUCTIONS),
    "reductions of special values": (
        {"x": f"torch.cat([{SPECIAL}, torch.full([8], -inf), torch.ones(39)]).roll(3).view(3, 5, 4)"},
        [case for case in REDUCTIONS if "_mean" not in case],
    ),
    "views": (
        normal(x=(4, 6, 5), y=(4, 2, 5), empty=(4, 0, 5)),
        lines("""
            x.view(8, 15); x.flatten(1).t(); x.permute(2, 0, 1).reshape(10, 3, 4); x.mT; x[None, :, 1:-1:2, -1]
            x[-99:99, 4:]; x[:, None].squeeze(); y[:, :1].expand(2, 4, 3, 5); x.split([1, 5], 1); x.chunk(4, 2)
            y.unbind(1); x.flip(0, -1); x.roll(7); x.roll((1, -8), (0, 1)); y.repeat(2, 1, 3, 1); x.unfold(1, 3, 2)
            x.diagonal(1, 1, 2); x.diagonal(-1, 2, 0); x.tril(); x.triu(2); x.tril(-9); x.triu(-9); x[0, 0].diag()
            torch.cat([x, y, x], 1); torch.cat([empty, y, empty], -2); torch.stack([y, -y, y], 2); x.clone()
            F.pad(x, (1, 2)); F.pad(x, (-1, 2, 0, 1), value=3); F.pad(F.pad(x, (1, 1), value=1), (1, 1), value=2)
            F.pad(x, (2, 1, 3, 0), "reflect"); F.pad(x, (2, 4), "replicate"); F.pad(x, (2, 1, 1, 3), "circular")
            x.slice_scatter(y, 1, 1, 5, 3); x.select_scatter(y[:, 0], 1, -2); F.unfold(x, (2, 3), 2, 1, 2)
            F.pixel_shuffle(x, 2); F.pixel_unshuffle(x[..., :4], 2); y.repeat_interleave(3, 1); x.clone().copy_(x[0])
        """),
    ),
    "factories": (
        normal(x=(2, 3)),
        lines("""
            torch.zeros_like(x); x.new_ones(4); torch.full((2,), 7); x.clone().fill_(2); torch.arange(5)
            torch.eye(3, 4)
            torch.arange(9, -4, -3); torch.arange(0.5, 2, 0.2); torch.linspace(-1, 2, 7); torch.linspace(3, 4, 1)
            x + torch.tensor(0.5); x * torch.tensor([1.0, -inf, 3.0]); torch.ones(3).sum() * x; torch.ones(3, 3).tril()
        """),
    ),
    "indexing": (
        {**normal(x=(4, 6, 5)), "i": "torch.randint(4, (3, 2))", "j": "torch.randint(-4, 4, (2,), dtype=torch.int32)"},
        lines("""
            x[i]; x[:, j]; x[i, j]; x[:, i, j]; x[j, :, i]; F.embedding(i, x[0]); x.index_select(2, i[0])
            x.gather(1, i[:, :, None].expand(3, 2, 4)); F.one_hot(i, 4); x.take_along_dim(x.argmax(1, True), 1)
            x[:3, :, 0].scatter(1, i, -inf); x[:3, :, 0].scatter(1, i, x[1]); x[0, :, :2].scatter_add(0, i, x[1])
            x.index_add(0, i[0], x[:2]); x.index_copy(1, i[0, :1], x[:, 1:2]); x.index_fill(2, j.long(), 3)
            x[0].diagonal_scatter(x[1, 0], -1); x.as_strided_scatter(x[0, :3, :2], (3, 2), (9, 2), 4)
        """),
    ),
    "orderings": (
        {"x": f"torch.cat([{SPECIAL}, torch.randint(3, (47,))]).roll(3).view(3, 5, 4)", "edges": "torch.arange(3.0)"},
        lines("""
            x.sort(1).values; x.sort(stable=True); x.sort(dim=0, descending=True, stable=True); x.topk(2, 1).values
            x.topk(1, largest=False).values; x.median(1).values; x[2].median(); x.kthvalue(2).values
            torch.bucketize(x, edges); torch.bucketize(x, edges, right=True); torch.searchsorted(edges, x, side="right")
            (x > 1).int().sort(stable=True); torch.bucketize(x, x[2].flatten()); torch.bucketize(x, edges[:1])
        """),
    ),
    "long orderings": (
        {"x": "torch.randn(2, 2500).round(decimals=2)"},
        lines("""
            x.sort(stable=True); x.topk(3).values; x.topk(1100, largest=False).values; torch.histc(x, 7, -2, 2)
        """),
    ),
    "resampling": (
        normal(x=(2, 2, 3, 4, 5)),
        [
            f"F.interpolate({operand}, {size}, mode={mode})"
            for operand, linear in [("x[0, 0]", "linear"), ("x[0]", "bilinear"), ("x", "trilinear")]
            for size in ["7", "scale_factor=3", "scale_factor=0.7"]
            for mode in ["'nearest'", "'nearest-exact'", f"'{linear}'", f"'{linear}', align_corners=True"]
        ],
    ),
    "norms": (
        normal(x=(3, 6, 4, 5), w=(6,), b=(6,), v=(4, 5)),
        lines("""
            F.layer_norm(x, [5]); F.layer_norm(x, [4, 5], v, v * 2, 0.1); F.rms_norm(x, [4, 5], v); F.rms_norm(x, [5])
            F.group_norm(x, 2, w, b); F.group_norm(x, 6); F.group_norm(x[..., 0, 0], 1, w); F.instance_norm(x)
            F.instance_norm(x, None, None, w, b); F.instance_norm(x, b, w.exp(), use_input_stats=False)
            F.batch_norm(x, b, w.exp(), w, b); F.batch_norm(x, None, None, w, b, True); F.local_response_norm(x, 3)
            torch.native_layer_norm(x, [5], None, None, 0.1); torch.native_group_norm(x, w, b, 3, 6, 20, 3, 0.1)
        """),
    ),
    "matmuls": (
        normal(a=(3, 4), b=(4, 5), v=(4,), p=(2, 3, 4), q=(2, 4, 5), c=(5,), s=(4, 4)),
        lines("""
            a @ b; a.mm(b); a @ v; v @ b; v @ v; a.mv(v); v.dot(v); p.bmm(q); p @ b; a @ q; p @ v; v @ q; b.T @ a.T
            p[:, None] @ q; a[:, :1] @ b[:1]; c.addmm(a, b, beta=2, alpha=3); (c / 0).addmm(a, b, beta=0)
            c.baddbmm(p, q); c.addbmm(p, q); c.addmv(b.T, v); F.linear(p, b.T, c); F.linear(v, a); F.linear(a, v)
            F.bilinear(a[:, :3], a, p, v[:2]); v.outer(c); torch.tensordot(p, q, ([0, 2], [0, 1])); a[1:, ::2] @ b[:2]
            torch.einsum("bij,bjk->ki", p, q); torch.einsum("...j, jk", p, b); torch.einsum("ii", s)
            torch.einsum("ii->i", s); torch.einsum("ij,jk,lk->li", a, b, b); torch.einsum("b...,k->...k", p, c)
            torch.einsum("ij,ij->ij", a, a[:1]); F.pad(a, (1, 0)) @ b.T; p.transpose(1, 2).reshape(6, 4) @ b
        """),
    ),
    "attention": (
        {**normal(q=(2, 4, 3, 8), k=(2, 4, 5, 8), m=(3, 5)), "keep": "torch.ones(3, 5, dtype=torch.bool).tril(-1)"},
        [
            f"F.scaled_dot_product_attention(q, {rest})"
            for rest in lines("""
                k, -k; k, k, is_causal=True; k, k, m, scale=0.3; k, k, keep; k[:, :2], k[:, 2:], enable_gqa=True
            """)
        ],
    ),
    "losses": (
        {
            **normal(x=(5, 4), y=(5, 4), z=(5, 4, 3)),
            "p": "torch.rand(5, 4).softmax(1).triu()",
            "t": "torch.tensor([3, 0, 1, 1, 2])",
            "w": "torch.rand(4)",
        },
        [
            f"F.{loss}, reduction={reduction!r})"
            for reduction in ["none", "mean", "sum"]
            for loss in lines("""
                mse_loss(x, y; l1_loss(x, y; smooth_l1_loss(x, y, beta=0.7; huber_loss(x, y, delta=0.7; kl_div(x, p
                kl_div(x, y, log_target=True; binary_cross_entropy(p, y.sigmoid(), w; cross_entropy(x, t
                binary_cross_entropy_with_logits(x, p, w, pos_weight=w; triplet_margin_loss(x, y, p, swap=True
                cross_entropy(x, t, w, ignore_index=1, label_smoothing=0.1; cross_entropy(x[0], t[0]; nll_loss(x, t, w
                cross_entropy(x, p, w, label_smoothing=0.2; cross_entropy(z, t[:, None].expand(5, 3), w
            """)
        ]
        + ["F.pairwise_distance(x, y, 1)", "F.kl_div(x, p, reduction='batchmean')"],
    ),
    "adaptive pools": (
        normal(x=(2, 2, 5, 6, 7)),
        [
            f"F.adaptive_{kind}_pool{dimensions}d({operand}, {size}{rest})"
            for (dimensions, operand), size, (kind, rest) in itertools.product(
                [(1, "x[0, 0]"), (2, "x[0]"), (3, "x")], [1, 3, 8], [("avg", ""), ("max", ", return_indices=True")]
            )
        ]
        + ["F.adaptive_avg_pool1d(x[0, 0, :, :, :1], 4)"],
    ),
}


def random_pool(rng):
    """A pool of `x`, which has three spatial axes of seven elements or more."""
    dimensions = rng.randint(1, 3)
    kernel = [rng.randint(1, 3) for _ in range(dimensions)]
    stride = [rng.randint(1, 3) for _ in kernel]
    padding = [rng.randint(0, size // 2) for size in kernel]
    common = f"x[{'0, ' * (3 - dimensions)}...], {kernel}, {stride}, {padding}, ceil_mode={rng.random() < 0.5}"
    if rng.random() < 0.5:
        dilation = [rng.randint(1, 2) for _ in kernel]
        return f"F.max_pool{dimensions}d({common}, dilation={dilation}, return_indices={rng.random() < 0.3})"
    override = ", divisor_override=5" if dimensions > 1 and rng.random() < 0.2 else ""
    return f"F.avg_pool{dimensions}d({common}, count_include_pad={rng.random() < 0.5}{override})"


def random_convolution(rng, suffix="", channels=(1, 2, 3), most_elements=60):
    """The inputs of a convolution, by name, and the expression."""
    dimensions = rng.randint(1, 3)
    groups = rng.choice([1, 1, 1, 2, 3])
    inputs, outputs = rng.choice(channels), rng.choice(channels)
    kernel = [rng.randint(1, 5 - dimensions + (dimensions > 1)) for _ in range(dimensions)]
    stride = [rng.choice([1, 1, 2, 2, 3]) for _ in kernel]
    dilation = [rng.choice([1, 1, 1, 2, 3]) for _ in kernel]
    reach = [(size - 1) * step for size, step in zip(kernel, dilation, strict=True)]
    padding = [rng.randint(0, min(far // 2 + 1, 2)) for far in reach]
    size = [rng.randint(2, max(3, round(most_elements ** (1 / dimensions)))) for _ in kernel]
    x, w, b = (name + suffix for name in "xwb")
    bias = b if rng.random() < 0.7 else None
    if rng.random() < 0.5:
        extra = [rng.randrange(step) for step in stride]
        padding = [min(pad, far // 2) for pad, far in zip(padding, reach, strict=True)]
        weight = [groups * inputs, outputs, *kernel]
        call = f"conv_transpose{dimensions}d({x}, {w}, {bias}, {stride}, {padding}, {extra}, {groups}, {dilation})"
    else:
        size = [extent + far for extent, far in zip(size, reach, strict=True)]
        weight = [groups * outputs, inputs, *kernel]
        named = repr(rng.choice(["same", "valid"])) if max(stride) == 1 else padding
        call = f"conv{dimensions}d({x}, {w}, {bias}, {stride}, {named}, {dilation}, {groups})"
    shapes = {x: [rng.randint(1, 2), groups * inputs, *size], w: weight, b: [groups * outputs]}
    return normal(**shapes), f"F.{call}", dimensions


def _convolutions(rng, count):
    drawn = [random_convolution(rng, str(number), most_elements=20) for number in range(count)]
    return {name: code for inputs, _, _ in drawn for name, code in inputs.items()}, [call for _, call, _ in drawn]


_rng = random.Random(1)
GROUPS["pools"] = (normal(x=(1, 2, 7, 8, 9)), [random_pool(_rng) for _ in range(60)])
GROUPS["convolutions"] = _convolutions(_rng, 40)
