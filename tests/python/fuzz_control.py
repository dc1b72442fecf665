"""Random programs with loops, branches and sizes that depend on data. Each gives eager's results, or is refused."""

import random
import string

from emitted import DEVICE, Compiled
from operator_cases import lines
from test_groups import task

from kernelwright.capture.spelling import CaptureError
from kernelwright.worker.loading.sources import causes
from kernelwright.worker.loading.task import TaskError

INPUTS = {
    "x": "torch.randn(26, 4)",
    "n": "torch.randint(9, ())",
    "ids": "torch.randint(3, (26,))",
    "ends": "torch.randint(27, (4,)).sort().values",
}
START = "a, b, y, z, k, outs = x[0] * 2, torch.zeros(4), x.cos(), torch.zeros_like(x), 1, []"
END = "return a, b, y, z, x[0] * k, torch.stack(outs).sum(0) if len(outs) else a"

# {v} and {m} are variables, {V} a vector, {R} rows of unknown number, {P} their place, {I} an index and {C} a test.
PARTS = {
    "v": ["a", "b"],
    "m": ["y", "z"],
    "M": ["x", "x", "x", "y", "z"],
    "I": lines("{t}; {t}; {t}; {t} - 1; n.item(); n; 3; -1 - {t}; ids[{t}]; k % 5"),
    "P": lines("""
        {part}; {part}; {part}; : n.item(); n :; -n.item() :; ids == {t}; x[:, 1] > 0; (ids > 0).nonzero()[:, 0]
        torch.arange(n.item()); {t} : {t} + 2; n : n + 3; : {t}
    """),
    "R": lines("""
        {M}[{P}]; {M}[{P}]; {M}[{P}]; {R}.tanh(); ({R} * {V}); {R}.softmax(0); {R}.flip(1); {R}.cumsum(0)
        torch.cat([{R}, {R}]); {R}[1:]; ({R} @ x[:4] / 4); {R}.T.T; {R}.tril()
    """),
    "V": lines("""
        {v}; {v}; {M}[{I}]; {M}[{I}]; x[{t}]; x[{t}]; {V}.tanh(); ({V} / 2 + {V}); {V}.clone(); {M}.mean(0)
        {R}.sum(0).tanh(); {R}.sum(axis=0).sin(); ({V} if {C} else {V}); ({V} * (k % 3)).sin(); (x[1] * len({R})).sin()
    """),
    "C": lines("""
        x[{t}, 0] > 0; x[{t}].sum().item() < 0; n > 3; {t} % 2; {t} > n; len({R}) > 4; k > 2; not {C}; ({C} and {C})
        ({C} or {C}); (ids[:3] == {t}).any()
    """),
    "S": lines("""
        {v} = {V}; {v} = {V}; {v} = {v} * 0.5 + {V}; {v} += {V}.tanh(); {v}.mul_(0.5); {v}.copy_({V} * 1)
        {v}[1] = {V}[2]; {m}[{I}] = {V}; {m}[{I}] = {V}; {m}[{I}] += {V}.tanh(); {m}[{P}] = {V} * 1
        {m}[{part}] = x[{part}].tanh(); {m}[{part}] += x[{part}]; {m}[{I}].neg_(); {m} = {m} * 0.5; {m}[{P}] *= 0.5
        {m}.index_add_(0, ids[{part}], x[{part}]); outs.append({V}); outs.append({V}); k += 1; k = k + n.item()
        k = {t}; k += len({R}); a, b = b, a; F.relu({v}, inplace=True); k = max(k, n.item()) - 1
    """),
}
# With what {t} and {part} are inside.
LOOPS = [
    ("for {0} in range(25):", "{0}", "{0} : {0} + 1"),
    ("for {0} in range(1, 26):", "{0}", "{0} - 1 : {0} + 1"),
    ("for {0} in range(3):", "{0}", "ends[{0}] : ends[{0} + 1]"),
    ("for {0} in range(3):", "{0}", "ids == {0}"),
    ("for {0} in range(n.item()):", "{0}", ": {0}"),
    ("for {0}, end in enumerate(ends.tolist()):", "{0}", ": end"),
    ("for {0} in ids[:5].tolist():", "{0}", "ids == {0}"),
]


def _filled(rng, template, scope, depth=0):
    text = ""
    for literal, name, _, _ in string.Formatter().parse(template):
        options = [scope[name]] if name in scope else PARTS.get(name, [""])
        options = options[:4] if depth > 2 else options
        text += literal + _filled(rng, rng.choice(options), scope, depth + 1)
    return text


def _block(rng, scope, depth, loops):
    block = []
    for _ in range(rng.choice([[1, 1, 2], [1, 2, 2, 3], [1, 1, 2], [1]][depth])):
        kind = rng.choices(
            ["plain", "if", "for", "leave"], [4, (depth < 2) / 1.5, [6, 0.2, 0][loops] * (depth < 2), bool(loops) / 4]
        )[0]
        if kind == "for":
            head, counter, part = (it.format("tu"[loops]) for it in rng.choice(LOOPS[2 * loops :]))
            block += [head, *_indented(_block(rng, {"t": counter, "part": part}, depth + 1, loops + 1))]
        elif kind == "if":
            block += [_filled(rng, "if {C}:", scope), *_indented(_block(rng, scope, depth + 1, loops))]
            block += ["else:", *_indented(_block(rng, scope, depth + 1, loops))] if rng.random() < 0.3 else []
        elif kind == "leave":
            block += [_filled(rng, "if {C}:", scope), "    " + rng.choice(["continue", "continue", "break"])]
        else:
            block.append(_filled(rng, "{S}", scope))
    return block


def _indented(block):
    return ["    " + line for line in block]


def check_control(seed):
    """Whether it was compiled."""
    rng = random.Random(seed)
    body = "\n".join([START, *_block(rng, {"t": "1", "part": "ids == 1"}, 0, 0), END])
    try:
        try:
            compiled = Compiled(task(body, **INPUTS))
        except TaskError as error:
            if not any(isinstance(it, CaptureError) for it in causes(error)):
                raise
            return False
        compilation = compiled.compile({"module": "library" if seed % 5 else "kernels"})
        for draw in range(3):
            try:
                compiled.use_inputs(compiled.task.draw_inputs(DEVICE, draw))
            except (RuntimeError, IndexError):  # as when a tensor is copied onto itself
                continue
            faults = compiled.faults(compilation)
            assert not faults, faults
    except Exception as error:
        raise AssertionError(
            f"seed {seed}: {type(error).__name__} {' '.join(str(error).split())[-300:]}\n{body}"
        ) from error
    return True
