"""Compiles small JAX functions for a GPU and a TPU, lowers the files for those chips, and interprets them.

PYTHONPATH=python python tests/python/jax_sweep.py [--gpu] [CASE ...]

With --gpu, it runs those for a GPU on this machine's instead.
"""

import sys
import traceback

import jax
import numpy as np

from kernelwright import _core
from kernelwright.compat.jax.pallas import HAS_TRITON
from kernelwright.pallas import capture, device, lowering
from kernelwright.pallas.task import load_task

CHIPS = {"h100": {"platform": "cuda", "kind": "NVIDIA H100"}, "v5e": {"platform": "tpu", "kind": "TPU v5e"}}
BACK_ENDS = {**({"triton": "h100"} if HAS_TRITON else {}), "mosaic": "h100", "tpu": "v5e"}

TASK = """import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

def f(x, y, i):
    return {}

input_shapes = [(20, 136), (136, 24), (20,)]
input_dtypes = ["float32", "float32", "int32"]
"""

CASES = {
    "inverse functions": "jnp.arcsinh(x), jnp.arccosh(x * x + 1.5), jnp.arctanh(jnp.sin(x) / 2)",
    "functions": "lax.erf(x), lax.erfc(x), jnp.expm1(x), jnp.log1p(x * x), jnp.sin(x), jnp.exp2(x), jnp.abs(x) ** 1.5",
    "rounding": "jnp.round(x * 2), jnp.floor(x), jnp.sign(x), x % 0.75, (x * 9).astype(jnp.int32)",
    "integers": "(i - 9) // 4, (i - 9) % 4, i << 2, i & 5, ~i, -i >> 1, i ** 2",
    "not a number": "jnp.max(jnp.log(x + 2.5), 1), jnp.maximum(jnp.sqrt(x), 0.5), jnp.isfinite(1 / jnp.floor(x))",
    "booleans": "x > 0, jnp.any(x > 2, 1), jnp.all(x < 2, 0), jnp.sum((x > 0) & (x < 1))",
    "bfloat16": "(x.astype(jnp.bfloat16) * 2).astype(jnp.float32), x.astype(jnp.float16)",
    "slices": "x[1:17:2, ::-1] * 2, x.T[3] + 1, x.reshape(40, 68)[:, 4:] + 1",
    "joins": "jnp.concatenate([x, y.T]) + 1, jnp.pad(x, ((1, 2), (3, 0)), constant_values=7) * 2, jnp.stack([x, -x])",
    "splits": "jnp.multiply(*jnp.split(x, 2, 1)), jnp.tile(x, (2, 1)) + 1, jnp.roll(x, 3, 1) + x",
    "gathers": "y[i] * 2, y[-i], jnp.take_along_axis(x, i[:, None], 1), jnp.take(x, i * 2, 0), x[i * 2]",
    "dynamic slice": "lax.dynamic_slice(x, (i[0], i[1]), (8, 16)) + 1",
    "reductions": "x.sum(0), x.var(1), x.min(), jnp.argmax(x, 1), jnp.argmin(x, 0), jax.nn.logsumexp(y, 0)",
    "running sums": "jnp.cumsum(x, 1), lax.cumsum(y, 0, reverse=True)",
    "pooling": "lax.reduce_window(x, -jnp.inf, lax.max, (2, 3), (2, 2), 'SAME')",
    "products": "jax.nn.gelu(x @ y + 1), x.T @ x, x @ y[:, 0], jax.nn.softmax(x @ y)",
    "windows": "(lambda h: jnp.dot(h, h.T, preferred_element_type='float32'))"
    "(jnp.floor(x.ravel()[:1600, None] * y.ravel()[:64]).reshape(200, 512).astype('bfloat16'))",
    "runs": "(lambda h: (jnp.dot(h[:199, :509], h[1:, 3:].T, preferred_element_type='float32'), "
    "lax.conv_general_dilated(h.reshape(2, 40, 40, 32), h[:27].reshape(3, 3, 32, 48), (1, 1), 'SAME', "
    "dimension_numbers=('NHWC', 'HWIO', 'NHWC'), preferred_element_type='float32')))"
    "(jnp.floor(x.ravel()[:1600, None] * y.ravel()[:64]).reshape(200, 512).astype('bfloat16'))",
    "two warpgroups": "(lambda h: [jnp.dot(it, it.T, preferred_element_type='float32') for it in (h, h[:1357])])"
    "(jnp.floor(x.ravel()[:1360, None] * y.ravel()[:128]).astype('bfloat16'))",
    "short stores": "x[:16].max(1), x[:16, :128].astype('bfloat16').min(1), (x[:16, :128] @ y[:128, :16]).max(0)",
    "dilated": "(lambda h: lax.conv_general_dilated(h[:18876].reshape(22, 13, 11, 6), "
    "h[-768:].reshape(2, 2, 6, 32), (1, 1), [(1, 1), (1, 1)], (2, 2), None, ('NHWC', 'HWIO', 'NHWC'), "
    "preferred_element_type='float32'))(jnp.floor(x.ravel()[:320, None] * y.ravel()[:64]).ravel().astype('bfloat16'))",
    "einsum": "jnp.einsum('bik,bkj->jbi', x.reshape(2, 10, 136), y.reshape(2, 136, 12))",
    "convolution": "lax.conv(x.reshape(2, 4, 20, 17), y[:6].reshape(4, 4, 3, 3), (2, 1), 'SAME')",
    "taps": "lax.conv(jnp.tile(x[:16, :64], (8, 1)).reshape(1, 64, 8, 16), jnp.ones((8, 64, 3, 3)) / 99, "
    "(1, 1), 'SAME')",
    "constants": "x * np.linspace(0, 1, 136, dtype=np.float32) + jnp.arange(20)[:, None], jnp.tril(x)",
    "trees": "{'twice': x * 2, 'same': x, 'rest': [None, jnp.zeros(3)]}",
    "left to JAX": "jnp.sort(x * 2, 1) + 1, y.at[i].add(1.0) * 2, lax.top_k(x, 3)[0]",
    "loop": "lax.scan(lambda total, row: (total / 2 + row, None), x[0], x)[0]",
}
# ptxas 13.0 gets this kernel's offsets wrong if LLVM has paired them in 16 bits.
DECISIONS = {"dilated": {"conv": "direct"}}


def loaded(task, source):
    names = {}
    exec(compile(source, "emitted.py", "exec"), names)
    return task.outline(names["pallas_kernel"])


def check(case, back_end, on):
    chip = BACK_ENDS[back_end]
    task = load_task({"name": "f.py", "text": TASK.format(CASES[case])})
    arguments = capture.capture_task(task), _core.Chip(chip), {"back_end": back_end, **DECISIONS.get(case, {})}
    emitted = _core.compile_capture(*arguments, {}, "pallas")
    if case.startswith("two warpgroups"):
        wide = {key: name for key, names in emitted["schedules"].items() for name in names if "warps=8" in name}
        emitted = _core.compile_capture(*arguments, wide, "pallas")
        assert back_end != "mosaic" or "warpgroup=warpgroup" in emitted["source"]
    reference, candidate = task.outline(task.entry), loaded(task, emitted["source"])
    if on == "cpu":
        lowering.exported(jax.jit(lambda *arrays: candidate.bound(arrays)()), candidate.arrays, CHIPS[chip], {})
    if on == "cpu" and back_end == "mosaic":
        candidate = loaded(task, emitted["source"].replace("INTERPRET = False", "INTERPRET = True"))
    arrays = task.construct(task.entry, on).arrays_for(task.draw_inputs(on))
    found, expected = (jax.jit(lambda *arrays, it=it: it.bound(arrays)())(*arrays) for it in (candidate, reference))
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5, strict=True)
    loops = [name for name in ("pipelined", "gathering", "prefetching") if f"= {name}(" in emitted["source"]]
    return ", ".join([f"leaves {emitted['library_calls']}", *loops])


def main(arguments):
    on = device.start(on_gpu="--gpu" in arguments)
    failures = 0
    for case in [it for it in arguments if it != "--gpu"] or CASES:
        for back_end in [it for it in BACK_ENDS if on == "cpu" or it != "tpu"]:
            try:
                print(f"{case}, {back_end}: {check(case, back_end, on)}", flush=True)
            except Exception as error:
                failures += 1
                print(f"{case}, {back_end}:", "".join(traceback.format_exception_only(error))[:2000], flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
