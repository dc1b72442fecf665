"""Random modules that write in place, keep state and return views, called several times beside eager PyTorch.

All that a caller can see must agree: values, strides, which tensors share memory, and errors. A call may be refused
only for arguments that lie in memory in another way than the example's.
"""

import copy
import itertools
import random
import warnings

import torch
from emitted import DEVICE, Compiled
from operator_cases import lines

from kernelwright.host.memory import memory_overlaps
from kernelwright.worker.loading.task import TaskError

SHAPES = [(4, 6), (6, 6), (3, 4, 4), (2, 3, 4, 6), (2, 4, 1, 6), (3, 3, 3, 3)]
# {s} is the shape, {p} an order of its axes, and {q} the shape in that order.
LAYOUTS = lines("""
    torch.randn({s}); torch.randn({s}); torch.randn({s}); torch.randn({q}).movedim(list(range(len({s}))), {p})
    torch.randn({q}).movedim(list(range(len({s}))), {p}); torch.randn(3, *{s})[1]; torch.randn(*{s}, 2)[..., 1]
    torch.randn({s}[1:]).expand({s}); torch.randn({s}).repeat_interleave(2, 0)[::2]
""")
SECOND_ARGUMENTS = [*LAYOUTS, "x", "x", "x[:]", "x.flip(0)"]
PAIRS = lines("""
    torch.randn(2, *{s}).unbind(); torch.randn(*{s}, 2).unbind(-1); (z := torch.randn({s})), z[0].expand({s})
    (z := torch.randn(2, *{s}))[0], z.flatten(0, 1)[1:][:{s}[0]]
""")

# {x} is a recent value, {y} any earlier one, {d} and {e} axes.
VALUES = lines("""
    {x}.tanh(); {x} * 2; {x} + {y}; {x}.relu() * {y}; 1 - {x}; F.gelu({x}); {x}.clone(); {x}.softmax({d}); {x}.sum({d})
    {x}.mean({d}, keepdim=True); {x}.cumsum({d}); torch.where({x} > 0, {x}, {y}); torch.cat([{x}, {y}], {d})
    F.pad({x}, (1, 1)); reflected({x}); self.conv({x}); F.max_pool2d({x}, 2); {x}.flip({d})
    F.adaptive_avg_pool2d({x}, 1); F.layer_norm({x}, {x}.shape[-1:]); torch.zeros_like({x}); {x}.double().float()
    self.linear({x}); F.interpolate({x}, scale_factor=2); {x}.masked_fill({y} > 0, 1); {x}.amax({d})
    self.norm({x}); F.avg_pool2d({x}, 2); {x}.sort({d}).values; {x}.tril(); {x} @ {y}.mT; torch.stack([{x}, {y}])
""")
VIEWS = lines("""
    {x}.transpose({d}, {e}); {x}.flatten(); {x}.flatten(1); {x}.reshape(-1, {x}.shape[-1]); {x}.contiguous(); {x}[0]
    {x}[..., 1:]; {x}[::2]; {x}.view(-1); {x}.unsqueeze({d}); {x}.detach(); {x}.chunk(2, {d})[-1]; {x}.diagonal()
    {x}.contiguous(memory_format=torch.channels_last); {x}[:1].expand_as({x}); F.dropout({x}, 0.5, False); {x}.float()
    {x}.as_strided((2, 2), (1, 2)); {x}.as_strided((3,), (2,), 1); {x}.unfold({d}, 2, 1); self.state; self.plain
""")
WRITES = lines("""
    {x}.relu_(); {x}.mul_(3); {x}.add_({y}.clone()); {x}.copy_({y}.tanh()); {x}[0].zero_(); {x}.clamp_(-0.5, 0.5)
    self.state.add_({x}.mean()); self.plain.mul_(0.5); {x}[..., :1].fill_(2); {x}.diagonal().add_(1)
    {x}.index_copy_({d}, at({x}, {d}), {y}.index_select({d}, at({y}, {d}))); {x}.index_fill_({d}, at({x}, {d}), 3)
    {x}.index_add_({d}, at({x}, {d}).repeat(2), {y}.index_select({d}, at({y}, {d}).repeat(2)))
    {x}.scatter_add_({d}, {y}.argmax({d}, True), {y}.tanh()); {x}.scatter_({d}, {y}.argmin({d}, True), 0.5)
    {x}.index_put_([at({x}, 0) - len({x})], {y}[-1].clone(), True); {x}.index_put_([{y} > 0], {x}[{y} > 0] * 2)
    self.state.index_copy_({d}, at({x}, {d})[:1], {x}.sum({d}, True)); self.state[0].copy_(self.state[-1] + {x}[0])
    {x}.as_strided((2, 2), (1, 3)).mul_(2); {x}.select({d}, 0).copy_({y}.mean({d})); {x}[1:].copy_({x}[:-1] * 2)
""")
ASSIGNMENTS = lines("""
    self.state = (self.state + {x}).tanh(); self.state = self.state * 0.5 + {x}.mean(); self.last = {x}
    self.plain = self.plain + {x}.mean(); self.state, self.plain = self.plain, self.state
""")
REFUSALS = lines("""
    is expanded; takes as_strided of; several views; has internal overlap; was an as_strided() call
    writes through unfold
""")

TASK = """import torch
import torch.nn.functional as F
from torch import nn

def reflected(x):
    # Files give CUDA's strides. The CPU's own kernel keeps channels last, which CUDA's does not.
    return F.pad(x if x.is_cuda else x.contiguous(), (1, 1, 1, 0), "reflect")

def at(x, axis):
    first = x[(0,) * x.dim()] > 0.1
    return (torch.arange(min(x.shape[axis], 2), device=x.device) + first) % x.shape[axis]

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.randn({shape}))
        self.plain = torch.randn({shape})
        self.conv, self.linear = nn.Conv2d({shape}[1], 4, 1), nn.Linear({shape}[-1], 3)
        self.norm = nn.BatchNorm2d({shape}[1], eps=0.1)

    def forward(self, x, y):
{body}
        return {results},

def get_inputs():
    {arguments}
    return [x, y]
"""


def random_arguments(rng, shape):
    def laid_out(options):
        order = rng.sample(range(len(shape)), len(shape))
        if len(shape) == 4 and rng.random() < 0.6:
            order = [0, 2, 3, 1]
        return rng.choice(options).format(s=shape, p=order, q=[shape[axis] for axis in order])

    return (
        f"x, y = {laid_out(PAIRS)}"
        if rng.random() < 0.2
        else f"x = {laid_out(LAYOUTS)}; y = {laid_out(SECOND_ARGUMENTS)}"
    )


def drawn(arguments, seed, device=DEVICE):
    names = {"torch": torch}
    torch.manual_seed(seed)
    with torch.device(device):
        exec(arguments, names)
    return [names["x"], names["y"]]


def random_task(rng):
    """Its text, its shape, and the code that makes its arguments. Only statements that PyTorch accepts are kept."""
    shape = rng.choice(SHAPES)
    arguments, statements, names = random_arguments(rng, shape), [], ["x", "y"]

    def text(results):
        body = "\n".join(f"        {statement}" for statement in statements)
        return TASK.format(shape=shape, body=body, results=", ".join(results), arguments=arguments)

    for _ in range(rng.randint(2, 9)):
        family = rng.choice([VALUES] * 3 + [VIEWS] * 3 + [WRITES] * 2 + [ASSIGNMENTS])
        axes = {axis: rng.randrange(-1, len(shape)) for axis in "de"}
        code = rng.choice(family).format(x=rng.choice(names[-3:]), y=rng.choice(names), **axes)
        statements.append(code if family is ASSIGNMENTS else f"v{len(names)} = {code}")
        module = {}
        exec(text(["x"]), module)
        try:
            with torch.no_grad():
                model = module["Model"]()
                model(*drawn(arguments, 0, "cpu"))
            assert model.state.shape == model.plain.shape == shape
            names += [] if family is ASSIGNMENTS else [f"v{len(names)}"]
        except (RuntimeError, IndexError, ValueError, AssertionError, NotImplementedError):
            statements.pop()
    return text([names[-1], *rng.choices(names, k=rng.randrange(3))]), shape, arguments


def visible(model, arguments):
    """What the caller holds after a call: the results, the arguments, and the state from before and after."""
    before = [model.state, model.plain]
    with torch.no_grad():
        results = model(*arguments)
    last = [model.last] if hasattr(model, "last") else []
    return {"results": list(results), "given": [*arguments, *before], "state": [*model.buffers(), model.plain, *last]}


def differences(got, wanted):
    def strides(tensor):
        return [stride for stride, extent in zip(tensor.stride(), tensor.shape, strict=True) if extent > 1]

    pairs = [
        (f"{kind} {i}", a, b) for kind in wanted for i, (a, b) in enumerate(zip(got[kind], wanted[kind], strict=True))
    ]
    for name, a, b in pairs:
        largest = float(b.nan_to_num(0, 0, 0).abs().max()) if b.numel() else 1
        if a.shape != b.shape or not torch.allclose(a, b, rtol=2e-3, atol=2e-3 * max(1, largest), equal_nan=True):
            yield f"{name} is {a.flatten()[:4].tolist()}, not {b.flatten()[:4].tolist()}"
        elif name.startswith("results") and strides(a) != strides(b) and b.numel():
            yield f"{name} has strides {a.stride()}, not {b.stride()}"
    for (name, a, b), (other, c, d) in itertools.combinations(pairs, 2):
        if memory_overlaps(a, c) != memory_overlaps(b, d):
            yield f"{name} and {other} share memory: {memory_overlaps(a, c)}, not {memory_overlaps(b, d)}"


def check_calls(seed, calls=5):
    """Raises an AssertionError that holds the task and the emitted file, unless they agree. Gives the calls served."""
    rng = random.Random(seed)
    with warnings.catch_warnings(action="ignore"):
        text, shape, example = random_task(rng)
    try:
        compiled = Compiled(text)
    except TaskError as error:
        assert any(reason in str(error) for reason in REFUSALS), f"seed {seed}: {error}\n{text}"
        return 0
    served = 0
    try:
        model = compiled.load(compiled.random_variant(rng) if seed % 2 else compiled.compile({"launches": "graph"}))
        reference = copy.deepcopy(compiled.model)
        model.plain.copy_(reference.plain)
        for call in range(calls):
            arguments = example if call < 3 else random_arguments(rng, shape)
            try:
                with warnings.catch_warnings(action="ignore"):
                    wanted = visible(trial := copy.deepcopy(reference), drawn(arguments, call))
            except RuntimeError:
                continue  # eager cannot view or overwrite such arguments
            try:
                got = visible(model, drawn(arguments, call))
            except ValueError as error:
                assert arguments != example and type(error).__name__ == "LayoutError", error
                continue
            reference, served = trial, served + 1
            found = list(differences(got, wanted))
            assert not found, f"call {call}, {arguments}: {found[0]}"
    except Exception as error:
        raise AssertionError(f"seed {seed}: {type(error).__name__}: {error}\n{text}\n{compiled.source}") from error
    return served
