"""Builds random modules, and compares their emitted files with PyTorch under random decisions and schedules.

PYTHONPATH=python python tests/python/fuzz.py FIRST_SEED COUNT [MODE ...]

Each MODE is a key of MODES. With several, the seeds take them in turn.
"""

import math
import random
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from emitted import DEVICE, Compiled
from fuzz_calls import check_calls
from fuzz_control import check_control
from operator_cases import lines, random_convolution, task_text

from kernelwright.worker.loading.task import TaskError

SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 31, 32, 33, 48, 64, 65, 100, 128, 130, 257, 300, 1000, 2050, 9000, 40000]

# {x} is the last value, {y} any earlier one, {d} and {e} axes, {n} a small number, {b} a new input that broadcasts to
# {x}, {c} one with a value for each channel, {l} one like the last axis, and {m} a matrix that multiplies it.
POINTWISE = lines("""
    {x}.relu(); {x}.tanh(); {x}.sigmoid(); F.gelu({x}); F.mish({x}); F.hardswish({x}); F.leaky_relu({x}); {x} / 3
    {x} * -0.5; {x} + {b}; {x} * {b}; {b} - {x}; {x}.clamp(-1, 0.5); torch.minimum({x}, {b}); {x} + {y}; {x} * {y}
    {x}.masked_fill({b} > 0.5, 2); {x}.abs(); F.softplus({x}); {x} ** 2
""")
REDUCTIONS = lines("""
    {x}.sum({d}); {x}.mean({d}, keepdim=True); {x}.mean(({d}, {e})); {x}.amax({d}); {x}.amin(({d}, {e}), keepdim=True)
    {x}.softmax({d}); {x}.log_softmax({d}); {x}.logsumexp({d}, keepdim=True); {x}.var({d}, unbiased=False); {x}.mean()
    {x} - {x}.mean({d}, keepdim=True); {x} * {x}.amax(({d}, {e}), keepdim=True); {x}.norm(dim={d}); {x}.cumsum({d})
    {x}.softmax(1); {x}.amin(1, keepdim=True); {x}.mean(list(range(2, {x}.dim()))); {x}.flip({d}).cumsum({d}).flip({d})
    {x}.gather({d}, {x}.argmax({d}, keepdim=True)); {x}.min({d}).values; ({x}.tanh() * 0.01 + 1).cumprod({d})
""")
NORMS = lines("""
    F.layer_norm({x}, {l}.shape, {l}, eps=0.1); F.group_norm({x}, {n}, {c}, {c}, 0.1); F.instance_norm({x}, eps=0.1)
    F.batch_norm({x}, None, None, {c}, {c}, True, eps=0.1); F.rms_norm({x}, {x}.shape[-2:], eps=0.1)
""")
POOLS = lines("""
    F.max_pool{k}d({x}, {n}); F.avg_pool{k}d({x}, {n}); F.max_pool{k}d({x}, 3, 2, 1); F.max_pool{k}d({x}, 2)
    F.avg_pool{k}d({x}, 3, {n}, 1, ceil_mode=True, count_include_pad=False); F.adaptive_avg_pool{k}d({x}, {n})
    F.max_pool{k}d({x}, 2, ceil_mode=True); F.interpolate({x}, scale_factor=2); F.avg_pool{k}d({x}, 2)
""")
VIEWS = lines("""
    {x}.transpose({d}, {e}); {x}.flatten({d}); {x}.unflatten({d}, ({n}, -1)); {x}.unsqueeze({d}); {x}.flip({d})
    {x}[..., 1:]; {x}[:, ::2]; {x}.select({d}, -1); {x}.roll({n}, {d}); F.pad({x}, (1, {n})); {x}.tril()
    torch.cat([{x}, {y}], {d}); torch.cat([{x}, {x}.tanh()], {d}); {x}.repeat_interleave(2, {d}); {x}.chunk(2, {d})[-1]
    F.pad({x}, (2, 1), "reflect"); {x}.unfold({d}, {n}, 2); {x}.sort({d}).values; {x}.reshape(-1, {x}.shape[0])
    {x}.transpose({d}, {e}).flatten(1); {x}[..., 1:].flatten({d})
""")
CONTRACTIONS = lines("""
    {x} @ {m}; F.linear({x}, {m}.T.contiguous()); {x} @ {y}.mT / {x}.shape[-1]; {x}.mT @ {x} / {x}.shape[-2]; {x} @ {l}
    F.conv{k}d({x}, {w}, padding=1); F.conv_transpose{k}d({x}, {w}.transpose(0, 1), stride=2)
""")
FAMILIES = [POINTWISE] * 5 + [REDUCTIONS] * 4 + [NORMS, POOLS, VIEWS] * 2 + [CONTRACTIONS]
LAYERS = lines("""
    F.conv{k}d({x}, {w}, padding=1); F.conv{k}d({x}, {w}, stride=2, padding=1); F.conv{k}d({x}, {p}); {x} + {y}
    torch.cat([{x}, F.conv{k}d({x}, {w}, padding=1).relu()], 1); torch.cat([F.conv{k}d({x}, {p}), {y}, {x}], 1)
    F.conv{k}d({x}, {g}, padding=1, groups={x}.shape[1]); {x}.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
""")
NETWORK_FAMILIES = [LAYERS] * 8 + [POINTWISE, NORMS, POOLS] * 2 + [REDUCTIONS, VIEWS, CONTRACTIONS]
# Views that divide an index, and views that move one backwards.
REGROUPINGS = lines("""
    {x}.transpose({d}, {e}).flatten({d}); {x}.reshape({x}.shape[{d}], -1); {x}.reshape(-1, {x}.shape[{d}])
    {x}.flip({d}); {x}.select({d}, -1); F.pad({x}, ({n}, -1)); {x}[..., :-1]
""")
VIEW_FAMILIES = [REGROUPINGS] * 8 + [VIEWS] * 2 + [POINTWISE, REDUCTIONS, POOLS, CONTRACTIONS]
# {z} is a new input like {x}; {i} lists positions along {d}, each once, and {j} some of them many times.
WRITES = lines("""
    {x}.index_copy({d}, {i}, {z}.index_select({d}, {i})); {x}.index_add({d}, {j}, {y}.index_select({d}, {j}).tanh())
    {x}.index_add_({d}, {j}, {z}.index_select({d}, {j})); {y}.index_copy_({d}, {i}, {x}.index_select({d}, {i}.flip(0)))
    {z}.index_add_({d}, {j}, {x}.index_select({d}, {j})); {z}.index_fill_({d}, {j}, 2) + {x}
    {x}.scatter_add({d}, ({z} > 0).long() % {x}.shape[{d}], {y}); {x}.index_fill({d}, {i}, -1)
    torch.zeros_like({x}).scatter_({d}, {z}.argmax({d}, True), {x}); {x}.index_put([{b}.expand_as({x}) > 0], {l}[0])
    {x}.index_reduce({d}, {j}, {z}.index_select({d}, {j}), "amax")
    {z}.narrow({d}, 1, {n}).add_({x}.narrow({d}, 0, {n}))
    {z}.select({d}, 0).copy_({x}.mean({d})).mean() + {z}; {x}.clone().narrow({d}, 0, {n}).mul_(3).sum() + {y}
    {x}.slice_scatter({y}.narrow({d}, 0, 2).tanh(), {d}, 0, 3, 2); {y}.narrow({d}, 1, 1).zero_() + {x}
""")
WRITE_FAMILIES = [WRITES] * 6 + [POINTWISE, REDUCTIONS, VIEWS, CONTRACTIONS]
FROZEN_FAMILIES = [*FAMILIES, *[WRITES, LAYERS, CONTRACTIONS] * 2]

REFUSALS = lines("""
    no size can be dynamic; traced at two; must match the size; should contain 1 elements; Attempting to broadcast
    must have same reduction dim; has internal overlap; writes through unfold
""")


class Program:
    """A chain of statements, run as it grows so that only those that PyTorch accepts are kept."""

    def __init__(self, rng, dtype, most_elements):
        self.rng, self.dtype, self.most_elements = rng, dtype, most_elements
        self.inputs, self.statements, self.names = {}, [], []
        self.values = {"torch": torch, "F": F}

    def declare(self, name, code):
        self.inputs[name] = f"({code}).to({self.dtype})"
        self.values[name] = eval(self.inputs[name], self.values).to("meta")
        return name

    def input(self, shape, scale=1):
        return self.declare(
            f"p{len(self.inputs)}",
            f"torch.randn({list(shape)}) * {scale:.3}" if scale != 1 else f"torch.randn({list(shape)})",
        )

    def positions(self, code):
        name = f"p{len(self.inputs)}"
        self.inputs[name], self.values[name] = code, eval(code, self.values).to("meta")
        return name

    def shape(self, rank):
        while math.prod(shape := [self.rng.choice(SIZES) for _ in range(rank)]) > self.most_elements:
            pass
        return shape

    def append(self, expression):
        value = eval(expression, self.values)
        if self.names and not 0 < value.numel() <= 4 * self.most_elements:
            raise ValueError("a value has no elements or too many")
        self.names.append(f"v{len(self.names)}")
        self.values[self.names[-1]] = value
        self.statements.append(f"({self.names[-1]} := {expression})")

    def start(self):
        rng, kind = self.rng, self.rng.random()
        if kind < 0.35:
            inputs, call, _ = random_convolution(rng, channels=(1, 2, 3, 8, 16, 20, 32), most_elements=150)
            for name, code in inputs.items():
                self.declare(name, code + " * 0.2" * (name == "w"))
            self.append(call)
        elif kind < 0.55:
            rows, depth, columns = (rng.choice(SIZES[:22]) for _ in range(3))
            batch = rng.choice([[], [], [2], [3, 2]])
            right = self.input([*rng.choice([[], batch]), columns, depth], depth**-0.5)
            self.append(f"{self.input([*batch, rows, depth])} @ {right}.mT")
        else:
            self.append(self.input(self.shape(rng.randint(1, 4))))

    def __getitem__(self, field):
        rng, shape = self.rng, self.values[self.names[-1]].shape
        fields = {
            "x": lambda: self.names[-1],
            "y": lambda: rng.choice(self.names),
            "d": lambda: rng.randrange(len(shape)),
            "e": lambda: rng.randrange(len(shape)),
            "n": lambda: rng.choice([2, 2, 3, 4]),
            "k": lambda: len(shape) - 2,
            "b": lambda: self.input([rng.choice([1, extent]) for extent in shape]),
            "z": lambda: self.input(shape),
            "i": lambda: self.positions(f"torch.randperm({shape[self['d']]})[: {rng.choice(SIZES)}]"),
            "j": lambda: self.positions(f"torch.randint({shape[self['d']]}, ({rng.choice(SIZES[:18])},))"),
            "c": lambda: self.input([shape[1]]),
            "l": lambda: self.input([shape[-1]]),
            "m": lambda: self.input([shape[-1], rng.choice(SIZES[:18])], shape[-1] ** -0.5),
            "w": lambda: self.input([rng.choice([4, 16]), shape[1], *[3] * (len(shape) - 2)], 0.3 * shape[1] ** -0.5),
            "p": lambda: self.input([rng.choice([4, 6, 16]), shape[1], *[1] * (len(shape) - 2)], shape[1] ** -0.5),
            "g": lambda: self.input([shape[1], 1, *[3] * (len(shape) - 2)], 0.3),
        }
        if field not in self.fields:
            self.fields[field] = fields[field]()
        return self.fields[field]

    def extend(self, families):
        known, self.fields = dict(self.inputs), {}
        try:
            self.append(self.rng.choice(self.rng.choice(families)).format_map(self))
        except (RuntimeError, ValueError, IndexError, AttributeError, SyntaxError, AssertionError, NotImplementedError):
            self.inputs = known


def _hold_inputs(program, rng):
    """Makes weights or constants of some inputs, and gives the statements that the constructor then needs."""
    argument, constructor = rng.choice(list(program.inputs)), []
    for name, code in list(program.inputs.items()):
        value, kind = program.values[name], rng.random()
        if name == argument or kind < 0.2:
            continue
        del program.inputs[name]
        if kind < 0.5 and value.is_floating_point():
            steps = f"torch.arange({value.numel()}, device={argument}.device).view({list(value.shape)})"
            program.statements.insert(0, f"({name} := ({steps} * 37 % 17 / 16 - 0.5).to({value.dtype}))")
        else:
            constructor.append(f"self.{name} = nn.Buffer({code})")
            program.statements.insert(0, f"({name} := self.{name}.clone())")
    return constructor


def random_task(rng, most_elements, families=FAMILIES, frozen=False):
    """The task's text, and the precision of its contractions."""
    dtype = rng.choice([torch.float32] * 8 + [torch.float16, torch.bfloat16])
    program = Program(rng, dtype, most_elements)
    is_network = families is not FAMILIES
    if is_network:
        program.append(program.input([rng.choice(SIZES[:7]) for _ in range(rng.choice([3, 4, 4]))]))
    else:
        program.start()
    length = rng.randint(4, 10) if is_network else rng.randint(1, 6)
    for _ in range(100):
        if len(program.names) >= length:
            break
        program.extend(families)
    results = [program.names[-1]]
    if rng.random() < 0.25:
        results.append(rng.choice(program.names))
    constructor = _hold_inputs(program, rng) if frozen else []
    body = "[\n                " + ",\n                ".join(program.statements) + "\n            ] and " + results[0]
    return task_text(program.inputs, [body, *results[1:]], constructor), rng.choice(["float32", "float32", "tf32"])


def check_seed(seed, most_elements=20_000, variants=2, target="triton", families=FAMILIES, frozen=False):
    """Raises an AssertionError that holds the task and the emitted file, unless they agree."""
    rng = random.Random(seed)
    with warnings.catch_warnings(action="ignore"):
        text, precision = random_task(rng, most_elements, families, frozen)
    try:
        compiled = Compiled(text, precision, frozen=frozen)
    except TaskError as error:
        assert "writes through unfold" in str(error), f"seed {seed}: {error}\n{text}"
        return
    try:
        compiled.use_inputs(compiled.task.draw_inputs(DEVICE))
    except (RuntimeError, IndexError):
        return  # Shapes alone did not show that PyTorch refuses it.
    try:
        for variant in range(variants):
            faults = compiled.faults(
                compiled.random_variant(rng, target) if variant else compiled.compile(target=target),
                calls=1 + frozen,
            )
            assert not faults, faults
    except Exception as error:
        raise AssertionError(f"seed {seed}, {precision}: {summary_of(error)}\n{text}\n{compiled.source}") from error


def check_sizes(seed, most_elements=5000, families=FAMILIES, target="triton"):
    """Likewise with run-time sizes: each file must hold at the task's shapes and at others. Gives how many others."""
    rng = random.Random(seed)
    with warnings.catch_warnings(action="ignore"):
        text, precision = random_task(rng, most_elements, families)
    try:
        compiled = Compiled(text, precision, ["auto"])
        compiled.use_shapes(None)
    except (TaskError, RuntimeError, IndexError) as error:
        # A random module may broadcast an axis that is one only at the task's own sizes.
        is_refused = any(text in str(error) for text in REFUSALS)
        assert is_refused or not isinstance(error, TaskError), f"seed {seed}: {error}\n{text}"
        return 0
    try:
        for compilation in (compiled.compile(target=target), compiled.random_variant(rng, target)):
            for shapes in (None, *compiled.other_shapes):
                try:
                    if families is WRITE_FAMILIES:  # on a GPU, a position out of range would end the process
                        compiled.task.input_shapes = shapes
                        inputs = compiled.task.draw_inputs(DEVICE)
                        compiled.task.build_model("cpu")(*(it.to("cpu", copy=True) for it in inputs))
                        compiled.use_inputs(inputs)
                    else:
                        compiled.use_shapes(shapes)
                except ValueError:
                    continue  # eager refuses these shapes, as a norm does one element
                except (RuntimeError, IndexError):
                    if families is not WRITE_FAMILIES:
                        raise
                    continue  # its positions do not follow the other shapes
                faults = compiled.faults(compilation)
                assert not faults, (shapes, faults)
    except Exception as error:
        raise AssertionError(f"seed {seed}, {precision}: {summary_of(error)}\n{text}\n{compiled.source}") from error
    return len(compiled.other_shapes)


def _with_holes(x, rng):
    for _ in range(rng.randint(1, 2)):
        x[tuple(rng.randrange(extent) for extent in x.shape)] = rng.choice([math.nan, math.nan, math.inf, -math.inf])


def _huge(x, rng):
    x *= rng.choice([1e6, 1e12]) if x.dtype != torch.float16 else 30


def _uneven(x, rng):
    axis = rng.randrange(x.dim())
    x.select(axis, rng.randrange(x.shape[axis])).mul_(rng.choice([0, 1e-11, 1e-30]))


def check_extremes(seed, most_elements=5000, target="triton"):
    """Likewise with extreme values in the first input. Wherever eager and float64 are finite, the file must be too."""
    rng = random.Random(seed)
    with warnings.catch_warnings(action="ignore"):
        text, precision = random_task(rng, most_elements)
    compiled, change = Compiled(text, precision), rng.choice([_with_holes, _with_holes, _huge, _uneven])
    inputs = compiled.task.draw_inputs(DEVICE)
    change(inputs[0], rng)
    try:
        compiled.use_inputs(inputs)
    except (RuntimeError, IndexError):
        return
    try:
        for compilation in (compiled.compile(target=target), compiled.random_variant(rng, target)):
            # Among huge values a rounding decides which is the largest, so only that they stay finite is asked.
            faults = compiled.faults(compilation, where_finite=True, any_value=change is _huge)
            assert not faults, faults
    except Exception as error:
        summary = f"seed {seed}, {precision}, {change.__name__}: {summary_of(error)}"
        raise AssertionError(f"{summary}\n{text}\n{compiled.source}") from error


def summary_of(error):
    return " ".join("".join(traceback.format_exception_only(error)).split())[-400:]


MODES = {
    "triton": lambda seed: check_seed(seed, 400_000 if seed % 4 == 0 else 20_000, variants=3),
    "cuda": lambda seed: check_seed(seed, 400_000 if seed % 4 == 0 else 20_000, variants=3, target="cuda"),
    "network": lambda seed: check_seed(seed, 3000, families=NETWORK_FAMILIES),
    "dynamic": check_sizes,
    "dynamic_network": lambda seed: check_sizes(seed, 3000, families=NETWORK_FAMILIES),
    "dynamic_views": lambda seed: check_sizes(seed, 3000, families=VIEW_FAMILIES),
    "writes": lambda seed: check_seed(seed, 100_000 if seed % 4 == 0 else 3000, families=WRITE_FAMILIES),
    "frozen": lambda seed: check_seed(seed, 3000, families=FROZEN_FAMILIES, frozen=True),
    "dynamic_writes": lambda seed: check_sizes(seed, 3000, families=WRITE_FAMILIES),
    "cuda_dynamic": lambda seed: check_sizes(seed, 20_000, target="cuda"),
    "calls": check_calls,
    "control": check_control,
    "extremes": check_extremes,
    "cuda_extremes": lambda seed: check_extremes(seed, target="cuda"),
}


def main(first, count, *modes):
    folder = Path(tempfile.mkdtemp(prefix="kernelwright-fuzz-"))
    failures = 0
    for seed in range(first, first + count):
        mode = (modes or ["triton"])[seed % max(len(modes), 1)]
        try:
            MODES[mode](seed)
        except AssertionError as error:
            failures += 1
            (folder / f"{seed}.txt").write_text(str(error))
            print(mode, str(error).splitlines()[0], flush=True)
    print(f"{failures} of {count} failed" + (f"; their sources are in {folder}" if failures else ""))
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]))
