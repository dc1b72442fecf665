"""JAX tasks and Pallas candidates, as a user meets them."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from command_line import RELU
from test_language_model import endpoint, with_key, writes  # noqa: F401

from kernelwright._core import Chip, UserError, compile_capture
from kernelwright.api import run_request

pytestmark = pytest.mark.skipif(find_spec("jax") is None, reason="needs the jax extra")
HAS_TRITON = find_spec("jax") is not None and version("jax").startswith("0.11.")
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="JAX 0.12 has dropped Pallas's Triton")

TASK = """import jax.numpy as jnp

rows = 32


def shifted(x):
    return jnp.tanh(x) + 1


input_shapes = [(rows, 256)]
"""

KERNEL = """import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl


def kernel(x_ref, y_ref):
    y_ref[...] = jnp.tanh(x_ref[...]) + 1


def pallas_kernel(x):
    block = pl.BlockSpec((8, 256), lambda i: (i, 0))
    y = jax.ShapeDtypeStruct(x.shape, x.dtype)
    steps = pl.cdiv(len(x), block.block_shape[0])
    return pl.pallas_call(kernel, y, grid=(steps,), in_specs=[block], out_specs=block)(x)
"""


MOSAIC_KERNEL = """import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu


def kernel(x_ref, y_ref):
    rows = pl.ds(jax.lax.axis_index("program") * 8, 8)
    y_ref[rows] = jnp.tanh(x_ref[rows]) + 1


def pallas_kernel(x):
    return plgpu.kernel(kernel, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(4,), grid_names=("program",))(x)
"""

LAYERS = """import jax
import jax.numpy as jnp


def layers(x, weights):
    for weight in weights:
        x = jax.nn.softmax(jnp.flip(x - x.mean(0)) * weight)
        x = jnp.tanh(x @ weight)
    return x


def get_inputs():
    return [jax.random.normal(jax.random.key(0), (32, 32)), list(jax.random.normal(jax.random.key(1), (8, 32, 32)))]
"""


def judged(candidate, task=TASK, use_gpu=False, **request):
    return run_request(use_gpu, task=task, candidate=candidate, **request)["report"]


def python(*arguments):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)


def test_emitted_kernels_agree_with_jax():
    done = python(
        Path(__file__).with_name("jax_sweep.py"),
        "not a number",
        "gathers",
        "products",
        "windows",
        "taps",
        "runs",
        "two warpgroups",
        "short stores",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "taps, mosaic: leaves []" in done.stdout
    assert "windows, mosaic: leaves [], pipelined" in done.stdout
    assert "runs, mosaic: leaves [], gathering" in done.stdout
    assert ("taps, triton: leaves []" in done.stdout) == HAS_TRITON


@needs_triton
def test_repeated_layers_are_a_loop():
    outcome = run_request(False, action="optimize", task=LAYERS)
    assert (outcome["report"]["status"], outcome["report"]["warnings"]) == ("pass", [])
    assert " = launch_turn(" in outcome["source"]


def test_a_file_for_a_gpu_passes_in_any_jax(examples):
    verdict = run_request(False, action="optimize", task=(examples / "jax" / "softmax.py").read_text())["report"]
    assert (verdict["status"], verdict["library_calls"]) == ("pass", [])
    assert verdict["jax"]["backend"] == ("triton" if HAS_TRITON else "mosaic_gpu")


def for_mosaic(result, shapes, precision):
    from kernelwright.pallas import capture, task

    text = f"import jax\nfrom jax import lax\ndef f(x, w):\n    return {result}\ninput_shapes = {shapes}\n"
    captured = capture.capture_task(task.load_task({"name": "f.py", "text": text, "precision": precision}))
    return compile_capture(captured, Chip("h100"), {"back_end": "mosaic"}, {}, "pallas")["source"]


@pytest.mark.parametrize(
    ("result", "shapes", "precision", "ways"),
    [
        ("x @ w", [(2048, 1024), (1024, 1024)], "bf16", {"pipelined", "copy_out"}),
        ("x @ w", [(2048, 1024), (1024, 1024)], "tf32", {"pipelined", "copy_out"}),
        ("x @ w", [(2001, 1000), (1000, 999)], "bf16", {"gathering", "rearranged"}),
        ("x @ w", [(301, 203), (203, 99)], "bf16", {"gathering", "rearranged"}),
        ("x @ w", [(1024, 1024), (1024, 1024)], "fp32", {"prefetching"}),
        ("lax.conv(x, w, (2, 2), 'SAME')", [(32, 3, 224, 224), (64, 3, 7, 7)], "bf16", {"gathering", "copy_out"}),
    ],
)
def test_mosaic_gpu_copies_operands_ahead_whatever_their_sizes(result, shapes, precision, ways):
    source = for_mosaic(result, shapes, precision)
    assert {*re.findall(r"def (pipelined|gathering|prefetching|copy_out|rearranged)\(", source)} == ways


def test_mosaic_gpu_hides_how_small_a_divided_tile_is():
    """Else LLVM pairs its sums in 16 bits, which ptxas 13.0 gets wrong for this convolution."""
    result = "lax.conv_general_dilated(x, w, (1, 1), [(1, 1), (1, 1)], (2, 2), None, ('NHWC', 'HWIO', 'NHWC'))"
    source = for_mosaic(result, [(22, 13, 11, 6), (2, 2, 6, 32)], "bf16")
    kernel = source.partition("def launch(")[0]
    assert "quotient(k" in kernel
    assert not re.search(r"lax\.(div|rem)\(|(_lane|k)(_\d)? (//|%)", kernel)
    exec(source, names := {})
    x = names["jnp"].arange(99, dtype="int32")
    for divisor in (2, 6, 8):
        quotient = partial(names["quotient"], divisor=divisor)
        assert (quotient(x) * divisor + names["remainder"](x, divisor) == x).all()
        assert ("optimization_barrier" in str(names["jax"].make_jaxpr(quotient)(x))) == (divisor != 8)


@pytest.mark.parametrize(
    ("result", "spelled"), [("i // 2", "lax.div(wide("), ("i % 6", "lax.rem(wide("), ("i >> 1", "wide(")]
)
def test_mosaic_gpu_hides_that_of_a_tasks_own_integers_too(result, spelled):
    source = for_mosaic(f"x + w + (lambda i: {result})(lax.iota('int32', 256) + 1)", [(64, 256), (256,)], "fp32")
    assert spelled in source.partition("def launch(")[0]


def test_a_candidate_for_mosaic_gpu_is_lowered_and_interpreted():
    verdict = judged(MOSAIC_KERNEL)
    [kernel] = verdict["kernels"]
    assert (verdict["status"], verdict["library_calls"]) == ("pass", [])
    assert (kernel["name"], kernel["line"], kernel["grid"]) == ("kernel", 7, [4, 1, 1])
    assert judged(MOSAIC_KERNEL.replace("(4,)", "(3,)"))["status"] == "wrong"
    verdict = judged(MOSAIC_KERNEL.replace("tanh", "floor"))
    assert (verdict["status"], verdict["diagnosis"][0]["kind"]) == ("compile_error", "unsupported_primitive")


def test_a_launch_in_the_devices_trace_is_known_by_its_kernels_name():
    from kernelwright.pallas.kernels import own_name

    launched = "add_kernel__1", "add_kernel_mosaic_gpu_kernel", "add_exact_mosaic_gpu_kernel", "loop_add_fusion"
    names = [own_name(name, ["add_kernel", "add_exact", "add"]) for name in launched]
    assert names == ["add_kernel", "add_kernel", "add_exact", "loop_add_fusion"]


def test_a_models_file_for_a_tpu_passes_and_stands_alone(examples, tmp_path):
    task = (examples / "jax" / "linear_bias_relu.py").read_text()
    outcome = run_request(False, action="optimize", task=task, chip="v5e")
    verdict = outcome["report"]
    assert (verdict["status"], verdict["library_calls"], verdict["speedup"]) == ("pass", [], None)
    assert any("they did not run there" in note for note in verdict["notes"])
    assert "import kernelwright" not in outcome["source"]
    use = "\nprint(ModelNew(128)(jnp.ones((128, 128))).dtype)"
    (tmp_path / "use.py").write_text(outcome["source"].replace("INTERPRET = False", "INTERPRET = True") + use)
    assert python(tmp_path / "use.py").stdout == "float32\n"


@needs_triton
def test_a_verdict_records_what_was_traced_and_lowered():
    verdict = judged(KERNEL, chip="h100", profile=True)
    [kernel] = verdict["kernels"]
    assert (verdict["status"], verdict["error"]["truth"]) == ("pass", "float64")
    assert (kernel["grid"], kernel["block_shapes"]) == ([4, 1, 1], [[8, 256], [8, 256]])
    assert "pallas_call" in verdict["jax"]["jaxpr"]
    assert "stablehlo.custom_call" in verdict["jax"]["stablehlo"]
    assert ".entry kernel" in kernel["listings"]["ptx"]
    assert "EXIT" in kernel["listings"]["sass"]


@pytest.mark.parametrize(
    ("old", "new", "chip", "status", "kind"),
    [
        ("x_ref[...])", "x_ref[...].astype(jnp.float16)).astype(jnp.float32)", "", "wrong", "precision"),
        ("return pl", "return jnp.tanh(x) + 1 + 0 * pl", "", "decoy", None),
        ("(8, 256)", "(12, 256)", "v5e", "compile_error", "tpu_block_shape"),
        pytest.param("(8, 256)", "(24, 256)", "h100", "compile_error", "range_not_power_of_two", marks=needs_triton),
        pytest.param("(8, 256)", "(64, 256)", "h100", "wrong", "illegal_address", marks=needs_triton),
        ("x_ref[...])", "pl.load(x_ref, ...))", "", "compile_error", "no_such_function"),
    ],
)
def test_a_faulty_candidate_is_told_why(old, new, chip, status, kind):
    verdict = judged(KERNEL.replace(old, new), chip=chip)
    assert verdict["status"] == status, verdict["message"]
    assert kind is None or verdict["diagnosis"][0]["kind"] == kind


def test_the_interpreters_slowness_is_no_timeout_but_a_hang_is():
    # The bound is computed, so JAX makes a `while` of this loop too.
    counted = "jax.lax.fori_loop(0, pl.program_id(0) + (1 << 30), lambda _, x: jnp.sin(x), x_ref[...])"
    endless = "jax.lax.while_loop(lambda x: x.max() < 100, jnp.sin, x_ref[...])"
    with ThreadPoolExecutor() as pool:
        verdicts = pool.map(lambda loop: judged(KERNEL.replace("x_ref[...]", loop), timeout=8), (counted, endless))
        assert [verdict["status"] for verdict in verdicts] == ["unsupported", "timeout"]


def test_vmem_is_checked_at_a_size_too_large_to_interpret():
    verdict = judged(KERNEL.replace("(8, 256)", "(16384, 256)"), TASK.replace("32", "1 << 20"), chip="v4")
    assert (verdict["status"], verdict["diagnosis"][0]["kind"]) == ("compile_error", "vmem_overflow")
    assert "at most (4096, 256)" in verdict["diagnosis"][0]["fix"]


@pytest.mark.parametrize(("task", "wish"), [(RELU, {"chip": "v5e"}), (TASK, {"target": "triton"})])
def test_a_task_and_a_target_of_two_frameworks_are_refused(task, wish):
    with pytest.raises(UserError, match="JAX task"):
        run_request(False, action="optimize", task=task, **wish)


def test_a_model_is_told_a_tpus_rules_and_mends_its_block(endpoint, tmp_path):  # noqa: F811
    endpoint.script = [writes(KERNEL.replace("(8, 256)", "(12, 256)")), writes(KERNEL)]
    (tmp_path / "task.py").write_text(TASK)
    flags = "--chip", "v5e", "--turns", 2, "--from-scratch"
    run = with_key("bench", tmp_path / "task.py", "-o", tmp_path / "out", *endpoint.options, *flags)
    drafts = json.loads(run.stdout.splitlines()[0])["llm"]["drafts"]
    assert [draft["status"] for draft in drafts] == ["compile_error", "pass"]
    prompt, feedback = (request["messages"][-1]["content"] for request in endpoint.requests)
    assert "VMEM" in prompt
    assert "multiple of 128" in feedback


@pytest.mark.gpu
@needs_triton
@pytest.mark.skipif(find_spec("jax_plugins") is None, reason="needs JAX's CUDA plug-in")
def test_a_gpu_times_a_candidate_against_plain_and_jitted_jax():
    verdict = judged(KERNEL, use_gpu=True, profile=True)
    assert verdict["status"] == "pass", verdict["message"]
    assert min(verdict["reference_ms"], verdict["peers"]["compile"]["device_ms"], verdict["kernels"][0]["ms"]) > 0
    assert "EXIT" in verdict["kernels"][0]["listings"]["sass"]


@pytest.mark.gpu
@pytest.mark.skipif(find_spec("jax_plugins") is None, reason="needs JAX's CUDA plug-in")
def test_emitted_kernels_agree_with_jax_on_a_gpu():
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("jax_sweep.py"), "--gpu"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
